"""`compile` and `trace`. The compiler is imported only when there is something to compile."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxite.dtypes import as_dtype
from onnxite.errors import InputError
from onnxite.model import Model
from onnxite.runtime.executable import Executable
from onnxite.runtime.resources import default_memory, default_threads
from onnxite.target import resolve

if TYPE_CHECKING:
    from onnxite.frontend import Source
    from onnxite.graph import Graph

Shapes = Mapping[str, Sequence[int | str | None]]


def trace(function: Callable[..., Any], /, **types: str) -> Graph:
    """The graph of `function`, called with a symbolic tensor for each type, as in x="f32[n, 3]".

    It may return a tensor, a tuple of them, or a dict that names them.
    """
    from onnxite.graph import Tensor
    from onnxite.graph.boundary import Boundary
    from onnxite.graph.tracer import tracing

    with tracing():
        boundary = Boundary()
        for name, spec in types.items():
            match = re.fullmatch(r"\s*(\w+)\[([\w\s,?]*)\]\s*", spec)
            if not match:
                raise InputError(f'input {name!r}: expected a type like "f32[n, 3]", got {spec!r}')
            dims = [dim.strip() for dim in match[2].split(",") if dim.strip()]
            shape = [int(dim) if dim.isdigit() else None if dim == "?" else dim for dim in dims]
            boundary.input(name, as_dtype(match[1]), shape)
        results = function(**boundary.inputs)
        if not isinstance(results, Mapping):
            listed = results if isinstance(results, (tuple, list)) else [results]
            results = {f"output{i}": result for i, result in enumerate(listed)}
        if strays := [value for value in results.values() if not isinstance(value, Tensor)]:
            raise InputError(f"the function must return tensors, not {strays[0]!r}")
        return boundary.finish(list(results.items()))


def to_graph(model: Source | Graph, shapes: Shapes | None = None) -> Graph:
    from onnxite.graph import Graph

    if isinstance(model, Graph):
        if shapes:
            raise InputError("a traced graph has its shapes already: give them to `trace`")
        return model
    from onnxite.frontend import import_model, read_model

    return import_model(read_model(model), shapes)


def compile(
    model: Source | Graph, *, threads: int | None = None, shapes: Shapes | None = None
) -> Model:
    """Compile a path, bytes, a ModelProto or a traced graph for this machine.

    `threads` defaults to the cores that the process may use. `shapes` replaces the declared
    shapes of inputs; a name in one stands for a size known only at run time.
    """
    from onnxite.compiler import Settings, build

    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise InputError(f"threads must be a positive integer, got {threads!r}")
    program = build(to_graph(model, shapes), Settings(resolve("host")))
    return Model(Executable(program, threads or default_threads(), default_memory()))
