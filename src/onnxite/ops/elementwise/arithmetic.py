"""Elementwise operators of two or more inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import float32, float64, int32
from onnxite.graph import Tensor, elementwise, operate, require
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import Number, scalar, widened
from onnxite.symbolic import Const, Expr

_LARGEST_SPELLED_POWER = 4

_MOST_OPERANDS = 32  # in one formula; passes take time quadratic in that


def binary(name: str, kind: str, since: int = 1) -> Callable[[Number, Number], Tensor]:
    """Register the operator that is one kind of scalar operation."""

    @onnx_op(name, since)
    def operator(a: Number, b: Number) -> Tensor:
        return operate(kind, a, b)

    operator.__doc__ = f"ONNX's {name}, with broadcasting."
    return operator


add = binary("Add", "add")
sub = binary("Sub", "sub")
mul = binary("Mul", "mul")
div = binary("Div", "div")
equal = binary("Equal", "eq")
less = binary("Less", "lt")
less_or_equal = binary("LessOrEqual", "le", since=12)


@onnx_op("Greater")
def greater(a: Number, b: Number) -> Tensor:
    """ONNX's Greater, with broadcasting."""
    return less(b, a)


@onnx_op("GreaterOrEqual", since=12)
def greater_or_equal(a: Number, b: Number) -> Tensor:
    return less_or_equal(b, a)


@onnx_op("Mod", since=10)
@widened
def mod(a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    """Open in the spec: an integer modulo 0 is 0, as is an integer divided by 0."""
    if fmod or not a.dtype.is_float:
        return operate("rem" if fmod else "mod", a, b)

    def floored(x: Expr, y: Expr) -> Expr:
        rest, zero = sym.apply("rem", x, y), sym.const(0, x.dtype)
        moved = sym.select((rest < 0) ^ (y < 0), rest + y, rest)
        return sym.select(sym.equal(rest, 0), sym.select(y < 0, -zero, zero), moved)

    return elementwise(floored, a, b)


def _variadic(kind: str, inputs: Sequence[Tensor]) -> Tensor:
    require(len(inputs) > 0, "expected at least one input")
    if len(inputs) > _MOST_OPERANDS:
        firsts = range(0, len(inputs), _MOST_OPERANDS)
        return _variadic(kind, [_variadic(kind, inputs[i : i + _MOST_OPERANDS]) for i in firsts])
    return elementwise(lambda *values: sym.fold(kind, values), *inputs)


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


def _whole_power(x: Expr, y: Expr) -> Expr:
    """By squaring, for an integer `y` that is not negative. An integer `x` wraps."""
    factors: list[Expr] = [sym.const(1, x.dtype)]
    for bit in range(y.value.bit_length() if isinstance(y, Const) else y.dtype.bits):
        factors.append(sym.select(sym.equal((y >> bit) & 1, 1), x, 1))
        x = x * x
    return sym.fold("mul", factors)


def _integer_power(x: Expr, y: Expr) -> Expr:
    if not y.dtype.is_float:
        return sym.select((y < 0) & ~sym.equal(abs(x), 1), 0, _whole_power(x, y))
    y = sym.cast(y, float64)
    is_whole = sym.equal(sym.apply("trunc", y), y) & (abs(y) < 2.0**31)
    rounded = sym.cast(sym.apply("pow", sym.cast(x, float64), y), x.dtype)
    return sym.select(is_whole, _integer_power(x, sym.cast(y, int32)), rounded)


def _real_power(x: Expr, y: Expr) -> Expr:
    known = y.value if isinstance(y, Const) else math.nan
    if known in range(_LARGEST_SPELLED_POWER + 1):
        return _whole_power(x, sym.as_expr(int(known)))
    if known == -1:
        return 1 / x
    if abs(known) == 0.5:  # unlike sqrt, pow is positive at -0 and -inf
        root = sym.select(sym.equal(x, -math.inf), math.inf, abs(sym.apply("sqrt", x)))
        return root if known > 0 else 1 / root
    fits = y.dtype.wide is float32 or sym.const(known, float32).value == known
    wide = x.dtype if fits else float64
    return sym.apply("pow", sym.cast(x, wide), sym.cast(y, wide))


@onnx_op("Pow")
def power(base: Tensor, exponent: Number) -> Tensor:
    """ONNX's Pow, with broadcasting. The result has the type of the base.

    Open in the spec: an integer to a whole power is exact, and wraps if it overflows. Any other
    power of an integer is rounded toward zero.
    """
    raised = _real_power if base.dtype.is_float else _integer_power

    def element(x: Expr, y: sym.Scalar) -> Expr:
        y = sym.as_expr(y, float64 if isinstance(y, float) and x.dtype is float64 else None)
        return sym.cast(raised(sym.cast(x, x.dtype.wide), y), x.dtype)

    return elementwise(element, base, exponent)
