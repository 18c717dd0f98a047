"""`compile` and `load`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from onnxite.driver.options import Options
from onnxite.driver.recipe import Recipe, Uncompiled, import_source, is_graph
from onnxite.errors import InputError
from onnxite.model import Model
from onnxite.runtime import artifact
from onnxite.runtime.program import Program
from onnxite.target import Target, resolve

if TYPE_CHECKING:
    from onnxite.frontend import Source
    from onnxite.frontend.inputs import Shapes
    from onnxite.graph import Graph

_MOST = 2**62  # native code takes a limit as an int64


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a positive integer, got {value!r}")
    return min(int(value), _MOST)


def _shape(name: str, shape: Any) -> tuple[int | str | None, ...]:
    def is_dim(dim: Any) -> bool:
        return (
            dim is None
            or isinstance(dim, str)
            or (isinstance(dim, Integral) and 0 <= int(dim) < _MOST)
        )

    if not isinstance(shape, (tuple, list)) or not all(map(is_dim, shape)):
        raise InputError(
            f"the shape of {name!r} must be a tuple of sizes, names and None, got {shape!r}"
        )
    return tuple(int(dim) if isinstance(dim, Integral) else dim for dim in shape)


def _options(model: Any, shapes: Any, outputs: Any, target: str | Target, **flags: Any) -> Options:
    if (shapes or outputs is not None) and is_graph(model):
        raise InputError("a traced graph has its shapes and outputs already, from `trace`")
    if shapes is not None and not isinstance(shapes, Mapping):
        raise InputError(f"shapes must be a dict of shapes by input name, got {shapes!r}")
    if outputs is not None:
        names = tuple(outputs) if isinstance(outputs, Iterable) else ()
        if isinstance(outputs, str) or not names or not all(isinstance(n, str) for n in names):
            raise InputError(f"outputs must be a list of tensors' names, got {outputs!r}")
        outputs = names
    checked = {name: _shape(name, shape) for name, shape in (shapes or {}).items()}
    return Options(resolve(target), checked, outputs, **flags)


def to_graph(
    model: Source | Graph, shapes: Shapes | None = None, outputs: Sequence[str] | None = None
) -> Graph:
    """The graph that `compile` would start from."""
    return import_source(model, _options(model, shapes, outputs, "host"))[0]


def _serves_all_inputs(first: Program | Uncompiled) -> bool:
    if isinstance(first, Uncompiled) or first.plan.assumes:
        return False
    fed = {info.name for info in first.plan.signature.inputs}
    return all(info.name in fed for info in first.declared.overridable)


def compile_with(
    model: Source | Graph,
    *,
    threads: int | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    target: str | Target = "host",
    max_memory: int | None = None,
    cache: bool = True,
    flush_denormals: bool = False,
    keep_recipe: bool = False,
    **flags: Any,
) -> Model:
    """`compile`, taking the private fields of `Options` too, such as `optimize` and `checked`.

    With `keep_recipe`, the model holds on to its source even if no input of its own can need that.
    """
    limits = _count("threads", threads), _count("max_memory", max_memory)
    recipe = Recipe(model, _options(model, shapes, outputs, target, **flags), cache)
    first = recipe.first_form()
    kept = recipe.kept() if keep_recipe or not _serves_all_inputs(first) else None
    return Model(first, kept, *limits, flush_denormals, paths=recipe.paths)


def compile(
    model: Source | Graph,
    *,
    threads: int | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    target: str | Target = "host",
    max_memory: int | None = None,
    cache: bool = True,
    fast_conv: bool = True,
) -> Model:
    """Compile a path, bytes, a ModelProto or a traced graph.

    `threads` defaults to the cores that the process may use, and `max_memory`, the bytes that one
    run may hold, to the machine's. `shapes` replaces the declared shapes of inputs; a name in one
    stands for a size known only at run time. `outputs` names the tensors to compute, in place of
    the model's outputs. Without `fast_conv`, convolutions are always direct, and round less.
    """
    return compile_with(
        model,
        threads=threads,
        shapes=shapes,
        outputs=outputs,
        target=target,
        max_memory=max_memory,
        cache=cache,
        fast_conv=bool(fast_conv),
    )


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    max_memory: int | None = None,
    verify: bool = False,
) -> Model:
    """Open an artifact that `Model.save` wrote. It holds native code, so load only what you trust.

    Its header and code are always checked. With `verify`, the weights are read through as well.
    """
    limits = _count("threads", threads), _count("max_memory", max_memory)
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"expected the path of an artifact, got {type(path).__name__}")
    return Model(artifact.read(path, verify_weights=verify), None, *limits)
