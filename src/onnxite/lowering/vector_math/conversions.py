"""Casts to and from the narrow types, in integer code: no instruction or library does them.

Each gives what `symbolic.numeric.convert` gives, and rounds only once.
"""

from __future__ import annotations

from typing import NamedTuple

from onnxite import dtypes
from onnxite import symbolic as sym
from onnxite.dtypes import DType, bfloat16, float8_e8m0fnu, float16, float32, float64, int32, uint8
from onnxite.symbolic import Expr, as_expr, bitcast, cast, equal, maximum, minimum, select
from onnxite.target import Target

# Of float32:
_FRACTION_BITS, _BIAS = 23, 127
_MAGNITUDE, _INFINITY, _NAN = 0x7FFF_FFFF, 0x7F80_0000, 0x7FC0_0000


class _Format(NamedTuple):
    """A float of sign, exponent and fraction. Codes are its bits without the sign."""

    fraction_bits: int
    bias: int
    overflow: int  # the code of whatever is too large
    nan: int | None = None  # if equal to the sign bit, it takes the place of -0

    @property
    def has_infinity(self) -> bool:
        return self.nan is not None and self.nan != self.overflow


_FORMATS = {
    bfloat16: _Format(7, 127, 0x7F80, 0x7FC0),
    float16: _Format(10, 15, 0x7C00, 0x7E00),
    dtypes.float8_e5m2: _Format(2, 15, 0x7C, 0x7E),
    dtypes.float8_e4m3fn: _Format(3, 7, 0x7F, 0x7F),
    dtypes.float8_e5m2fnuz: _Format(2, 16, 0x80, 0x80),
    dtypes.float8_e4m3fnuz: _Format(3, 8, 0x80, 0x80),
    dtypes.float6_e3m2fn: _Format(2, 3, 0x1F),
    dtypes.float6_e2m3fn: _Format(3, 1, 0x1F),
    dtypes.float4_e2m1fn: _Format(1, 1, 0x7),
}


def _container(dtype: DType) -> DType:
    return dtypes.uint16 if dtype.itemsize == 2 else uint8


def _decode(bits: Expr, dtype: DType) -> Expr:
    """The bits of the equal float32."""
    if dtype is bfloat16:
        return bits << 16
    if dtype is float8_e8m0fnu:
        return select(equal(bits, 0xFF), _NAN, maximum(bits << _FRACTION_BITS, 1 << 22))
    form, sign = _FORMATS[dtype], 1 << dtype.bits - 1
    code = bits & sign - 1
    shifted = code << _FRACTION_BITS - form.fraction_bits
    subnormal = cast(code, float32) * 2.0 ** (1 - form.bias - form.fraction_bits)
    normal = shifted + (_BIAS - form.bias << _FRACTION_BITS)
    result = select(code < 1 << form.fraction_bits, bitcast(subnormal, int32), normal)
    if form.has_infinity:
        result = select(code >= form.overflow, shifted | _INFINITY, result)
    elif form.nan is not None:
        result = select(equal(bits if form.nan == sign else code, form.nan), _NAN, result)
    return result | ((bits & sign) << 32 - dtype.bits)


def _encode(x: Expr, dtype: DType) -> Expr:
    """The bits of the float32 `x`, rounded to the nearest `dtype`."""
    bits = bitcast(x, int32)
    magnitude = bits & _MAGNITUDE
    if dtype is float8_e8m0fnu:  # a bare exponent: ties go up, and there is no zero and no sign
        code = select(x < 1.5 * 2.0**-_BIAS, 0, (bits + (1 << 22)) >> _FRACTION_BITS)
        return select(x > 0, code, 0xFF)
    form, sign_bit = _FORMATS[dtype], 1 << dtype.bits - 1
    dropped = _FRACTION_BITS - form.fraction_bits
    sign = (bits >> 31) & sign_bit
    code = (magnitude + ((1 << dropped - 1) - 1) + ((magnitude >> dropped) & 1)) >> dropped
    if dtype is not bfloat16:
        # Adding a number whose last place is the least subnormal makes the hardware round.
        rounder = as_expr(2.0 ** (1 - form.bias + dropped))
        subnormal = bitcast(abs(x) + rounder, int32) - bitcast(rounder, int32)
        normal = minimum(code - (_BIAS - form.bias << form.fraction_bits), form.overflow)
        code = select(abs(x) < 2.0 ** (1 - form.bias), subnormal, normal)
    is_nan = magnitude > _INFINITY
    if form.nan is None:  # ml_dtypes makes NaN a zero of the other sign
        return select(is_nan, sign ^ sign_bit, code | sign)
    code = select(is_nan, form.nan, code)
    return select(equal(code, 0), 0, code | sign) if form.nan == sign_bit else code | sign


def _rounded_to_odd(x: Expr) -> Expr:
    """As float32, with the last bit set if anything was lost: a second rounding is then right."""
    if x.dtype is float32 or x.dtype.bits < 32:
        return cast(x, float32)
    if x.dtype.is_integer and x.dtype.bits == 64:  # the same, on the way to float64
        low = 2**11 - 1
        x = select(abs(cast(x, float64)) < 2.0**53, x, (x | ((x & low) + low)) & ~low)
    exact = cast(x, float64)
    nearest = cast(exact, float32)
    back = cast(nearest, float64)
    toward_zero = bitcast(nearest, int32) - cast(abs(back) > abs(exact), int32)
    return bitcast(toward_zero | cast(~equal(back, exact), int32), float32)


def _is_native(dtype: DType, target: Target) -> bool:
    return dtype is float16 and (target.arch == "aarch64" or "f16c" in target.features)


def _widen(x: Expr, target: Target) -> Expr:
    dtype = x.dtype
    if dtype.is_integer:
        spare = 8 - dtype.bits
        return bitcast(x, dtype.wide) << spare >> spare
    if _is_native(dtype, target):
        return cast(x, float32)
    return bitcast(_decode(cast(bitcast(x, _container(dtype)), int32), dtype), float32)


def _narrow(x: Expr, dtype: DType, target: Target) -> Expr:
    if dtype.is_integer:
        return bitcast(cast(x, uint8) & (1 << dtype.bits) - 1, dtype)
    single = _rounded_to_odd(x)
    if _is_native(dtype, target):
        return sym.convert(single, dtype)
    return bitcast(cast(_encode(single, dtype), _container(dtype)), dtype)


def convert(x: Expr, dtype: DType, target: Target) -> Expr:
    """`symbolic.convert(x, dtype)`, in casts that the target has instructions for."""
    wide = _widen(x, target) if x.dtype.is_narrow else x
    return _narrow(wide, dtype, target) if dtype.is_narrow else cast(wide, dtype)
