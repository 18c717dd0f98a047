"""Operators that pick elements by position."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.graph import Tensor, assume, bind, compute, require
from onnxite.ops.operands import (
    Integers,
    integers,
    normalize_axis,
    require_all,
    with_axes,
    wrap_index,
)
from onnxite.ops.registry import onnx_op
from onnxite.symbolic import MAX_SIZE, Dim, Expr, as_index

_MEANT_AS_ENDLESS = 10**9  # exporters write "to the end" as this, 2**31 - 1 or 2**63 - 1


def _slice_axis(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Expr, Expr, Dim]:
    """The first position, the step and the count."""
    require(~sym.equal(step, 0), "a step is 0")
    if isinstance(end, int) and end >= _MEANT_AS_ENDLESS:
        assume(size <= end, "a dimension is longer than the end of its slice", size)
        end = size
    start, end, stride = (sym.clamp(v, -MAX_SIZE - 1, MAX_SIZE) for v in (start, end, step))
    start, end = wrap_index(start, size), wrap_index(end, size)
    forward = stride > 0
    top = sym.select(forward, size, size - 1)
    first = sym.maximum(sym.minimum(start, top), 0)
    last = sym.clamp(end, sym.select(forward, 0, -1), top)
    span = sym.select(forward, last - first, sym.minimum(first, top) - last)
    count = sym.maximum(sym.ceil_div(as_index(span), as_index(abs(stride))), 0)
    return as_index(first), stride, bind(count, likely=size)


@onnx_op("Slice")
def slice(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    firsts, lasts = integers(starts), integers(ends)
    strides = [1] * len(firsts) if steps is None else integers(steps)
    axes = range(len(firsts)) if axes is None else integers(axes)
    lengths = {len(firsts), len(lasts), len(strides), len(axes)}
    require(len(lengths) == 1, "starts, ends, axes and steps differ in length")

    def build(chosen: list[int]) -> Tensor:
        cuts = [(as_index(0), as_index(1), size) for size in x.shape]
        for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
            cuts[axis] = _slice_axis(x.shape[axis], start, end, step)

        def element(*at: Expr) -> Expr:
            return x[[first + i * step for i, (first, step, _) in zip(at, cuts, strict=True)]]

        return compute([count for _, _, count in cuts], element)

    return with_axes(axes, x.rank, build, ordered=True)


def require_indices(indices: Tensor, size: Dim, x: Tensor) -> None:
    """Require that each index, which may count from the end, lies within `size`."""
    inside = lambda i: (as_index(i) >= -as_index(size)) & (as_index(i) < size)
    require_all(indices, inside, "an index is out of range", x)


@onnx_op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    size, after = x.shape[axis], axis + indices.rank
    require_indices(indices, size, x)

    def element(*at: Expr) -> Expr:
        return x[*at[:axis], wrap_index(indices[at[axis:after]], size), *at[after:]]

    return compute((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), element)
