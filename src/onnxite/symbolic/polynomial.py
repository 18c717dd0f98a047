"""The normal form of indices: sums of integer multiples of products of atoms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, TypeAlias

from onnxite.dtypes import int64
from onnxite.symbolic.expr import INT_MAX, INT_MIN, Const, Expr, Order, intern
from onnxite.symbolic.memo import memoized

Monomial: TypeAlias = tuple[Expr, ...]  # sorted by `order`; () is the constant term
Terms: TypeAlias = dict[Monomial, int]

_order = attrgetter("order")


class Poly(Expr):
    """A polynomial that is neither a constant nor a lone atom."""

    __slots__ = ("terms",)

    def __init__(self, unsorted: Terms) -> None:
        terms = dict(sorted(unsorted.items(), key=lambda term: [*map(_order, term[0])]))
        Expr.__init__(self, int64, tuple(dict.fromkeys(chain.from_iterable(terms))))
        self.terms, self.is_index = terms, True
        lo, hi = bounds(terms)
        self.lo, self.hi = lo if lo > INT_MIN else INT_MIN, hi if hi < INT_MAX else INT_MAX

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return self._with_atoms(*args)

    @memoized
    def _with_atoms(self, *args: Expr) -> Expr:
        pairs = zip(self.args, args, strict=True)
        atoms = {old: terms_of(new) for old, new in pairs if new is not old}
        total: Terms = {}
        for monomial, coefficient in self.terms.items():
            product: Terms = {monomial: coefficient}
            if not atoms.keys().isdisjoint(monomial):
                product = {tuple([atom for atom in monomial if atom not in atoms]): coefficient}
                for atom in filter(atoms.__contains__, monomial):
                    product = multiply(product, atoms[atom])
            for m, c in product.items():
                total[m] = total.get(m, 0) + c
        return from_terms(total)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, ([*self.terms.items()],)

    def traits(self) -> tuple[Any, ...]:
        return tuple(self.terms.items())

    def describe(self, args: Sequence[str]) -> str:
        names = dict(zip(self.args, args, strict=True))
        parts = []
        for monomial, c in self.terms.items():
            factors = [str(abs(c))] * (abs(c) != 1 or not monomial)
            text = "*".join(factors + sorted(names[atom] for atom in monomial))
            parts.append((c < 0, not monomial, text))
        text = "".join(f" {'-' if minus else '+'} {part}" for minus, _, part in sorted(parts))
        text = text[3:] if text[1] == "+" else "-" + text[3:]
        return f"({text})" if len(parts) > 1 else text


def _restored(terms: Sequence[tuple[Monomial, int]]) -> Expr:
    return from_terms({tuple(sorted(monomial, key=_order)): c for monomial, c in terms})


@lru_cache(maxsize=4096)
def integer(value: int) -> Const:
    return intern(Const, (int64, value), value, int64)


def terms_of(index: Expr) -> Terms:
    """The index's terms. The result may be shared: do not change it."""
    if isinstance(index, Poly):
        return index.terms
    if isinstance(index, Const):
        return {(): index.value} if index.value else {}
    return {(index,): 1}


def from_terms(terms: Terms) -> Expr:
    if 0 in terms.values():
        terms = {m: c for m, c in terms.items() if c}
    if not terms:
        return integer(0)
    if len(terms) == 1:
        ((monomial, coefficient),) = terms.items()
        if not monomial:
            return integer((coefficient - INT_MIN) % 2**64 + INT_MIN)
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return intern(Poly, (frozenset(terms.items()),), terms)


def combine(a: Terms, b: Terms, factor: int = 1) -> Terms:
    """a + factor * b"""
    total = dict(a)
    for monomial, coefficient in b.items():
        if value := total.get(monomial, 0) + factor * coefficient:
            total[monomial] = value
        else:
            total.pop(monomial, None)
    return total


def multiply(a: Terms, b: Terms) -> Terms:
    product: Terms = {}
    for m, c in a.items():
        for n, d in b.items():
            monomial = tuple(sorted(m + n, key=_order)) if m and n else m or n
            product[monomial] = product.get(monomial, 0) + c * d
    return product


def divide(a: Terms, b: Terms) -> tuple[Terms, Terms]:
    """A quotient and remainder with a = quotient * b + remainder, by long division."""

    def order(monomial: Monomial) -> tuple[int, list[Order]]:
        return len(monomial), [atom.order for atom in reversed(monomial)]

    lead = max(b, key=order)
    quotient: Terms = {}
    remainder: Terms = {}
    while a:
        top = max(a, key=order)
        rest = list(top)
        for atom in lead:
            if atom in rest:
                rest.remove(atom)
        if len(rest) == len(top) - len(lead) and a[top] % b[lead] == 0:
            step = {tuple(rest): a[top] // b[lead]}
            quotient, a = combine(quotient, step), combine(a, multiply(step, b), -1)
        else:
            remainder[top] = a[top]
            a = {m: c for m, c in a.items() if m is not top}
    return quotient, remainder


def bounds(terms: Terms) -> tuple[int, int]:
    """The least and greatest value that the atoms' ranges allow."""
    total_lo = total_hi = 0
    for monomial, coefficient in terms.items():
        lo = hi = coefficient
        for atom in monomial:
            if atom.lo >= 0 and (lo >= 0 or hi <= 0):  # nearly all are
                lo, hi = (lo * atom.lo, hi * atom.hi) if lo >= 0 else (lo * atom.hi, hi * atom.lo)
                continue
            corners = (lo * atom.lo, lo * atom.hi, hi * atom.lo, hi * atom.hi)
            lo, hi = min(corners), max(corners)
        total_lo, total_hi = total_lo + lo, total_hi + hi
    return total_lo, total_hi
