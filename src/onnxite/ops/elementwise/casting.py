"""Changes of element type."""

from __future__ import annotations

import math
from typing import Any

from onnxite import dtypes
from onnxite import symbolic as sym
from onnxite.dtypes import DType, as_dtype, float64, int64, string, uint8, uint64
from onnxite.graph import Tensor, elementwise, host, require
from onnxite.graph.primitives import rounded
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted
from onnxite.symbolic import Expr

_LARGEST = {
    dtypes.float8_e4m3fn: 448.0,
    dtypes.float8_e4m3fnuz: 240.0,
    dtypes.float8_e5m2: 57344.0,
    dtypes.float8_e5m2fnuz: 57344.0,
}
# What to add to the bits of a float64 so that its exponent is rounded.
_EXPONENT_ROUNDING = {"up": 2**52 - 1, "nearest": 2**51, "down": 0}


def _widest(dtype: DType) -> DType:
    return {"int": int64, "uint": uint64}.get(dtype.kind, float64)


def _to_power_of_two(value: Expr, saturate: bool, round_mode: str) -> Expr:
    x, least, greatest = abs(sym.cast(value, float64)), 2.0**-127, 2.0**127
    bits = sym.bitcast(sym.clamp(x, least, greatest), uint64) + _EXPONENT_ROUNDING[round_mode]
    valid = x <= math.inf if saturate else (x >= least) & (x <= greatest)
    code = sym.select(valid, sym.cast((bits >> 52) - (1023 - 127), uint8), 0xFF)
    return sym.bitcast(code, dtypes.float8_e8m0fnu)


def explicit_cast(value: Expr, dtype: DType) -> Expr:
    """A cast that the model asks for, and so rounds. One to the value's own type does nothing."""
    return value if value.dtype is dtype else sym.convert(value, dtype)


def saturated(value: Expr, dtype: DType) -> Expr:
    x = sym.cast(value, float64 if value.dtype is float64 else dtypes.float32)
    return sym.cast(sym.clamp(x, -_LARGEST[dtype], _LARGEST[dtype]), dtype)


def _zero_if_beyond(value: Expr, dtype: DType) -> Expr:
    x = sym.cast(value, value.dtype.wide)
    return sym.cast(sym.select((x > dtype.lowest - 1) & (x < dtype.highest + 1), x, 0), dtype)


@onnx_op("Cast", since=6)
def cast(x: Tensor, to: Any, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """The elements as another type. `saturate` is for the float8 kinds, `round_mode` for e8m0.

    Open in the spec: a float becomes a string of eight significant digits, and a bool "1" or "0".
    A string that is not a number is an error. A float beyond an integer type's range gives 0 in
    the 2- and 4-bit types, and an arbitrary value in others.
    A negative number cast to float8e8m0 loses its sign.
    """
    dtype = as_dtype(to)
    require(round_mode in _EXPONENT_ROUNDING, f"unknown round_mode {round_mode!r}")
    if dtype is string and x.dtype is not string:
        numbers = converted(rounded(x), _widest(x.dtype))
        return host("onnx.to_string", [numbers], [(string, x.shape)])[0]
    if x.dtype is string and dtype is not string:
        wide = _widest(dtype)
        (x,) = host("onnx.from_string", [x], [(wide, x.shape)], {"to": wide.name})
    if dtype is dtypes.float8_e8m0fnu:
        return elementwise(lambda value: _to_power_of_two(value, saturate, round_mode), x)
    if saturate and dtype in _LARGEST:
        return elementwise(lambda value: saturated(value, dtype), x)
    if x.dtype.is_float and dtype.is_integer and dtype.is_narrow:
        return elementwise(lambda value: _zero_if_beyond(value, dtype), x)
    return elementwise(lambda value: explicit_cast(value, dtype), x)


@onnx_op("CastLike", since=15)
def cast_like(x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return cast(x, like.dtype, saturate=saturate, round_mode=round_mode)


@onnx_op("BitCast", since=26)
def bit_cast(x: Tensor, *, to: Any) -> Tensor:
    """Open in the spec: any byte but 0 becomes the bool true."""
    dtype = as_dtype(to)
    widths = {8 if t is dtypes.bool_ else t.bits for t in (x.dtype, dtype)}
    fits = len(widths) == 1 and string not in (x.dtype, dtype)
    require(fits, f"the bits of {x.dtype} cannot be read as {dtype}", x)
    if dtype is dtypes.bool_:
        return elementwise(lambda value: sym.cast(sym.bitcast(value, uint8), dtype), x)
    return elementwise(lambda value: sym.bitcast(value, dtype), x)
