"""Helpers for operators that work along some of a tensor's axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from onnxite import symbolic as sym
from onnxite.graph import require
from onnxite.ops.support.operands import Integers, integers, normalize_axis, wrap_index
from onnxite.symbolic import MAX_SIZE, Dim, Expr, Scalar

T = TypeVar("T")


def replaced(items: Sequence[T], position: int, *new: T) -> list[T]:
    """A shape or an index with one entry exchanged for any number of others."""
    return [*items[:position], *new, *items[position + 1 :]]


def clamped_integer(value: Dim) -> Expr:
    """A user's integer, clamped so that it still exceeds every size but sums cannot overflow."""
    index = sym.as_index(value)
    is_computed_from_sizes = not index.reads and not isinstance(index, sym.Const)
    return index if is_computed_from_sizes else sym.clamp(index, -MAX_SIZE - 1, MAX_SIZE + 1)


class Axes:
    """A list of distinct axes, by default all, which may arrive at run time."""

    def __init__(self, axes: Integers | None, rank: int) -> None:
        given: Sequence[Dim] = range(rank) if axes is None else integers(axes)
        for axis in given:
            if isinstance(axis, int):
                normalize_axis(axis, rank)
        self._rank, self._axes = rank, [wrap_index(axis, rank) for axis in given]
        inside = sym.all_of(sym.within(axis, rank) for axis in self._axes)
        require(inside, f"an axis is out of range for rank {rank}", *given)
        pairs = (sym.equal(a, b) for i, a in enumerate(self._axes) for b in self._axes[:i])
        require(~sym.any_of(pairs), "the axes repeat", *given)

    def spread(self, values: Sequence[Scalar], default: Scalar, what: str) -> list[Expr]:
        """One value for each axis of the tensor, from one for each listed axis."""
        count = len(self._axes)
        require(len(values) == count, f"{what} has {len(values)} values for {count} axes")
        spread = [sym.as_expr(default)] * self._rank
        for axis, value in zip(self._axes, values, strict=True):
            spread = [sym.select(sym.equal(axis, i), value, old) for i, old in enumerate(spread)]
        return spread
