"""Activation functions. Each is one formula, which fuses into whatever produces its input."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxite import symbolic as sym
from onnxite.dtypes import float64
from onnxite.graph import (
    Tensor,
    broadcast_read,
    compute,
    elementwise,
    operate,
    require,
    require_broadcasts,
)
from onnxite.ops.registry import onnx_op
from onnxite.symbolic import Expr, apply


def _map(x: Tensor, formula: Callable[[Expr], Expr]) -> Tensor:
    """Half types are rounded once, at the end."""
    return elementwise(lambda value: sym.cast(formula(sym.cast(value, x.dtype.wide)), x.dtype), x)


@onnx_op("Relu")
def relu(x: Tensor) -> Tensor:
    """max(x, 0), where NaN stays NaN."""
    return operate("max", x, 0)


@onnx_op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return _map(x, lambda v: sym.select(v < 0, v * alpha, v))


@onnx_op("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    require_broadcasts(slope, x.shape, x)
    return compute(
        x.shape,
        lambda *at: sym.select(x[at] < 0, x[at] * broadcast_read(slope, x.shape, at), x[at]),
    )


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _map(x, lambda v: sym.select(v > alpha, v, 0))


@onnx_op("Shrink", since=9)
def shrink(x: Tensor, *, lambd: float = 0.5, bias: float = 0.0) -> Tensor:
    """Open in the spec: on integers, the exact result is rounded toward zero."""
    if x.dtype.is_float:
        return _map(
            x, lambda v: sym.select(v < -lambd, v + bias, sym.select(v > lambd, v - bias, 0))
        )

    def plus(v: Expr, amount: float) -> Expr:
        is_negative = sym.cast(v, float64) < -amount
        return sym.select(is_negative, v + math.ceil(amount), v + math.floor(amount))

    def element(v: Expr) -> Expr:
        real = sym.cast(v, float64)
        return sym.select(real < -lambd, plus(v, bias), sym.select(real > lambd, plus(v, -bias), 0))

    return elementwise(element, x)


@onnx_op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return selu(x, alpha=alpha, gamma=1.0)


@onnx_op("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return _map(x, lambda v: sym.select(v < 0, apply("expm1", v) * alpha, v) * gamma)


@onnx_op("Celu", since=12)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _map(x, lambda v: sym.select(v < 0, apply("expm1", v / alpha) * alpha, v))


@onnx_op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + exp(-x))"""
    return _map(x, lambda v: 1 / (apply("exp", -v) + 1))


@onnx_op("Swish", since=24)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _map(x, lambda v: v / (apply("exp", v * -alpha) + 1))


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return _map(x, lambda v: sym.clamp(v * alpha + beta, 0, 1))


@onnx_op("HardSwish", since=14)
def hard_swish(x: Tensor) -> Tensor:
    return _map(x, lambda v: v * sym.clamp(v * (1 / 6) + 0.5, 0, 1))


@onnx_op("Softsign")
def softsign(x: Tensor) -> Tensor:
    return _map(x, lambda v: v / (abs(v) + 1))


@onnx_op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return _map(x, lambda v: sym.maximum(v, 0) + apply("log1p", apply("exp", -abs(v))))


@onnx_op("Mish", since=18)
def mish(x: Tensor) -> Tensor:
    def element(v: Expr) -> Expr:
        # tanh(log(1 + e)) is n / (n + 2), which is 1 to double precision from v = 20 on.
        e = apply("exp", sym.minimum(v, 20))
        n = e * (e + 2)
        return v * (n / (n + 2))

    return _map(x, element)


@onnx_op("Gelu", since=20)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"unknown approximation {approximate!r}")

    def element(v: Expr) -> Expr:
        if approximate == "none":
            step = apply("erf", v * math.sqrt(0.5))
        else:
            slope = math.sqrt(2 / math.pi)
            step = apply("tanh", v * (v * v * (0.044715 * slope) + slope))
        return v * apply("fma", step, 0.5, 0.5)

    return _map(x, element)
