"""Softmax and the normalizations."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, operate, require, require_broadcasts
from onnxite.ops.operands import normalize_axis, widened
from onnxite.ops.reduction import average, reduce
from onnxite.ops.registry import onnx_op
from onnxite.symbolic import Expr


def _softmax(x: Tensor, axes: list[int]) -> Tensor:
    exponentials = operate("exp", x - reduce(x, "max", axes))
    return exponentials * (1 / reduce(exponentials, "add", axes))


@onnx_op("Softmax", since=13)
@widened
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return _softmax(x, [normalize_axis(axis, x.rank)])


@onnx_op("Softmax")
@widened
def _softmax_of_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
    return _softmax(x, list(range(normalize_axis(axis, x.rank), x.rank)))


@onnx_op("LayerNormalization", since=17)
@widened
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    axes = range(normalize_axis(axis, x.rank), x.rank)
    centred = x - average(x, axes)
    inverse = 1 / operate("sqrt", average(centred * centred, axes) + epsilon)
    require_broadcasts(scale, x.shape, x)
    y = centred * inverse * scale
    return y if bias is None else y + bias


@onnx_op("LRN")
@widened
def lrn(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(x.rank >= 2 and size > 0, "expected a channel axis and a positive size", x)

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        def square(k: Expr) -> Expr:
            channel = c + k - (size - 1) // 2
            value = sym.branch(sym.within(channel, x.shape[1]), x[n, channel, *at], 0)
            return value * value

        base = sym.reduce("add", [size], square) * (alpha / size) + bias
        if beta == 0.75:  # by far the commonest, and two roots cost less than a power
            root = sym.apply("sqrt", base)
            return x[n, c, *at] / (root * sym.apply("sqrt", root))
        return x[n, c, *at] / sym.apply("pow", base, beta)

    return compute(x.shape, element)


@onnx_op("Dropout")
def _dropout(x: Tensor, ratio: object = None, *, seed: int = 0) -> tuple[Tensor, Tensor]:
    return x, compute(x.shape, lambda *_: True)
