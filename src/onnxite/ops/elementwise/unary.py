"""Elementwise functions of one input."""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxite import symbolic as sym
from onnxite.dtypes import float32
from onnxite.graph import Tensor, elementwise, operate
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted
from onnxite.symbolic import Expr


def unary(name: str, kind: str, since: int = 1) -> Callable[[Tensor], Tensor]:
    """Register the operator that is one kind of scalar operation."""

    @onnx_op(name, since)
    def operator(x: Tensor) -> Tensor:
        return operate(kind, x)

    operator.__doc__ = f"ONNX's {name}."
    return operator


abs = unary("Abs", "abs")
neg = unary("Neg", "neg")
floor = unary("Floor", "floor")
ceil = unary("Ceil", "ceil")
sqrt = unary("Sqrt", "sqrt")
exp = unary("Exp", "exp")
log = unary("Log", "log")
tanh = unary("Tanh", "tanh")
sin = unary("Sin", "sin", since=7)
cos = unary("Cos", "cos", since=7)
tan = unary("Tan", "tan", since=7)
asin = unary("Asin", "asin", since=7)
acos = unary("Acos", "acos", since=7)
atan = unary("Atan", "atan", since=7)
sinh = unary("Sinh", "sinh", since=9)
cosh = unary("Cosh", "cosh", since=9)
asinh = unary("Asinh", "asinh", since=9)
acosh = unary("Acosh", "acosh", since=9)
atanh = unary("Atanh", "atanh", since=9)
round = unary("Round", "round", since=11)
expm1 = unary("Expm1", "expm1", since=29)
log1p = unary("Log1p", "log1p", since=29)


@onnx_op("Erf", since=9)
def erf(x: Tensor) -> Tensor:
    """ONNX's Erf."""
    if x.dtype.is_float:
        return operate("erf", x)
    return converted(operate("erf", converted(x, float32)), x.dtype)


@onnx_op("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@onnx_op("Sign", since=9)
def sign(x: Tensor) -> Tensor:
    """Open in the spec: NaN stays NaN."""
    return elementwise(lambda v: sym.select(v > 0, 1, sym.select(v < 0, -1, v + 0)), x)


@onnx_op("IsNaN", since=9)
def is_nan(x: Tensor) -> Tensor:
    return elementwise(sym.is_nan, x)


@onnx_op("IsInf", since=10)
def is_inf(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    wanted = [math.inf] * bool(detect_positive) + [-math.inf] * bool(detect_negative)

    def element(v: Expr) -> Expr:
        return sym.any_of(sym.equal(sym.cast(v, v.dtype.wide), limit) for limit in wanted)

    return elementwise(element, x)
