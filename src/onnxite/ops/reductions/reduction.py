"""Reductions over whole axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import float64, int32, int64, uint64
from onnxite.graph import Tensor, compute, cond, elementwise, operate, require
from onnxite.ops.movement.reshaping import flatten, reshape
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.limits import limit_cases
from onnxite.ops.support.operands import (
    Integers,
    converted,
    integers,
    normalize_axis,
    require_all,
    scalar,
    widened,
    with_axes,
)
from onnxite.symbolic import Combiner, Expr


def reduce(x: Tensor, combiner: Combiner, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    """Combine along static, non-negative axes."""
    kept = [i for i in range(x.rank) if keepdims or i not in axes]

    def element(*at: Expr) -> Expr:
        def term(*k: Expr) -> Expr:
            index = dict(zip(kept, at, strict=True)) | dict(zip(axes, k, strict=True))
            return x[[index[i] for i in range(x.rank)]]

        return sym.reduce(combiner, [x.shape[i] for i in axes], term)

    return compute([1 if i in axes else x.shape[i] for i in kept], element)


def average(x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    """The mean along static, non-negative axes. That of integers is rounded toward zero."""
    terms, count = _roomy(x), sym.product(x.shape[i] for i in axes)
    return converted(reduce(terms, "add", axes, keepdims) / sym.cast(count, terms.dtype), x.dtype)


def _roomy(x: Tensor) -> Tensor:
    """Integers in 64 bits: a sum may overflow where the result that comes of it does not."""
    return converted(x, {"int": int64, "uint": uint64}.get(x.dtype.kind, x.dtype))


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else converted(x, float64)


def _sum_of_squares(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return reduce(x * x, "add", axes, keepdims)


def _product(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """In float32, one lane's product may overflow while another's vanishes, which makes NaN."""
    factors = converted(x, float64) if x.dtype.is_float else x
    return converted(reduce(factors, "mul", axes, keepdims), x.dtype)


def _square_root(x: Expr) -> Expr:
    if x.dtype.is_float:
        return sym.apply("sqrt", x)
    root = sym.cast(sym.apply("sqrt", sym.cast(x, float64)), x.dtype)
    root = sym.minimum(root, math.isqrt(int(x.dtype.highest)))
    return sym.select(root * root > x, root - 1, root)  # beyond 2^53, x may have been rounded up


def _norm(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return converted(elementwise(_square_root, _sum_of_squares(_roomy(x), axes, keepdims)), x.dtype)


def _log_sum(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return converted(operate("log", _real(reduce(_roomy(x), "add", axes, keepdims))), x.dtype)


def _log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    real = _real(x)
    greatest = reduce(real, "max", axes)
    shift = elementwise(lambda top: sym.select(abs(top) < math.inf, top, 0), greatest)
    result = converted(_log_sum(operate("exp", real - shift), axes, True) + shift, x.dtype)
    return reduce(result, "max", axes, keepdims)  # over axes of one element, only to drop them


def _with_any_axes(axes: Tensor, x: Tensor, build: Callable[[list[int]], Tensor]) -> Tensor:
    """As `with_axes`, where not even their number is known until run time."""
    rank = x.rank
    limit_cases(2**rank, "possible sets of axes")
    require_all(axes, lambda axis: (axis >= -rank) & (axis < rank), "an axis is out of range", x)

    def decide(axis: int, chosen: list[int]) -> list[Tensor]:
        if axis == rank:
            return [build(chosen)]
        is_given = reduce(operate("eq", operate("mod", axes, rank), axis), "max", range(axes.rank))
        return cond(
            scalar(is_given),
            lambda: decide(axis + 1, [*chosen, axis]),
            lambda: decide(axis + 1, chosen),
        )

    return decide(0, [])[0]


def _reduction(
    name: str, build: Callable[[Tensor, list[int], bool], Tensor]
) -> Callable[..., Tensor]:
    @onnx_op(name)
    @widened
    def operator(
        x: Tensor,
        axes: Integers | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Tensor:
        default = list(range(0 if noop_with_empty_axes else x.rank))
        if keepdims and isinstance(axes, Tensor) and not isinstance(axes.size, int):
            return _with_any_axes(axes, x, lambda chosen: build(x, chosen or default, True))
        axes = ([] if axes is None else integers(axes)) or default
        if (known := sym.static(axes)) is not None:
            axes = sorted({normalize_axis(axis, x.rank) for axis in known})
        return with_axes(axes, x.rank, lambda chosen: build(x, chosen, keepdims))

    operator.__doc__ = f"ONNX's {name}, over `axes` or else over all of them."
    return operator


reduce_sum = _reduction("ReduceSum", lambda x, axes, keep: reduce(x, "add", axes, keep))
reduce_max = _reduction("ReduceMax", lambda x, axes, keep: reduce(x, "max", axes, keep))
reduce_min = _reduction("ReduceMin", lambda x, axes, keep: reduce(x, "min", axes, keep))
reduce_mean = _reduction("ReduceMean", average)
reduce_prod = _reduction("ReduceProd", _product)
reduce_l1 = _reduction(
    "ReduceL1", lambda x, axes, keep: reduce(operate("abs", x), "add", axes, keep)
)
reduce_l2 = _reduction("ReduceL2", _norm)
reduce_sum_square = _reduction("ReduceSumSquare", _sum_of_squares)
reduce_log_sum = _reduction("ReduceLogSum", _log_sum)
reduce_log_sum_exp = _reduction("ReduceLogSumExp", _log_sum_exp)


def _position(x: Tensor, combiner: Combiner, axis: int, keepdims: bool, last: bool) -> Tensor:
    """Where the extreme is. Finding its value first makes two plain reductions, which vectorize."""
    neutral, count = sym.identity(combiner, x.dtype.wide), sym.as_index(x.shape[axis])
    x = converted(x, x.dtype.wide)
    extreme = reduce(
        elementwise(lambda v: sym.select(sym.is_nan(v), neutral, v), x), combiner, [axis]
    )
    dtype = int32 if count.hi <= int32.highest else int64

    def element(*at: Expr) -> Expr:
        before, after = at[:axis], at[axis + 1 if keepdims else axis :]

        def candidate(k: Expr) -> Expr:
            is_extreme = sym.equal(x[*before, k, *after], extreme[*before, 0, *after])
            return sym.select(is_extreme, sym.cast(k, dtype), sym.cast(0 if last else count, dtype))

        found = sym.cast(sym.reduce("max" if last else "min", [count], candidate), int64)
        starts_with_nan = sym.branch(count > 0, sym.is_nan(x[*before, 0, *after]), True)
        return sym.select(starts_with_nan, 0, found)

    return compute([n for i, n in enumerate(extreme.shape) if keepdims or i != axis], element)


def _filled_axis(x: Tensor, axis: int) -> int:
    axis = normalize_axis(axis, x.rank)
    others = sym.product(n for i, n in enumerate(x.shape) if i != axis)
    require(sym.equal(others, 0) | (sym.as_index(x.shape[axis]) > 0), f"axis {axis} is empty", x)
    return axis


@onnx_op("ArgMax")
def argmax(
    x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Tensor:
    """Open in the spec: NaN is passed over, unless it comes first: then the result is 0."""
    return _position(x, "max", _filled_axis(x, axis), keepdims, select_last_index)


@onnx_op("ArgMin")
def argmin(
    x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
) -> Tensor:
    """Open in the spec: NaN is passed over, unless it comes first: then the result is 0."""
    return _position(x, "min", _filled_axis(x, axis), keepdims, select_last_index)


@onnx_op("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    first = _position(x, "max", axis, keepdims=True, last=False)
    return compute(x.shape, lambda *at: sym.cast(sym.equal(first[at], at[axis]), x.dtype))


@onnx_op("Hardmax")
def _hardmax_of_rows(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(hardmax(flatten(x, axis=normalize_axis(axis, x.rank))), x.shape, allowzero=True)
