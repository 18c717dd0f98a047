"""Elementwise operators of two or more inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import float32, float64
from onnxite.graph import Tensor, elementwise, operate, require
from onnxite.ops.operands import Number, scalar, widened
from onnxite.ops.registry import onnx_op
from onnxite.symbolic import Const, Expr

_LARGEST_SPELLED_POWER = 4


def _binary(name: str, kind: str) -> Callable[[Number, Number], Tensor]:
    @onnx_op(name)
    def operator(a: Number, b: Number) -> Tensor:
        return operate(kind, a, b)

    operator.__doc__ = f"ONNX's {name}, with broadcasting."
    return operator


add = _binary("Add", "add")
sub = _binary("Sub", "sub")
mul = _binary("Mul", "mul")
div = _binary("Div", "div")
equal = _binary("Equal", "eq")
less = _binary("Less", "lt")


@onnx_op("Greater")
def greater(a: Number, b: Number) -> Tensor:
    return less(b, a)


def _combine(kind: str, values: Sequence[Expr]) -> Expr:
    """Left to right; in halves once that would nest too deeply."""
    if len(values) == 1:
        return values[0]
    middle = len(values) - 1 if len(values) <= 16 else len(values) // 2
    return sym.apply(kind, _combine(kind, values[:middle]), _combine(kind, values[middle:]))


def _variadic(kind: str, inputs: Sequence[Tensor]) -> Tensor:
    require(len(inputs) > 0, "expected at least one input")
    return elementwise(lambda *values: _combine(kind, values), *inputs)


@onnx_op("Min")
def minimum(*inputs: Tensor) -> Tensor:
    """The least of any number of inputs, with broadcasting. NaN wins."""
    return _variadic("min", inputs)


@onnx_op("Max")
def maximum(*inputs: Tensor) -> Tensor:
    """The greatest of any number of inputs, with broadcasting. NaN wins."""
    return _variadic("max", inputs)


@onnx_op("Sum")
@widened
def sum(*inputs: Tensor) -> Tensor:
    """The sum of any number of inputs, with broadcasting."""
    return _variadic("add", inputs)


@onnx_op("Mean")
@widened
def mean(*inputs: Tensor) -> Tensor:
    """The mean of any number of inputs, with broadcasting."""
    return _variadic("add", inputs) / len(inputs)


@onnx_op("Where", since=9)
def where(condition: Tensor, a: Number, b: Number) -> Tensor:
    return elementwise(sym.select, condition, a, b)


@onnx_op("Clip")
def clip(x: Tensor, min: Number | None = None, max: Number | None = None) -> Tensor:
    """Where `min` exceeds `max`, every element becomes `max`."""
    if min is not None:
        x = operate("max", x, scalar(min, x.dtype))
    return x if max is None else operate("min", x, scalar(max, x.dtype))


@onnx_op("Pow")
def power(base: Tensor, exponent: Number) -> Tensor:
    def element(x: Expr, y: sym.Scalar) -> Expr:
        y = sym.as_expr(y)
        if isinstance(y, Const) and y.value in range(1, _LARGEST_SPELLED_POWER + 1):
            return sym.cast(_combine("mul", [sym.cast(x, x.dtype.wide)] * int(y.value)), x.dtype)
        wide = float32 if x.dtype.wide is float32 and y.dtype.wide is float32 else float64
        return sym.cast(sym.apply("pow", sym.cast(x, wide), sym.cast(y, wide)), x.dtype)

    return elementwise(element, base, exponent)
