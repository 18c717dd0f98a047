"""Seeing through shape arithmetic that an exporter did in int32 or in floats."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import float32, float64, int32, int64
from onnxite.graph import assume
from onnxite.symbolic import Const, Expr, Op, as_index

# Up to these magnitudes a type holds every integer.
_EXACT_UP_TO = {int32: 2**31 - 1, float32: 2**24, float64: 2**53}
_FINEST_FRACTION = 256

_Fraction = tuple[Expr, int]  # the denominator is a power of two


def _operation(node: Op, parts: list[_Fraction]) -> _Fraction | None:
    (a, p), (b, q) = parts[0], parts[-1]
    common = max(p, q)
    if node.kind in ("add", "sub", "min", "max"):
        return sym.apply(node.kind, a * (common // p), b * (common // q)), common
    if node.kind == "mul":
        return a * b, p * q
    if node.kind == "ceil":
        return (a + p - 1) // p, 1
    if node.kind == "floor":
        return a // p, 1
    if node.kind in ("cast", "index"):
        if node.dtype.is_float or p == 1:
            return a, p
        return (a // p, 1) if a.lo >= 0 else None
    if node.kind == "div" and isinstance(b, Const) and b.value > 0:
        if node.dtype.is_float:
            return (a * q, p * b.value) if b.value.bit_count() == 1 else None
        return (a // b, 1) if a.lo >= 0 else None
    return None


def _fraction(node: Expr, limits: list[Expr]) -> _Fraction | None:
    """The node's exact value, provided that the conditions added to `limits` hold."""
    if node.is_index and not sym.is_op(node, "index"):
        return node, 1
    if node.dtype is not int64 and node.dtype not in _EXACT_UP_TO:
        return None
    if node.dtype is float32 and not sym.follows_from_shapes(node):
        return None  # data may well make a size too large for it
    if isinstance(node, Const):
        if not abs(node.value) <= _EXACT_UP_TO[node.dtype]:
            return None
        top, bottom = node.value.as_integer_ratio()
        return (as_index(top), bottom) if bottom <= _FINEST_FRACTION else None
    if not isinstance(node, Op) or (node.dtype is int64 and node.kind not in ("cast", "index")):
        return None
    parts = [part for arg in node.args if (part := _fraction(arg, limits))]
    result = _operation(node, parts) if len(parts) == len(node.args) else None
    if result is None or result[1] > _FINEST_FRACTION:
        return None
    if node.dtype in _EXACT_UP_TO:
        limits.append(abs(result[0]) <= _EXACT_UP_TO[node.dtype])
    return result


def exact_index(value: Expr) -> Expr | None:
    """The index that a number computed from sizes equals, assuming that no size is so large as to
    round or wrap on the way. None if it depends on data, or may have a fraction.
    """
    if value.reads:
        return None
    if value.is_index:
        return sym.rewriter(lambda n: _whole(n) if sym.is_op(n, "index") else None)(value)
    return _whole(value)


def _whole(value: Expr) -> Expr | None:
    limits: list[Expr] = []
    found = _fraction(value, limits)
    if found is None or found[1] != 1 or (holds := sym.all_of(limits)) is sym.FALSE:
        return None
    assume(holds, "a size is too large for the type that it is computed in", found[0])
    return found[0]
