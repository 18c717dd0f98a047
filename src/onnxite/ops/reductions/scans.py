"""Running totals along an axis."""

from __future__ import annotations

from collections.abc import Callable

from onnxite import symbolic as sym
from onnxite.graph import Tensor, Writable, handwritten, require
from onnxite.loops import Builder
from onnxite.ops.movement.reshaping import around_axis, view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import Number, scalar, widened, with_axes
from onnxite.symbolic import Expr

_LINES_PER_TASK = 64  # neighbouring lines advance together, so that memory is read in order


def _scan(
    x: Tensor,
    axis: Number,
    combine: Callable[[Expr, Expr], Expr],
    neutral: float,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    require(x.rank > 0, "the input is a scalar", x)

    def along(axes: list[int]) -> Tensor:
        lines = around_axis(x, axes[0])
        outer, length, inner = lines.shape
        blocks = sym.ceil_div(inner, _LINES_PER_TASK)

        def write(b: Builder, task: Expr, out: Writable) -> None:
            row, first = b.let(task // blocks), b.let(task % blocks * _LINES_PER_TASK)
            width = sym.minimum(inner - first, _LINES_PER_TASK)
            totals = b.stack(x.dtype, _LINES_PER_TASK)
            with b.loop(width) as j:
                b.store(totals, j, neutral)
            with b.loop(length) as step, b.loop(width) as j:
                at = (row, length - 1 - step if reverse else step, first + j)
                before = b.let(totals[j])
                after = b.let(combine(before, lines[at]))
                b.store(totals, j, after)
                out[at] = before if exclusive else after

        work = 4 * length * sym.minimum(inner, _LINES_PER_TASK)
        (result,) = handwritten(write, [(x.dtype, lines.shape)], tasks=outer * blocks, work=work)
        return view(result, x.shape)

    return with_axes([scalar(axis)], x.rank, along)


@onnx_op("CumSum", since=11)
@widened
def cumsum(x: Tensor, axis: Number, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scan(x, axis, Expr.__add__, 0, exclusive, reverse)


@onnx_op("CumProd", since=26)
@widened
def cumprod(x: Tensor, axis: Number, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scan(x, axis, Expr.__mul__, 1, exclusive, reverse)


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    gap = sym.select(sym.equal(a, b), 0, -abs(a - b))  # equal infinities have no difference
    return sym.maximum(a, b) + sym.apply("log1p", sym.apply("exp", gap))


@onnx_op("LogCumSumExp", since=29)
@widened
def log_cumsum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return _scan(x, axis, _log_add_exp, x.dtype.lowest)
