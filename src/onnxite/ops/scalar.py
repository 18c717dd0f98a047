"""Functions of single elements, for the body of a `compute`. This module is public.

Elements also have Python's arithmetic, `<`, `<=`, `>` and `>=`, and `&`, `|` and `~`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxite import symbolic as sym
from onnxite.dtypes import as_dtype
from onnxite.ops.elementwise.casting import explicit_cast
from onnxite.symbolic import (
    Expr,
    Scalar,
    branch,
    clamp,
    equal,
    maximum,
    minimum,
    reduce,
    select,
    within,
)

__all__ = [
    "abs",
    "branch",
    "cast",
    "clamp",
    "cos",
    "equal",
    "erf",
    "exp",
    "floor",
    "log",
    "maximum",
    "minimum",
    "power",
    "reduce",
    "select",
    "sin",
    "sqrt",
    "tanh",
    "within",
]


def _unary(kind: str) -> Callable[[Scalar], Expr]:
    return lambda x: sym.apply(kind, x)


abs, floor, sqrt, exp, log = map(_unary, ("abs", "floor", "sqrt", "exp", "log"))
sin, cos, tanh, erf = map(_unary, ("sin", "cos", "tanh", "erf"))


def power(base: Scalar, exponent: Scalar) -> Expr:
    return sym.apply("pow", base, exponent)


def cast(x: Scalar, dtype: Any) -> Expr:
    element = as_dtype(dtype)
    return explicit_cast(x, element) if isinstance(x, Expr) else sym.cast(x, element)
