"""Constructors of scalar expressions. Each checks types, folds constants and simplifies.

`numeric.MEANINGS` lists the kinds that `apply` takes. No rule here changes a float's value.

A computed float16 or bfloat16 is `unrounded`: a float32 that goes by the narrow type, and that the
next operation takes whole. Only `convert` rounds it. That kind exists only while a graph is traced.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from onnxite.dtypes import DType, bool_, float32, float64, int64
from onnxite.errors import ShapeError
from onnxite.symbolic import algebra, numeric
from onnxite.symbolic.expr import (
    INT_MAX,
    INT_MIN,
    MAX_SIZE,
    Const,
    Dim,
    Expr,
    Op,
    Scalar,
    intern,
    is_op,
    make_op,
)
from onnxite.symbolic.memo import memoized
from onnxite.symbolic.polynomial import integer, terms_of

_COMPARISONS = frozenset(("lt", "le", "eq"))
_BITWISE = frozenset(("and", "or", "xor", "not", "shl", "shr", "floordiv", "mod"))
_ANY_NUMBER = _COMPARISONS | {"add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max"}
_ON_BOOLS = {"min": "and", "max": "or", "add": "or", "mul": "and"}
_LARGEST_FACTOR = 2**40
_LONGEST_CHAIN = 16


def const(value: Any, dtype: DType) -> Const:
    """The value, rounded or wrapped to the type. Any NaN becomes the standard one."""
    if dtype.is_float:
        value = float(value)
        if dtype is float32:
            value = ctypes.c_float(value).value
        elif dtype is not float64:
            with np.errstate(over="ignore"):
                value = float(np.array(value).astype(dtype.numpy))
        return intern(Const, (dtype, repr(value)), math.nan if math.isnan(value) else value, dtype)
    if dtype is bool_:
        value = bool(value)
    else:
        least = int(dtype.lowest)
        value = (int(value) - least) % 2**dtype.bits + least
    return intern(Const, (dtype, value), value, dtype)


TRUE, FALSE = const(True, bool_), const(False, bool_)


def as_expr(value: Scalar, dtype: DType | None = None) -> Expr:
    """A Python number as a constant: of `dtype` if given, else bool, int64 or float32."""
    if isinstance(value, Expr):
        return value
    if type(value) is int and (dtype is int64 or dtype is None) and INT_MIN <= value <= INT_MAX:
        return integer(value)
    if type(value) is bool and (dtype is bool_ or dtype is None):
        return TRUE if value else FALSE
    if dtype is not None and dtype.is_half:
        return cast(as_expr(value, float32), dtype)
    if isinstance(value, (bool, np.bool_)):
        return const(value, dtype or bool_)
    if isinstance(value, (int, np.integer)):
        return const(value, dtype or int64)
    if not isinstance(value, (float, np.floating)):
        raise ShapeError(f"expected a number or a scalar expression, got {value!r}")
    if dtype is not None and not dtype.is_float and not float(value).is_integer():
        raise ShapeError(f"{value} is not a value of type {dtype}")
    return const(value, dtype or float32)


def as_index(value: Dim) -> Expr:
    """An integer as an index. The caller vouches that arithmetic on it does not overflow."""
    if not isinstance(value, Expr):
        return integer(int(value))
    if value.is_index:
        return value
    if not value.dtype.is_integer and value.dtype is not bool_:
        raise ShapeError(f"expected an integer, got {value.dtype}")
    lo, hi = int(value.dtype.lowest), int(value.dtype.highest)
    wide = cast(value, int64)
    if wide.is_index:
        return wide
    return algebra.atom("index", (wide,), lo if hi <= INT_MAX else INT_MIN, hi)


def as_dim(value: Dim) -> Dim:
    """An integer as a dimension: a plain `int` where it is constant."""
    if type(value) is int:
        return value
    index = as_index(value)
    return index.value if isinstance(index, Const) else index


def _unify(kind: str, operands: Sequence[Scalar]) -> Sequence[Expr]:
    """Python numbers take the type of the expressions beside them."""
    if len(operands) == 2:  # as nearly all are, so it pays to spell this out
        a, b = operands
        if isinstance(a, Expr):
            b = b if isinstance(b, Expr) else as_expr(b, a.dtype)
            if a.dtype is b.dtype:
                return a, b
    dtype = None
    for x in operands:
        if isinstance(x, Expr):
            dtype = x.dtype
            break
        if isinstance(x, float):
            dtype = float32
    args = [x if isinstance(x, Expr) else as_expr(x, dtype) for x in operands]
    for arg in args:
        if arg.dtype is not args[0].dtype:
            raise ShapeError(f"operands of {kind} differ in type: {[arg.dtype for arg in args]}")
    return args


def _evaluated(kind: str, dtype: DType, args: Sequence[Expr]) -> Expr:
    constants = []
    for arg in args:
        if not isinstance(arg, Const):
            return make_op(kind, dtype, args)
        constants.append(arg)
    arrays = [np.array(c.value, c.dtype.storage) for c in constants]
    return const(numeric.calculate(kind, dtype, *arrays), dtype)


def apply(kind: str, *operands: Scalar) -> Expr:
    """The operation `kind` on operands of one type."""
    args = _unify(kind, operands)
    a, b = args[0], args[-1]
    dtype = a.dtype
    if a.is_index and b.is_index and (result := _on_indices(kind, a, b)) is not None:
        return result
    if dtype.is_narrow:
        result = apply(kind, *[cast(arg, dtype.wide) for arg in args])
        return result if kind in _COMPARISONS else cast(result, dtype)
    if dtype is bool_:
        kind = _ON_BOOLS.get(kind, kind)
    valid = kind not in _BITWISE if dtype.is_float else kind in _ANY_NUMBER or kind in _BITWISE
    if not valid or (dtype.kind == "handle" and kind != "eq"):
        raise ShapeError(f"{kind} is not defined on {dtype}")
    if (result := _identity(kind, a, b)) is not None:
        return result
    return _evaluated(kind, bool_ if kind in _COMPARISONS else dtype, args)


def _may_wrap(index: Expr) -> bool:
    """Whether it looks like hashing, not indexing: a huge factor, or a large power of an axis."""
    terms = terms_of(index)
    if max(map(abs, terms.values())) > _LARGEST_FACTOR:
        return True
    if index.lo > INT_MIN and index.hi < INT_MAX:
        return False
    pairs = (pair for monomial in terms for pair in itertools.combinations(monomial, 2))
    return any(v.extent is not None for a, b in pairs for v in a.free & b.free)


@memoized
def _on_indices(kind: str, a: Expr, b: Expr) -> Expr | None:
    if kind == "neg":
        return algebra.sub(integer(0), a)
    if kind in ("div", "rem") and a.lo >= 0 and b.lo >= 0:
        kind = "floordiv" if kind == "div" else "mod"
    if kind in algebra.OPERATIONS:
        result = algebra.OPERATIONS[kind](a, b)
        if kind in ("add", "sub", "mul") and not isinstance(result, Const):
            return None if _may_wrap(result) else result
        return result
    if kind == "abs" and a.lo >= 0:
        return a
    if kind == "le":
        return ~apply("lt", b, a)
    if kind == "lt":
        if algebra.at_most(b, a):
            return FALSE
        if a.hi < b.lo or (a.hi < INT_MAX and algebra.at_most(algebra.add(a, integer(1)), b)):
            return TRUE
        lanes = max(a.lanes, b.lanes)
        if lanes > 1 and (aligned := algebra.sub(a, b) // lanes).lanes == 1:
            return aligned < 0  # the bound falls between vectors, so all lanes agree
    if kind == "eq":
        gap = algebra.sub(a, b)
        if gap == 0 or gap.lo > 0 or gap.hi < 0:
            return const(gap == 0, bool_)
    return None


def _identity(kind: str, a: Expr, b: Expr) -> Expr | None:
    if kind == "not" and is_op(a, "not"):
        return a.args[0]
    if a is b and kind in ("and", "or", "min", "max"):
        return a
    if type(a) is not Const and type(b) is not Const:
        return None
    for known, other in ((b, a), (a, b)):
        if not isinstance(known, Const):
            continue
        if a.dtype is bool_ and kind in ("and", "or"):
            return other if known.value == (kind == "and") else known
        if known.value == 1 and (kind == "mul" or (kind == "div" and known is b)):
            return other
        exact_zero = known.value == 0 and not a.dtype.is_float
        if exact_zero and (kind == "add" or (kind in ("sub", "shl", "shr") and known is b)):
            return other
    return None


def _choose(kind: str, condition: Scalar, then: Scalar, otherwise: Scalar) -> Expr:
    test, (a, b) = as_expr(condition), _unify(kind, (then, otherwise))
    if test.dtype is not bool_:
        raise ShapeError(f"a condition must be bool, got {test.dtype}")
    if isinstance(test, Const) or a is b:
        return a if a is b or test else b
    if is_op(a, "unrounded") or is_op(b, "unrounded"):
        return cast(_choose(kind, test, cast(a, float32), cast(b, float32)), a.dtype)
    if not a.reads and not b.reads:
        kind = "select"
        lo, hi = min(a.lo, b.lo), max(a.hi, b.hi)
        if a.is_index and b.is_index and max(-lo, hi) <= 2 * MAX_SIZE:
            return algebra.atom(kind, (test, a, b), lo, hi)
    return make_op(kind, a.dtype, (test, a, b))


def select(condition: Scalar, then: Scalar, otherwise: Scalar) -> Expr:
    """One of two values. Both are computed, so both must read in bounds."""
    return _choose("select", condition, then, otherwise)


def branch(condition: Scalar, then: Scalar, otherwise: Scalar) -> Expr:
    """One of two values. The other's reads do not happen, so they may be out of bounds."""
    return _choose("branch", condition, then, otherwise)


def cast(value: Scalar, dtype: DType) -> Expr:
    """The value as another type. A float16 or a bfloat16 keeps the precision of float32."""
    x = as_expr(value, dtype if isinstance(value, float) and dtype.is_float else None)
    if x.dtype is dtype:
        return x
    if not dtype.is_half:
        return convert(x, dtype)
    wide = convert(x, float32)
    narrow = convert(wide, dtype)
    is_exact = convert(narrow, float32) is wide
    return narrow if is_exact else make_op("unrounded", dtype, (wide,))


def convert(x: Expr, dtype: DType) -> Expr:
    """The value that `dtype` can really hold, as `numeric.convert` gives it."""
    if is_op(x, "unrounded"):
        x = x.args[0]
    if x.dtype is dtype:
        return x
    if "handle" in (x.dtype.kind, dtype.kind):
        raise ShapeError(f"cannot cast {x.dtype} to {dtype}")
    if is_op(x, "cast") and x.args[0].dtype is dtype and x.dtype is dtype.wide:
        return x.args[0]
    return _evaluated("cast", dtype, (x,))


def bitcast(x: Expr, dtype: DType) -> Expr:
    """The same bits as another type of the same size."""
    if x.dtype.itemsize != dtype.itemsize:
        raise ShapeError(f"cannot reinterpret {x.dtype} as {dtype}: their sizes differ")
    if x.dtype is dtype:
        return x
    x = convert(x, x.dtype)
    folded = _evaluated("bitcast", dtype, (x,))
    is_nan = isinstance(folded, Const) and folded.value != folded.value
    return make_op("bitcast", dtype, (x,)) if is_nan else folded  # a constant keeps no payload


_CONVERSIONS = {"cast": convert, "unrounded": cast, "bitcast": bitcast}


def vector_op(kind: str, dtype: DType, args: Sequence[Expr], lanes: int, detail: Any) -> Expr:
    """An operation across lanes, which only the loop IR has; `loops.vector` lists them."""
    node = make_op(kind, dtype, args, detail)
    node.lanes = lanes
    return node


def reapply(node: Op, args: Sequence[Expr]) -> Expr:
    if node.detail is not None:
        return vector_op(node.kind, node.dtype, args, node.lanes, node.detail)
    if node.kind in ("select", "branch"):
        return _choose(node.kind, *args)
    if node.kind in _CONVERSIONS:
        return _CONVERSIONS[node.kind](args[0], node.dtype)
    return as_index(args[0]) if node.kind == "index" else apply(node.kind, *args)


def minimum(a: Scalar, b: Scalar) -> Expr:
    return apply("min", a, b)


def maximum(a: Scalar, b: Scalar) -> Expr:
    return apply("max", a, b)


def clamp(x: Scalar, lo: Scalar, hi: Scalar) -> Expr:
    return minimum(maximum(x, lo), hi)


def equal(a: Scalar, b: Scalar) -> Expr:
    """Equality at run time. (`==` asks whether two expressions are written the same.)"""
    return apply("eq", a, b)


def is_nan(x: Expr) -> Expr:
    return ~equal(x, x)


def fold(kind: str, values: Sequence[Expr]) -> Expr:
    """One or more values combined: left to right, or in halves once that would nest too deeply."""
    if len(values) == 1:
        return values[0]
    middle = len(values) - 1 if len(values) <= _LONGEST_CHAIN else len(values) // 2
    return apply(kind, fold(kind, values[:middle]), fold(kind, values[middle:]))


def all_of(conditions: Iterable[Scalar]) -> Expr:
    return reduce(Expr.__and__, conditions, as_expr(True))


def any_of(conditions: Iterable[Scalar]) -> Expr:
    return reduce(Expr.__or__, conditions, as_expr(False))


def within(index: Dim, extent: Dim) -> Expr:
    """0 <= index < extent"""
    return apply("le", 0, index) & apply("lt", index, extent)


def pick(position: Dim, choices: Sequence[Scalar]) -> Expr:
    """`choices[position]`, for a position that may be known only at run time."""
    return _pick_between(position, _unify("pick", choices), 0, len(choices))


def _pick_between(position: Dim, values: Sequence[Expr], start: int, stop: int) -> Expr:
    if stop - start == 1:
        return values[start]
    middle = (start + stop) // 2
    return select(
        as_index(position) < middle,
        _pick_between(position, values, start, middle),
        _pick_between(position, values, middle, stop),
    )
