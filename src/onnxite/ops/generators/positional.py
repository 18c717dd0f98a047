"""Operators whose elements follow from their positions."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import as_dtype, float64, int64, uint64
from onnxite.graph import Tensor, bind, compute, require
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.axes import clamped_integer, replaced
from onnxite.ops.support.operands import Number, normalize_axis, scalar, truncated_index, wrap_index
from onnxite.ops.support.sizes import exact_index
from onnxite.symbolic import MAX_SIZE, Const, Dim, Expr


def _range_length(start: Expr, limit: Expr, delta: Expr) -> Dim:
    first, last, step = map(exact_index, (start, limit, delta))

    def is_small(v: Expr) -> bool:
        return not isinstance(v, Const) or abs(v.value) <= MAX_SIZE

    if (
        first is not None
        and last is not None
        and isinstance(step, Const)
        and is_small(first)
        and is_small(last)
    ):
        span = last - first if step.value > 0 else first - last
        return sym.maximum(sym.ceil_div(span, abs(step.value)), 0)
    if start.dtype.is_float:
        steps = sym.cast(limit - start, float64) / sym.cast(delta, float64)
        return truncated_index(sym.maximum(sym.apply("ceil", steps), 0))
    # The distance between two int64s may not fit one.

    def unsigned(value: Expr) -> Expr:
        return sym.cast(sym.cast(value, int64), uint64)

    low, high = sym.select(delta > 0, start, limit), sym.select(delta > 0, limit, start)
    stride = sym.select(delta > 0, unsigned(delta), unsigned(delta) * -1)
    count = (unsigned(high) - unsigned(low) - 1) / stride + 1
    return truncated_index(sym.select(low < high, count, 0))


@onnx_op("Range", since=11)
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype = start.dtype
    require(limit.dtype is dtype and delta.dtype is dtype, "the types differ", start, limit, delta)
    work = as_dtype(stash_type) if dtype.is_narrow else dtype
    first, last, step = (scalar(x, work) for x in (start, limit, delta))
    require(~sym.equal(step, 0), "delta is 0")
    length = bind(_range_length(first, last, step))
    return compute([length], lambda i: sym.cast(first + sym.cast(i, work) * step, dtype))


@onnx_op("EyeLike", since=9)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require(x.rank == 2, "expected a matrix", x)
    element = x.dtype if dtype is None else as_dtype(dtype)
    return compute(x.shape, lambda i, j: sym.cast(sym.equal(j - i, clamped_integer(k)), element))


@onnx_op("Trilu", since=14)
def trilu(x: Tensor, k: Number = 0, *, upper: bool = True) -> Tensor:
    require(x.rank >= 2, "expected matrices", x)
    edge = clamped_integer(scalar(k))

    def element(*at: Expr) -> Expr:
        diagonal = at[-1] - at[-2]
        return sym.select(diagonal >= edge if upper else diagonal <= edge, x[at], 0)

    return compute(x.shape, element)


@onnx_op("OneHot", since=9)
def one_hot(indices: Tensor, depth: Number, values: Tensor, *, axis: int = -1) -> Tensor:
    """Open in the spec: a negative index counts from the end in opsets 9 and 10 too."""
    require(values.rank == 1 and sym.equal(values.size, 2), "expected [off, on]", values)
    axis, classes = normalize_axis(axis, indices.rank + 1), bind(truncated_index(scalar(depth)))
    hot = compute(indices.shape, lambda *at: wrap_index(truncated_index(indices[at]), classes))

    def element(*at: Expr) -> Expr:
        return sym.select(sym.equal(hot[replaced(at, axis)], at[axis]), values[1], values[0])

    return compute((*indices.shape[:axis], classes, *indices.shape[axis:]), element)
