"""Graphs from Python functions."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from onnxite.driver.lock import compiling
from onnxite.dtypes import DType, as_dtype
from onnxite.errors import InputError

if TYPE_CHECKING:
    from onnxite.frontend.inputs import Shapes
    from onnxite.graph import Graph


class Traceable(NamedTuple):
    function: Callable[..., Any]
    dtypes: Mapping[str, DType]
    shapes: Shapes

    def graph(self, shapes: Shapes) -> Graph:
        return compiling.run(lambda: self._trace(shapes))

    def _trace(self, shapes: Shapes) -> Graph:
        from onnxite.graph import Tensor
        from onnxite.graph.boundary import Boundary, tracing

        with tracing():
            boundary = Boundary()
            inputs = {n: boundary.input(n, dtype, shapes[n]) for n, dtype in self.dtypes.items()}
            results = self.function(**inputs)
            if not isinstance(results, Mapping):
                listed = results if isinstance(results, (tuple, list)) else [results]
                results = {f"output{i}": result for i, result in enumerate(listed)}
            if strays := [value for value in results.values() if not isinstance(value, Tensor)]:
                raise InputError(f"the function must return tensors, not {strays[0]!r}")
            return boundary.finish(list(results.items()))


# What each graph was traced from, should it have to be traced again for other shapes.
ORIGINS: WeakKeyDictionary[Graph, Traceable] = WeakKeyDictionary()


def trace(function: Callable[..., Any], /, **types: str) -> Graph:
    """The graph of `function`, called with a symbolic tensor for each type, as in x="f32[n, 3]".

    It may return a tensor, a tuple of them, or a dict that names them. It may be called again
    later, with exact shapes, and must then mean the same.
    """
    dtypes, shapes = {}, {}
    for name, spec in types.items():
        match = isinstance(spec, str) and re.fullmatch(r"\s*(\w+)\[([\w\s,?]*)\]\s*", spec)
        if not match:
            raise InputError(f'input {name!r}: expected a type like "f32[n, 3]", got {spec!r}')
        dims = [dim.strip() for dim in match[2].split(",") if dim.strip()]
        shapes[name] = [
            int(dim) if dim.isdecimal() else None if dim == "?" else dim for dim in dims
        ]
        dtypes[name] = as_dtype(match[1])
    origin = Traceable(function, dtypes, shapes)
    graph = origin.graph(shapes)
    ORIGINS[graph] = origin
    return graph
