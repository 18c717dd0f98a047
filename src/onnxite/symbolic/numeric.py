"""What each kind of operation means, in NumPy. Folding and the judge of passes both use this."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxite.dtypes import Array, DType


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fma(a: Array, b: Array, c: Array) -> Any:
    return np.asarray(a, np.float64) * b + c


MEANINGS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,  # integers round toward zero; x / 0 is 0
    "rem": np.fmod,  # takes the dividend's sign
    "floordiv": np.floor_divide,  # integers only
    "mod": np.mod,  # integers only; takes the divisor's sign
    "fma": _fma,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,  # NaN wins
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,  # a shift by the width or more moves every bit out
    "shr": np.right_shift,
    "select": np.where,
    "branch": np.where,
    "index": np.asarray,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,  # ties to even
    "pow": np.power,  # floats only, like all that follow
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}


def convert(x: Array, dtype: DType) -> Array:
    """`cast`: floats round to even, or toward zero on the way to an integer; integers wrap."""
    if x.dtype.kind not in "fiub":  # not every pair of narrow types converts directly
        x = x.astype(np.float32)
    if dtype.is_integer and dtype.bits < 32 and x.dtype.kind == "f":
        x = x.astype(np.int32)
    return x.astype(dtype.storage, copy=False)


def calculate(kind: str, dtype: DType, *args: Array) -> Array:
    with np.errstate(all="ignore"):
        if kind == "cast":
            return convert(args[0], dtype)
        if kind == "bitcast":
            return args[0].view(dtype.storage)
        return np.asarray(MEANINGS[kind](*args)).astype(dtype.storage, copy=False)
