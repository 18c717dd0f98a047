"""Arithmetic and proofs on indices. Every index has a value.

Division by zero gives 0, unless the divisor has cancelled: `n * m // m` is `n` for every `m`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from onnxite.dtypes import int64
from onnxite.symbolic.expr import INT_MAX, INT_MIN, Const, Expr, Op, Var, is_op, make_op, order_of
from onnxite.symbolic.memo import memoized
from onnxite.symbolic.polynomial import (
    Poly,
    Terms,
    bounds,
    combine,
    divide,
    from_terms,
    integer,
    multiply,
    terms_of,
)

_ZERO, _ONE = integer(0), integer(1)
_PROOF_DEPTH = 3
_MOST_EXPANDED_TERMS = 128  # multiplied out, a product of sums grows exponentially


def atom(kind: str, args: tuple[Expr, ...], lo: int, hi: int) -> Expr:
    """An index that the polynomials treat as opaque."""
    if lo == hi:
        return integer(lo)
    node = make_op(kind, int64, args)
    node.is_index, node.lo, node.hi = True, max(lo, INT_MIN), min(hi, INT_MAX)
    order_of(node)
    return node


def add(a: Expr, b: Expr) -> Expr:
    if a is _ZERO or b is _ZERO:
        return b if a is _ZERO else a
    return from_terms(combine(terms_of(a), terms_of(b)))


def sub(a: Expr, b: Expr) -> Expr:
    return from_terms(combine(terms_of(a), terms_of(b), -1))


def mul(a: Expr, b: Expr) -> Expr:
    if a is _ONE or b is _ONE:
        return b if a is _ONE else a
    left, right = terms_of(a), terms_of(b)
    if min(len(left), len(right)) > 1 and len(left) * len(right) > _MOST_EXPANDED_TERMS:
        corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
        return atom("mul", (a, b), min(corners), max(corners))
    return from_terms(multiply(left, right))


@memoized
def _split(a: Expr, b: Expr) -> tuple[Expr, Expr, bool]:
    """q and r with a = q*b + r, and whether 0 <= r < b is proven."""
    quotient, remainder = divide(terms_of(a), terms_of(b))
    if isinstance(b, Const) and b.value > 0:
        carry, offset = divmod(remainder.pop((), 0), b.value)
        quotient, remainder = combine(quotient, {(): carry}), combine(remainder, {(): offset})
        lo, hi = bounds(remainder)
        if lo // b.value == hi // b.value:
            carry = lo // b.value
            return from_terms(quotient) + carry, from_terms(remainder) - carry * b.value, True
        return from_terms(quotient), from_terms(remainder), False
    rest = from_terms(remainder)
    if not remainder or (at_most(integer(0), rest) and at_most(rest + 1, b)):
        return from_terms(quotient), rest, True
    return integer(0), a, False


def _common_step(a: Expr, b: Expr) -> tuple[Expr, Expr, Expr] | None:
    """g, x and s with a = g*x + s, where b is a constant multiple of g and 0 <= s < g."""
    if b.lo < 0:
        return None
    content, terms = math.gcd(*terms_of(b).values()), terms_of(a)
    unit = from_terms({m: c // content for m, c in terms_of(b).items()})
    factors = {math.gcd(c, content) for m, c in terms.items() if m} - {content}
    for factor in sorted(factors - {1} if unit is _ONE else factors, reverse=True):
        coarse, fine, exact = _split(a, step := unit * factor)
        if exact:
            return step, coarse, fine
    return None


def floordiv(a: Expr, b: Expr) -> Expr:
    if b == 0:
        return b
    if isinstance(a, Const) and isinstance(b, Const):
        return from_terms({(): a.value // b.value})
    quotient, rest, exact = _split(a, b)
    if exact:
        return quotient
    if found := _common_step(rest, b):
        return quotient + floordiv(found[1], floordiv(b, found[0]))
    if b.lo > 0:
        for monomial, coefficient in terms_of(rest).items():
            inner = monomial[0] if len(monomial) == coefficient == 1 else None
            if inner is not None and is_op(inner, "floordiv") and isinstance(inner.args[1], Const):
                top, bottom = inner.args
                if bottom.lo > 0 and isinstance(rest - inner, Const):
                    return quotient + floordiv(top + (rest - inner) * bottom, bottom * b)
        corners = [n // d for n in (rest.lo, rest.hi) for d in (b.lo, b.hi)]
        lo, hi = min(corners), max(corners)
    elif rest.lo >= 0 and b.lo >= 0:
        lo, hi = 0, rest.hi
    else:
        hi = max(abs(rest.lo), abs(rest.hi))
        lo = -hi
    return quotient + atom("floordiv", (rest, b), lo, hi)


def mod(a: Expr, b: Expr) -> Expr:
    if b == 0:
        return b
    if isinstance(a, Const) and isinstance(b, Const):
        return integer(a.value % b.value)
    _, rest, exact = _split(a, b)
    if exact:
        return rest
    if found := _common_step(rest, b):
        step, coarse, fine = found
        return mod(coarse, floordiv(b, step)) * step + fine
    return atom("mod", (rest, b), min(b.lo + 1, 0), max(b.hi - 1, 0))


def _extremum(kind: str, a: Expr, b: Expr) -> Expr:
    pick = min if kind == "min" else max
    if at_most(a, b):
        return a if kind == "min" else b
    if at_most(b, a):
        return b if kind == "min" else a
    for nested, other in ((a, b), (b, a)):
        # max(max(n - 1, 0) - 1, 0) is max(n - 2, 0): cropping again and again must not nest.
        offset = integer(terms_of(nested).get((), 0))
        if is_op(inner := sub(nested, offset), kind):
            p, q = (add(arg, offset) for arg in inner.args)
            for kept, spare in ((p, q), (q, p)):
                is_idle = spare.lo >= other.hi if kind == "min" else spare.hi <= other.lo
                if is_idle and all(x.lo > INT_MIN and x.hi < INT_MAX for x in (p, q)):
                    return _extremum(kind, kept, other)
    args = (a, b) if order_of(a) < order_of(b) else (b, a)
    return atom(kind, args, pick(a.lo, b.lo), pick(a.hi, b.hi))


def minimum(a: Expr, b: Expr) -> Expr:
    return _extremum("min", a, b)


def maximum(a: Expr, b: Expr) -> Expr:
    return _extremum("max", a, b)


def broadcast(a: Expr, b: Expr) -> Expr:
    """The size that two sizes broadcast to, given that they are equal or that one is 1."""
    for one, other in ((a, b), (b, a)):
        if other == 1 or one is other or (is_op(one, "broadcast") and other in one.args):
            return one
    for one in (a, b):
        if isinstance(one, Const):
            return one
    for one, other in ((a, b), (b, a)):
        is_never_one = one.lo > 1 or math.gcd(*terms_of(one).values()) > 1
        if is_never_one or (isinstance(one, Var) and _at_one(other, one) == 1):
            return one
    args = (a, b) if order_of(a) < order_of(b) else (b, a)
    return atom("broadcast", args, max(min(a.lo, b.lo), 0), max(a.hi, b.hi))


def _at_one(index: Expr, symbol: Var) -> Expr:
    if symbol not in index.free:
        return index
    return (
        integer(1) if index is symbol else index.rebuild([_at_one(a, symbol) for a in index.args])
    )


def at_most(a: Expr, b: Expr) -> bool:
    """Whether a <= b is proven. False means unknown."""
    if a is b or a.hi <= b.lo:
        return True
    if a.lo > b.hi:
        return False
    return _is_proven_at_most(a, b)


@memoized
def _is_proven_at_most(a: Expr, b: Expr) -> bool:
    gap = combine(terms_of(b), terms_of(a), -1)
    if _nonnegative(gap, _PROOF_DEPTH):
        return True
    axes = {v: (integer(0), v.extent - 1) for v in a.free | b.free if v.extent is not None}
    least = extreme(from_terms(gap), axes, upper=False) if axes else None
    return least is not None and _nonnegative(terms_of(least), _PROOF_DEPTH)


def _nonnegative(terms: Terms, depth: int) -> bool:
    """Try the ranges; then replace an atom by what bounds it, and try again."""
    lo, hi = bounds(terms)
    if lo >= 0 or hi < 0 or depth == 0:
        return lo >= 0
    for monomial, c in terms.items():
        if len(monomial) != 1 or not isinstance(node := monomial[0], Op):
            continue
        rest = {m: k for m, k in terms.items() if m is not monomial}
        if node.kind in ("min", "max"):
            quantifier = any if (node.kind == "max") == (c > 0) else all
            if quantifier(
                _nonnegative(combine(rest, terms_of(x), c), depth - 1) for x in node.args
            ):
                return True
        elif node.kind == "floordiv" and isinstance(d := node.args[1], Const) and d.value > 0:
            top = node.args[0] - (d.value - 1 if c > 0 else 0)
            if _nonnegative(combine(multiply(rest, {(): d.value}), terms_of(top), c), depth - 1):
                return True
    return False


def extreme(index: Expr, ranges: Mapping[Var, tuple[Expr, Expr]], *, upper: bool) -> Expr | None:
    """A bound on `index` as each variable takes its (first, last) range, if one can be found."""
    if index.free.isdisjoint(ranges):
        return index
    if isinstance(index, Var):
        return ranges[index][upper]
    if isinstance(index, Poly):
        total: Expr = integer(0)
        for monomial, coefficient in index.terms.items():
            term: Expr = integer(coefficient)
            varies = any(not factor.free.isdisjoint(ranges) for factor in monomial)
            if varies and len(monomial) > 1 and any(factor.lo < 0 for factor in monomial):
                return None
            for factor in monomial:
                bound = extreme(factor, ranges, upper=upper == (coefficient > 0))
                if bound is None:
                    return None
                term = mul(term, bound)
            total = add(total, term)
        return total
    if isinstance(index, Op) and index.kind in ("floordiv", "mod", "min", "max"):
        right = index.args[1]
        monotonic = index.kind in ("min", "max")
        if monotonic or (right.lo >= 0 and right.free.isdisjoint(ranges)):
            if index.kind == "mod":
                return right - 1 if upper else integer(0)
            a, b = (extreme(arg, ranges, upper=upper) for arg in index.args)
            return None if a is None or b is None else OPERATIONS[index.kind](a, b)
    return None


@memoized
def recombine(index: Expr) -> Expr:
    """Cancel `x // n * n + x % n`, which arises where a reshaped index meets its strides."""
    remainders = [a for a in index.args if is_op(a, "mod")] if isinstance(index, Poly) else []
    if not remainders:
        return index

    def opaque(candidate: Expr) -> int:
        return len({a for m in terms_of(candidate) for a in m if isinstance(a, Op)})

    for group in (remainders, *[[one] for one in remainders]):
        spelled = {a: a.args[0] - a.args[1] * floordiv(*a.args) for a in group}
        candidate = index.rebuild([spelled.get(a, a) for a in index.args])
        if opaque(candidate) < opaque(index):
            return recombine(candidate)
    return index


@memoized
def stride(index: Expr, axis: Var) -> Expr | None:
    """How far `index` moves when `axis` grows by 1, or None unless that is the same everywhere."""
    step: Terms = {}
    for monomial, coefficient in terms_of(index).items():
        varying = [factor for factor in monomial if axis in factor.free]
        if varying == [axis]:
            step[tuple(factor for factor in monomial if factor is not axis)] = coefficient
        elif varying:
            return None
    return from_terms(step)


OPERATIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}
