"""The list of rules, and what several of them need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuzz.judge import need
from fuzz.program import Dim, Draft, Value, sizes

Grow = Callable[[Draft, Value], Value]


class Rule(NamedTuple):
    grow: Grow
    weight: float


RULES: dict[str, Rule] = {}


def rule(weight: float = 1) -> Callable[[Grow], Grow]:
    def register(grow: Grow) -> Grow:
        RULES[grow.__name__] = Rule(grow, weight)
        return grow

    return register


def fixed(dim: Dim) -> int:
    """The size of a dimension that has to be static, and not empty."""
    need(isinstance(dim, int) and dim > 0)
    return sizes(dim)[0]


def least(dim: Dim) -> int:
    return min(sizes(dim))


def divisor(g: Draft, n: int) -> int:
    return g.choice([d for d in range(1, n + 1) if n % d == 0])


def some_axes(g: Draft, rank: int) -> list[int]:
    """At least one, in any order, some counted from the end."""
    need(rank > 0)
    return [a - rank * g.flag() for a in g.sample(range(rank), g.randint(1, rank))]


def broadcastable(g: Draft, shape: Sequence[Dim], *, widen: bool = True) -> list[Dim]:
    if g.chance(0.4):
        return list(shape)

    def vary(dim: Dim) -> Dim:
        if dim == 1:
            return g.dim(9) if widen and g.chance(0.3) else 1
        if g.is_symbolic and g.chance(0.1):  # a symbol that is 1 in some runs
            each = tuple(g.choice([1, n]) for n in sizes(dim))
            return each if len(set(each)) > 1 else each[0]
        return g.choice([1, dim])

    return [vary(dim) for dim in shape[g.choice([0, g.randint(0, len(shape))]) :]]


def shape_tensor(g: Draft, x: Value, parts: Sequence[int | list[int]]) -> Value:
    """A shape as exporters spell it. A list stands for the product of those axes of `x`."""
    pieces = []
    for part in parts:
        if isinstance(part, int):
            pieces.append(g.constant([part]))
            continue
        first, *others = (g.op("Gather", g.op("Shape", x), g.constant([axis])) for axis in part)
        for other in others:
            first = g.op("Mul", first, other)
        pieces.append(first)
    return g.op("Concat", *pieces, axis=0)


def as_tokens(g: Draft, x: Value) -> Value:
    """As [batch, length, width]: a matrix gains a batch, and an image's pixels become a row."""
    need(x.is_float and 2 <= x.rank <= 4)
    if x.rank == 4:
        return g.op("Transpose", g.op("Reshape", x, g.constant([0, 0, -1])), perm=[0, 2, 1])
    return x if x.rank == 3 else g.op("Unsqueeze", x, g.constant([g.flag()]))
