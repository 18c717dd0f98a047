"""The primitives in NumPy. This folds constants and judges passes; it never runs a user's model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import RunError
from onnxite.graph import nodes
from onnxite.graph.deferred import Box, Contents, Deferred, sizes_of, unless_small
from onnxite.graph.graph import Graph
from onnxite.graph.tensor import Read, Tensor
from onnxite.symbolic import (
    Const,
    Dim,
    Expr,
    Op,
    Poly,
    Reduce,
    Var,
    find,
    identity,
    is_op,
    shapes,
    static,
    stride,
    substitute,
)
from onnxite.symbolic.numeric import MEANINGS, calculate
from onnxite.symbolic.polynomial import integer

_LARGEST_GRID = 2**24  # a larger reduction is taken in halves
_NEARLY_ALL = 0.875


class _Grid:
    """Evaluates expressions at every point of a grid. Each axis is one NumPy dimension."""

    def __init__(self, values: Mapping[Any, Array], axes: Mapping[Var, int]) -> None:
        self.values, self.axes = values, axes
        self._done: dict[Expr, Array] = {
            axis: np.arange(extent).reshape(-1, *[1] * (len(axes) - 1 - position))
            for position, (axis, extent) in enumerate(axes.items())
        }
        self._parts: dict[tuple[Deferred, tuple[tuple[int, int], ...]], Array] = {}

    def __call__(self, node: Expr) -> Array:
        if node not in self._done:
            self._done[node] = self._evaluate(node)
        return self._done[node]

    def _evaluate(self, node: Expr) -> Array:
        if isinstance(node, Const):
            return np.array(node.value, node.dtype.storage)
        if isinstance(node, Var):
            return self.values[node]
        if isinstance(node, Poly):
            terms = (math.prod(map(self, m), start=np.int64(c)) for m, c in node.terms.items())
            with np.errstate(over="ignore"):
                return np.asarray(sum(terms))
        if isinstance(node, Read):
            return self._read(node)
        if isinstance(node, Reduce):
            return self._reduce(node)
        assert isinstance(node, Op), f"cannot evaluate {node}"
        return calculate(node.kind, node.dtype, *map(self, node.args))

    def _read(self, node: Read) -> Array:
        array = self.values[node.tensor] if node.tensor.constant is None else node.tensor.constant
        indices: Sequence[Expr] = node.args
        if array.size == 0:
            return np.zeros((), array.dtype)
        if isinstance(array, Deferred):
            array, indices = self._part(array, indices)
        view = self._strided_view(node, array, indices)
        if view is not None:
            return view
        # Both arms of a branch are evaluated here, so an index may be out of range.
        at = [np.clip(self(i), 0, n - 1) for i, n in zip(indices, array.shape, strict=True)]
        return _gathered(array, at)

    def _part(self, x: Deferred, indices: Sequence[Expr]) -> tuple[Array, list[Expr]]:
        """What the indices can reach, and their places in that."""
        spans = tuple(map(_reach, indices, x.shape))
        if (x, spans) not in self._parts:
            self._parts[x, spans] = x[tuple(slice(*span) for span in spans)]
        return self._parts[x, spans], [i - span[0] for i, span in zip(indices, spans, strict=True)]

    def _strided_view(self, node: Read, array: Array, indices: Sequence[Expr]) -> Array | None:
        if not all(var in self.axes for var in node.free) or 0 in self.axes.values():
            return None
        strides, first = [0] * len(self.axes), []
        for index, size, gap in zip(indices, array.shape, array.strides, strict=True):
            origin = substitute(index, dict.fromkeys(index.free, integer(0)))
            if not isinstance(origin, Const) or index.lo < 0 or index.hi >= size:
                return None
            first.append(slice(origin.value, None))
            for position, axis in enumerate(self.axes):
                step = stride(index, axis)
                if not isinstance(step, Const):
                    return None
                strides[position] += step.value * gap
        shape = [extent if axis in node.free else 1 for axis, extent in self.axes.items()]
        raw = array[tuple(first)].view(f"u{array.itemsize}")
        return np.lib.stride_tricks.as_strided(raw, shape, strides).view(array.dtype)

    def _reduce(self, node: Reduce) -> Array:
        extents = [max(int(self(extent).max(initial=0)), 0) for extent in node.args[1:]]
        with np.errstate(all="ignore"):
            return self._reduce_over(node, [range(n) for n in extents])

    def _contracted(self, node: Reduce, counts: list[int]) -> Array | None:
        """A sum of products of two constants, with no grid of all its terms."""
        is_product = node.combiner == "add" and node.dtype.is_float and is_op(node.body, "mul")
        if (
            not is_product
            or [*node.args[1:]] != counts
            or not self.axes.keys().isdisjoint(node.axes)
        ):
            return None
        grid = _Grid(self.values, {**dict(zip(node.axes, counts, strict=True)), **self.axes})
        if not all(isinstance(x, Read) and x.free.issuperset(node.axes) for x in node.body.args):
            return None
        every, factors = [*range(len(grid.axes))], [grid(x) for x in node.body.args]
        if any(x.ndim != len(every) or [*x.shape[: len(counts)]] != counts for x in factors):
            return None
        operands: list[Any] = [part for x in factors for part in (x.astype(np.float64), every)]
        total = np.einsum(*operands, every[len(counts) :], optimize=True)
        return np.asarray(total, node.dtype.storage)

    def _reduce_over(self, node: Reduce, spans: list[range]) -> Array:
        combine: Any = MEANINGS[node.combiner]  # a ufunc
        outer = [extent if axis in node.free else 1 for axis, extent in self.axes.items()]
        counts = list(map(len, spans))
        if (total := self._contracted(node, counts)) is not None:
            return total
        if math.prod(counts) * math.prod(outer) > _LARGEST_GRID and max(counts) > 1:
            k = counts.index(max(counts))
            halves = spans[k][: counts[k] // 2], spans[k][counts[k] // 2 :]
            parts = (
                self._reduce_over(node, [*spans[:k], half, *spans[k + 1 :]]) for half in halves
            )
            return np.asarray(combine(*parts))
        fresh = [Var("k", extent=integer(count)) for count in counts]
        points = [axis + span.start for axis, span in zip(fresh, spans, strict=True)]
        grid = _Grid(self.values, {**dict(zip(fresh, counts, strict=True)), **self.axes})
        value = grid(substitute(node.body, dict(zip(node.axes, points, strict=True))))
        neutral = self(identity(node.combiner, node.dtype))
        for point, extent in zip(points, node.args[1:], strict=True):
            if not isinstance(extent, Const):
                value = np.where(grid(point) < self(extent), value, neutral)
        terms, over = np.broadcast_to(value, (*counts, *outer)), tuple(range(len(fresh)))
        # NumPy adds along an outer axis one term at a time, which float32 would not survive.
        work = np.float64 if node.combiner == "add" and node.dtype.is_float else neutral.dtype
        return np.asarray(combine.reduce(terms, over, work, initial=neutral[()]), neutral.dtype)


def _gathered(array: Array, at: Sequence[Array]) -> Array:
    """Where every row in turn gives the same places, as packed codes do, `take` is much faster."""
    if len(at) > 1 and array.flags.c_contiguous and at[0].size == len(array) > 1:
        rows, *rest = at
        is_outermost = rows.shape[0] == len(array) and all(i.ndim < rows.ndim for i in rest)
        if is_outermost and np.array_equal(rows.ravel(), np.arange(len(array))):
            places = np.ravel_multi_index(rest, array.shape[1:])
            places = np.reshape(places, (1,) * (rows.ndim - 1 - places.ndim) + places.shape)
            return np.take(array.reshape(len(array), -1), places, 1)
    return np.asarray(array[tuple(at)])


def _reach(index: Expr, size: int) -> tuple[int, int]:
    """Nearly all of an axis counts as all, so that neighbouring reads share a part."""
    first, last = (int(min(max(n, 0), size - 1)) for n in (index.lo, index.hi))
    return (0, size) if last - first >= _NEARLY_ALL * size else (first, last + 1)


def _size(dim: Dim, values: Mapping[Any, Array]) -> int:
    return dim if isinstance(dim, int) else int(_Grid(values, {})(dim))


def evaluate_compute(node: nodes.Compute, values: Mapping[Any, Array]) -> Array:
    """The result may be a view of an operand."""
    shape = [_size(dim, values) for dim in node.output.shape]
    axes = {v: n for v, n in zip(node.axes, shape, strict=True) if isinstance(v, Var)}
    result = np.broadcast_to(_Grid(values, axes)(node.body), tuple(axes.values()))
    return result.reshape(shape)


def deferred(node: nodes.Compute) -> Contents:
    """The result of a node that depends on constants alone."""
    x, shape = node.output, static(node.output.shape)
    assert shape is not None
    if find(Reduce, node.body):  # the order of a sum would depend on the box
        return np.asarray(evaluate_compute(node, {}), x.dtype.storage)

    def make(box: Box) -> Array:
        part, sizes = node, sizes_of(box)
        if list(sizes) != shape:
            own = [shapes.axis(f"i{d}", n) if n > 1 else integer(0) for d, n in enumerate(sizes)]
            body = node.element([v + span.start for v, span in zip(own, box, strict=True)])
            part = nodes.Compute(outputs=(Tensor(x.dtype, sizes),), axes=tuple(own), body=body)
        return np.asarray(evaluate_compute(part, {}), x.dtype.storage)

    sources = [c for read in find(Read, node.body) if (c := read.tensor.constant) is not None]
    return unless_small(Deferred(shape, x.dtype.storage, make, sources))


def evaluate(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of a graph made of `Compute`, `Concat`, `Bind`, `Check` and `If`."""
    values: dict[Any, Array] = {nodes.MAX_MEMORY: np.array(nodes.MAX_MEMORY.hi)}

    def array(tensor: Tensor) -> Array:
        return values[tensor] if tensor.constant is None else np.asarray(tensor.constant)

    def define(tensors: Sequence[Tensor], arrays: Sequence[Array]) -> None:
        for tensor, value in zip(tensors, arrays, strict=True):
            values[tensor] = value
            for dim, size in zip(tensor.shape, value.shape, strict=True):
                if isinstance(dim, Var):
                    values.setdefault(dim, np.array(size))

    def run(region: nodes.Region) -> list[Array]:
        for node in region.nodes:
            scalar = _Grid(values, {})
            if isinstance(node, nodes.Compute):
                values[node.output] = evaluate_compute(node, values)
            elif isinstance(node, nodes.Concat):
                define(node.outputs, [np.concatenate(list(map(array, node.operands)), node.axis)])
            elif isinstance(node, nodes.Bind):
                values[node.symbol] = scalar(node.value)
            elif isinstance(node, nodes.If):
                define(node.outputs, run(node.regions[0 if scalar(node.condition) else 1]))
            else:
                assert isinstance(node, nodes.Check), f"cannot evaluate {type(node).__name__}"
                if not scalar(node.condition):
                    raise RunError(node.message.format(*map(scalar, node.values)))
        return list(map(array, region.results))

    define(graph.inputs, inputs)
    return run(graph.body)
