"""Running totals along an axis."""

from __future__ import annotations

from collections.abc import Callable

from onnxite import symbolic as sym
from onnxite.graph import Tensor, Writable, handwritten, require
from onnxite.loops import Builder
from onnxite.ops.movement.reshaping import around_axis, view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import Number, scalar, widened, with_axes
from onnxite.symbolic import Dim, Expr

_LINES_PER_TASK = 1024  # neighbouring lines advance together, so that memory is read in order
_FEW_LINES = 4  # go faster one by one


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
        blocks, start = sym.ceil_div(inner, _LINES_PER_TASK), sym.const(neutral, x.dtype)

        def write(b: Builder, task: Expr, out: Writable) -> None:
            row, first = b.let(task // blocks), b.let(task % blocks * _LINES_PER_TASK)
            width = b.let(sym.minimum(inner - first, _LINES_PER_TASK))

            def at(step: Dim, j: Expr) -> tuple[Dim, ...]:
                return row, length - 1 - step if reverse else step, first + j

            with b.when(inner <= _FEW_LINES), b.loop(width) as j:
                total = b.variable(start)
                with b.loop(length) as step:
                    after = b.let(combine(total, lines[at(step, j)]))
                    out[at(step, j)] = total if exclusive else after
                    b.assign(total, after)
            with b.when(sym.all_of((inner > _FEW_LINES, length > 0))):
                with b.each(width) as j:
                    out[at(0, j)] = start if exclusive else combine(start, lines[at(0, j)])
                with b.loop(length, start=1) as step, b.each(width) as j:
                    out[at(step, j)] = combine(
                        out[at(step - 1, j)], lines[at(step - int(exclusive), j)]
                    )

        work = length * sym.minimum(inner, _LINES_PER_TASK)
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
