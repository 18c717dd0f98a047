"""`compile` and `load`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxite.calibration import Feeds, calibrated
from onnxite.driver.recipe import Recipe
from onnxite.driver.settings import RunSettings
from onnxite.driver.source import Source, Uncompiled
from onnxite.driver.variants import Variants
from onnxite.errors import InputError
from onnxite.model import Model
from onnxite.pytorch import is_from_torch
from onnxite.runtime import artifact, fleet
from onnxite.runtime.program import Program
from onnxite.target import Target

if TYPE_CHECKING:
    from onnxite.frontend.inputs import Shapes


def _serves_all_inputs(first: Program | Uncompiled) -> bool:
    if isinstance(first, Uncompiled) or any(x.plan.assumes for x in fleet.builds(first)):
        return False
    fed = {info.name for info in first.plan.signature.inputs}
    return all(info.name in fed for info in first.declared.overridable)


def recipe_of(
    source: Source,
    *,
    calibration: Iterable[Feeds] | None = None,
    max_error: float | None = None,
    **options: Any,
) -> Recipe:
    """As `compile_with`, for a caller that only builds."""
    return calibrated(
        Recipe.of(source, **options), RunSettings.of(None, None), calibration, max_error
    )


def compile_with(
    source: Source,
    *,
    threads: int | None = None,
    max_memory: int | None = None,
    flush_denormals: bool = False,
    seed: int | None = None,
    keep_recipe: bool = False,
    calibration: Iterable[Feeds] | None = None,
    max_error: float | None = None,
    **options: Any,
) -> Model:
    """`compile`, taking the private fields of `Options` too, such as `optimize` and `checked`.

    With `keep_recipe`, the model holds on to its source even if no input of its own can need that.
    """
    settings = RunSettings.of(threads, max_memory, flush_denormals, seed)
    recipe = calibrated(Recipe.of(source, **options), settings, calibration, max_error)
    first = recipe.first_form()
    kept = recipe.kept() if keep_recipe or not _serves_all_inputs(first) else None
    return Model(Variants(first, kept, settings), recipe.version.paths)


def compile(
    model: Source | Any,
    *,
    threads: int | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    target: str | Target | Sequence[str | Target] = "host",
    max_memory: int | None = None,
    cache: bool = True,
    fast_conv: bool = True,
    precision: str = "f32",
    calibration: Iterable[Feeds] | None = None,
    max_error: float | None = None,
    state: Mapping[str, str] | bool | None = None,
    state_precision: str = "f32",
    example: Any = None,
    dynamic: Any = None,
) -> Model:
    """Compile a path, bytes, a ModelProto, a traced graph, or PyTorch's module or program.

    `threads` defaults to the cores that the process may use, and `max_memory`, the bytes that one
    run may hold, to the machine's. `shapes` replaces the declared shapes of inputs; a name in one
    stands for a size known only at run time. `outputs` names the tensors to compute, in place of
    the model's outputs. Without `fast_conv`, convolutions are always direct, and round less.
    `target` may list several kinds of CPU, of which a machine runs the best that it can.

    `precision` is that of the products: "f32", "bf16", "int8" or "int4". `calibration` gives
    typical feeds, from which "int8" fixes its scales. With them, `max_error` keeps the most
    sensitive layers wider until the outputs' relative error is within it: see `Model.widened`.

    `state` maps inputs to the outputs that are their next values, for `Model.stream`; True pairs
    the usual names. With `state_precision="f16"`, attention's caches are kept in 16 bits; with
    "auto", only where the products round their activations anyway.

    A module is traced with `example`: a tuple of arguments, or a dict of keywords. Its sizes are
    fixed, unless `dynamic` is True or is the `dynamic_shapes` of `torch.export`.
    """
    compiled = partial(
        compile_with,
        threads=threads,
        shapes=shapes,
        outputs=outputs,
        target=target,
        max_memory=max_memory,
        cache=cache,
        fast_conv=bool(fast_conv),
        precision=precision,
        calibration=calibration,
        max_error=max_error,
        state=state,
        state_precision=state_precision,
    )
    if is_from_torch(model):
        from onnxite.pytorch.exporting import export
        from onnxite.pytorch.model import TorchModel

        proto, convention = export(model, example, dynamic)
        return TorchModel(compiled(proto, dimensions=convention.fixed_sizes), convention)
    if example is not None or dynamic is not None:
        raise InputError("example and dynamic are for a module of PyTorch; see shapes")
    return compiled(model)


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
    settings = RunSettings.of(threads, max_memory)
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"expected the path of an artifact, got {type(path).__name__}")
    return Model(Variants(artifact.read_guarded(path, verify), None, settings))
