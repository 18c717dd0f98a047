"""Sequences that lie end to end along one axis of tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnxite import symbolic as sym
from onnxite.dtypes import int32
from onnxite.graph import Tensor, compute, require
from onnxite.ops.support.operands import require_all, require_shape
from onnxite.symbolic import Dim, Expr, as_index

_MOST_CAPTURED = 8


class Runs(NamedTuple):
    batch: Dim
    start: Callable[[Expr], Expr]
    length: Callable[[Expr], Expr]
    owner: Callable[[Expr], Expr]  # the sequence that a token is in

    def locate(self, token: Expr) -> tuple[Expr, Expr]:
        """A token's sequence, and its place there."""
        n = self.owner(token)
        return n, token - self.start(n)

    def captured(self, counts: Tensor | None, capacity: int) -> Callable[[Expr, Expr], Expr]:
        """Whether a sequence's token is one of the first, whose changes of state are given out."""
        is_valid = 0 <= capacity <= _MOST_CAPTURED
        require(is_valid, f"state_update_capacity is {capacity}, not 0 to {_MOST_CAPTURED}")
        require((counts is None) == (capacity == 0), "capture_count goes with a positive capacity")
        require_shape(counts, "capture_count", self.batch)
        if counts is None:
            return lambda n, t: sym.FALSE
        return lambda n, t: (t < as_index(counts[n])) & (t < self.length(n))


def equal_runs(batch: Dim, length: Dim) -> Runs:
    return Runs(batch, lambda n: n * length, lambda _: as_index(length), lambda t: t // length)


def ragged_runs(offsets: Tensor, tokens: Dim) -> Runs:
    """From where each sequence starts, followed by where the last one ends."""
    require(offsets.rank == 1 and offsets.shape[0] >= 2, "expected two or more offsets", offsets)
    batch = offsets.shape[0] - 1

    def start(n: Dim) -> Expr:
        return as_index(offsets[n])

    covers = sym.equal(start(0), 0) & sym.equal(start(batch), tokens)
    require(covers, "the offsets must run from 0 to the number of tokens", offsets, tokens)
    require_all(
        offsets, lambda n: sym.within(as_index(n), tokens + 1), "the offsets are out of range"
    )
    lengths = compute([batch], lambda n: start(n + 1) - start(n))
    require_all(lengths, lambda length: length >= 0, "the offsets decrease", offsets)

    def ended_before(t: Expr) -> Expr:
        return sym.reduce("add", [batch - 1], lambda n: sym.cast(start(n + 1) <= t, int32))

    owners = compute([tokens], ended_before)
    return Runs(batch, start, lambda n: as_index(lengths[n]), lambda t: as_index(owners[t]))
