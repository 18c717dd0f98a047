"""Operations that no instruction does, spelled in ones that vectorize."""

from __future__ import annotations

import math

from onnxite.dtypes import float32
from onnxite.lowering.vector_math import conversions, elementary
from onnxite.symbolic import Const, Expr, Op
from onnxite.target import Target

_WIDE = 64  # bytes: such a vector takes longer to divide than five other operations
_DIVISORS = 2.0**-24, 2.0**24


def _slow_divisor(node: Op, target: Target) -> float | None:
    divisor = node.args[1]
    if node.dtype is not float32 or target.vector_bytes < _WIDE or not target.has_fma:
        return None
    if not isinstance(divisor, Const) or not _DIVISORS[0] < divisor.value < _DIVISORS[1]:
        return None
    return None if math.frexp(divisor.value)[0] == 0.5 else divisor.value  # LLVM multiplies


def expand(node: Expr, target: Target) -> Expr | None:
    """What replaces this one node, if anything. Its operands are already expanded."""
    if not isinstance(node, Op):
        return None
    if node.dtype is float32 and node.kind in elementary.FUNCTIONS:
        return elementary.FUNCTIONS[node.kind](*node.args, target)
    if node.kind == "div" and (divisor := _slow_divisor(node, target)):
        return elementary.divide_by(node.args[0], divisor)
    if node.kind == "cast" and (node.dtype.is_narrow or node.args[0].dtype.is_narrow):
        return conversions.convert(node.args[0], node.dtype, target)
    return None
