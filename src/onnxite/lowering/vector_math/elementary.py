"""Elementary functions of float32, in operations that vectorize.

Each states its worst error in units of the last place (ULP), with or without a fused multiply-add.
NaN, infinities, signed zeros and subnormal numbers come out as they do in C. The coefficients are
minimax fits of the relative error, lowest power first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxite.dtypes import float32, float64, int32
from onnxite.symbolic import (
    Expr,
    Scalar,
    apply,
    as_expr,
    bitcast,
    cast,
    clamp,
    equal,
    is_nan,
    maximum,
    minimum,
    select,
)
from onnxite.target import Target

_LN2 = math.log(2)
_LN2_HEAD = 355 / 512  # so short that its product with any exponent is exact
_SIGN = -(2**31)
_FRACTION_BITS = 23

# (exp(r) - 1) / r for |r| <= ln 2
_EXPM1 = (1.0, 0.50000024, 0.16666648, 0.041662063, 0.008334254, 0.0014092015, 0.00019854137)
# and for half that range
_EXPM1_NEAR = (0.9999997, 0.49999148, 0.16667637, 0.041898023, 0.008290297)
# (log(1 + f) - f) / f^2 for 1 + f between sqrt(1/2) and sqrt(2)
_LOG = (
    -0.4999999, 0.3333395, -0.25001797, 0.19962059, -0.1656961, 0.14917299, -0.14313406,
    0.087437175,
)  # fmt: skip
# f(x) / x as a function of x^2
_SIN = (1.0, -0.1666666, 0.008333069, -0.0001980978, 2.6061098e-06)
_TANH_TOP = (1.0, 0.13382645, 0.003497422, 2.0635873e-05, 1.3385644e-08)
_TANH_BOTTOM = (1.0, 0.46715966, 0.025884187, 0.00032884858, 7.7905287e-07)
_ERF_TOP = (1.1283792, 0.12721695, 0.036860436)
_ERF_BOTTOM = (1.0, 0.44607925, 0.081342705, 0.006354103, -6.836618e-05)
# The 16th root of 1 - erf(x), as a function of x^2, for x from 2 to 4
_ERF_TAIL = (0.95382833, -0.07200933, 0.0036315282, -0.00015007937, 3.2222229e-06)

# Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**_FRACTION_BITS + 127
# At the low end the scale is exactly zero, so masked logits never meet slow subnormal arithmetic.
_EXP_RANGE = (-176.0, 89.0)
_INVERSE_TWO_PI = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F  # times 2^200


def _fma(a: Scalar, b: Scalar, c: Scalar) -> Expr:
    return apply("fma", a, b, c)


def _polynomial(x: Expr, coefficients: Sequence[Scalar]) -> Expr:
    total = as_expr(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _flip_sign(x: Expr, by: Expr) -> Expr:
    """`x`, negated where `by` has its sign bit."""
    return bitcast(bitcast(x, int32) ^ (bitcast(by, int32) & _SIGN), float32)


def _exp_parts(x: Expr, target: Target) -> tuple[Expr, Expr]:
    """float32 `r` and `scale` with exp(x) = exp(r) * scale^2, for `x` of either precision.

    Two equal factors reach the subnormal results and infinity, which one power of two cannot.
    """
    x = clamp(x, *_EXP_RANGE)
    rounded = _fma(cast(x, float32), 0.5 / _LN2, _ROUNDER)
    k = cast(rounded - _ROUNDER, x.dtype)
    if target.has_fma or x.dtype is float64:
        r = _fma(k, -2 * _LN2, x)
    else:
        r = _fma(k, 2 * (_LN2_HEAD - _LN2), _fma(k, -2 * _LN2_HEAD, x))
    return cast(r, float32), bitcast(bitcast(rounded, int32) << _FRACTION_BITS, float32)


def exp(x: Expr, target: Target) -> Expr:
    """Within 6 ULP, and 2.5 where |x| < 10."""
    r, scale = _exp_parts(x, target)
    return _polynomial(r, (1.0, *_EXPM1)) * scale * scale


def exp_of_negative(x: Expr, factor: Scalar = 1.0) -> Expr:
    """Times a power of two that many calls share, for x <= 0.

    Within 3 ULP down to -3, and 70 beyond; but a subnormal result may be 0.
    """
    x = maximum(x, -127 * _LN2)
    rounded = _fma(x, 1 / _LN2, _ROUNDER)
    scale = bitcast(bitcast(rounded, int32) << _FRACTION_BITS, float32)
    return (
        _polynomial(_fma(rounded - _ROUNDER, -_LN2, x), [factor * c for c in (1.0, *_EXPM1_NEAR)])
        * scale
    )


def expm1(x: Expr, target: Target) -> Expr:
    """Within 6 ULP."""
    r, _ = _exp_parts(x, target)
    return select(abs(x) < 0.693, x * _polynomial(r, _EXPM1), exp(x, target) - 1)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """`m` near 1 and a whole `e` with x = m * 2^e, for positive finite `x`."""
    is_tiny = x < 2.0**-126
    bits = bitcast(x * select(is_tiny, 2.0**_FRACTION_BITS, 1.0), int32)
    e = (bits - bitcast(as_expr(math.sqrt(0.5)), int32)) >> _FRACTION_BITS
    m = bitcast(bits - (e << _FRACTION_BITS), float32)
    return m, cast(e, float32) - select(is_tiny, float(_FRACTION_BITS), 0.0)


def _log_or_limit(x: Expr, ordinary: Expr) -> Expr:
    """`ordinary` where `x` is positive and finite; elsewhere what its logarithm must be."""
    limit = cast(select(equal(x, 0), -math.inf, math.nan), ordinary.dtype)
    return select(x > 0, select(x < math.inf, ordinary, math.inf), limit)


def _log_plus(x: Expr, small: Expr | None) -> Expr:
    m, e = _log_parts(x)
    f = m - 1
    tail = f * _polynomial(f, _LOG)
    near_one = _fma(f, tail, f) if small is None else f + _fma(f, tail, small)
    return _log_or_limit(x, _fma(e, _LN2, near_one))


def log(x: Expr, target: Target) -> Expr:
    """Within 2 ULP."""
    return _log_plus(x, None)


def log1p(x: Expr, target: Target) -> Expr:
    """Within 2 ULP."""
    rounded = x + 1
    lost = x - (rounded - 1)
    return select(equal(rounded, 1), x, _log_plus(rounded, lost / rounded))


def power(x: Expr, y: Expr, target: Target) -> Expr:
    """Within 2.5 ULP. The logarithm is in double precision, as `y` magnifies its error."""
    m, e = (cast(part, float64) for part in _log_parts(abs(x)))
    s = (m - 1) / (m + 1)
    logarithm = _fma(e, _LN2, s * _polynomial(s * s, [2 / n for n in range(1, 13, 2)]))
    magnitude = exp(_log_or_limit(abs(x), logarithm) * cast(y, float64), target)
    is_whole, half = equal(apply("trunc", y), y), y * 0.5
    is_odd = is_whole & ~equal(apply("trunc", half), half)
    result = select(is_odd, _flip_sign(magnitude, x), magnitude)
    result = select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    is_one = equal(y, 0) | equal(x, 1) | (equal(x, -1) & equal(abs(y), math.inf))
    return select(is_one, 1, result)


def tanh(x: Expr, target: Target) -> Expr:
    """Within 7 ULP, and never beyond 1."""
    square = minimum(x * x, 9.02**2)  # from there on, the result rounds to 1
    return clamp(x * (_polynomial(square, _TANH_TOP) / _polynomial(square, _TANH_BOTTOM)), -1, 1)


def erf(x: Expr, target: Target) -> Expr:
    """Within 7 ULP; and within 1.5 where |x| > 2.8, since GELU takes the distance from -1."""
    square = minimum(x * x, 16)
    middle = x * (_polynomial(square, _ERF_TOP) / _polynomial(square, _ERF_BOTTOM))
    root = _polynomial(square, _ERF_TAIL)
    for _ in range(3):
        root *= root
    return select(square > 4, _flip_sign(_fma(-root, root, 1), x), middle)


def divide_by(x: Expr, divisor: float) -> Expr:
    """By a fused multiply-add, which mends the product with the reciprocal.

    It is the rounded quotient itself, and within 1 ULP where that or `x` is below 2^-100.
    """
    inverse = as_expr(1 / divisor, float32)
    near = x * inverse
    mended = _fma(-_fma(near, divisor, -x), inverse, near)
    return select(is_nan(mended), near, mended)


def _turns(x: Expr) -> Expr:
    """|x| / 2pi, less whole turns, in double precision, however large `x` is.

    1 / 2pi comes in pieces of 29 bits. Each product with the 24 bits of `x` is then exact, and
    so is dropping its whole part. The last piece is too small to give one.
    """
    wide, rest, parts = cast(abs(x), float64), _INVERSE_TWO_PI, []
    for _ in range(5):
        shift = rest.bit_length() - 29
        piece = rest >> shift << shift
        product, rest = wide * (piece / 2**200), rest - piece
        parts.append(product - apply("round", product))
    total = sum(parts[1:], parts[0])
    return _fma(wide, rest / 2**200, total)


def _sine_of_turns(turns: Expr) -> Expr:
    t = turns - apply("round", turns)
    angle = maximum(minimum(t, 0.5 - t), -0.5 - t) * math.tau
    return angle * _polynomial(angle * angle, _SIN)


def sin(x: Expr, target: Target) -> Expr:
    """Within 3 ULP."""
    return _flip_sign(cast(_sine_of_turns(_turns(x)), float32), x)


def cos(x: Expr, target: Target) -> Expr:
    """Within 3 ULP."""
    return cast(_sine_of_turns(_turns(x) + 0.25), float32)


def tan(x: Expr, target: Target) -> Expr:
    """Within 3 ULP."""
    turns = _turns(x)
    return _flip_sign(cast(_sine_of_turns(turns) / _sine_of_turns(turns + 0.25), float32), x)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": exp, "expm1": expm1, "log": log, "log1p": log1p, "pow": power, "tanh": tanh, "erf": erf,
    "sin": sin, "cos": cos, "tan": tan,
}  # fmt: skip
