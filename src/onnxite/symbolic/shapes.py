"""Symbols, axes, and arithmetic on whole shapes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeAlias
from weakref import WeakValueDictionary

from onnxite.dtypes import float64
from onnxite.symbolic.expr import LIKELY_SIZE, MAX_SIZE, Const, Dim, Expr, Var
from onnxite.symbolic.memo import memoized
from onnxite.symbolic.polynomial import Monomial, from_terms, terms_of
from onnxite.symbolic.rewrite import substitute
from onnxite.symbolic.scalar import as_dim, as_expr, as_index, cast

Shape: TypeAlias = tuple[Dim, ...]

_axes: WeakValueDictionary[tuple[str, int, int], Var] = WeakValueDictionary()


class _InputSize(Var):
    __slots__ = ()


def symbol(name: str, estimate: int = LIKELY_SIZE) -> Var:
    """A new size of an input."""
    return _InputSize(name, bounds=(0, MAX_SIZE), estimate=estimate)


def follows_from_shapes(value: Expr) -> bool:
    """Whether the inputs' shapes alone decide it, so that compiling for them makes it constant."""
    return not value.reads and all(isinstance(v, _InputSize) for v in value.free)


@memoized
def axis(name: str, extent: Dim, lanes: int = 1) -> Var:
    """The one variable with this name and extent, so that equal formulas are one expression."""
    size = as_index(extent)
    key = (name, size.serial, lanes)
    found = _axes.get(key)
    if found is None:
        found = _axes.setdefault(key, Var(name, extent=size, lanes=lanes, standard=True))
    return found


def product(dims: Iterable[Dim]) -> Dim:
    return _product(*dims)


@memoized
def _product(*dims: Dim) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return as_dim(total)


def rough_product(dims: Iterable[Dim]) -> Expr:
    """In float64, so that it shows where `product` would overflow."""
    return math.prod((cast(dim, float64) for dim in dims), start=as_expr(1, float64))


def sum_of(dims: Iterable[Dim]) -> Expr:
    """In time linear in the number of terms, which adding them one by one is not."""
    terms: Counter[Monomial] = Counter()
    for dim in dims:
        terms.update(terms_of(as_index(dim)))
    return from_terms(terms)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return as_dim((a + b - 1) // b)


def dense_strides(shape: Sequence[Dim]) -> Shape:
    return tuple(product(shape[i + 1 :]) for i in range(len(shape)))


def ravel(at: Sequence[Dim], shape: Sequence[Dim]) -> Expr:
    """The row-major position of an element."""
    position = as_index(0)
    for index, extent in zip(at, shape, strict=True):
        position = position * extent + as_index(index)
    return position


def unravel(position: Dim, shape: Sequence[Dim]) -> list[Expr]:
    """The element at a row-major position, which must be in range."""
    at, rest = [], as_index(position)
    for extent in reversed(shape[1:]):
        at.append(rest % extent)
        rest = rest // extent
    return [rest, *reversed(at)] if shape else []


def static(dims: Iterable[Dim]) -> list[int] | None:
    """The values, if all are known at compile time."""
    known = []
    for dim in dims:
        if not isinstance(dim := as_dim(dim), int):
            return None
        known.append(dim)
    return known


def estimate(dim: Dim, *, ample: bool = False) -> int:
    """A likely value, at least 1. It may guide a choice between right answers, nothing more.

    A leading axis is likely to be a batch of one. An `ample` estimate is for where it is not.
    """
    if isinstance(dim, Const):
        dim = dim.value
    elif isinstance(dim, Var) and dim.is_index:
        dim = _guess(dim, ample)
    elif isinstance(dim, Expr):
        dim = _value_at(dim, *[_guess(v, ample) for v in dim.free if v.is_index])
    return dim if dim > 1 else 1


@memoized
def _value_at(dim: Expr, *guesses: int) -> int:
    sizes = (v for v in dim.free if v.is_index)
    value = substitute(dim, dict(zip(sizes, map(as_index, guesses), strict=True)))
    return value.value if isinstance(value, Const) else LIKELY_SIZE


def _guess(v: Var, ample: bool) -> int:
    if v.extent is not None:
        return estimate(v.extent, ample=ample) // 2
    return LIKELY_SIZE if ample and is_doubtful(v) else v.estimate


def is_doubtful(size: Var) -> bool:
    """Whether it is guessed to be 1, and may be anything."""
    return size.estimate == 1 and size.extent is None and size.hi == MAX_SIZE
