"""Floats are summed in blocks, each from zero, since a long running total swamps its terms.

Blocks are twice as long as those of ONNX Runtime's products, so errors are at most twice its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onnxite.loops import Builder
from onnxite.symbolic import Dim, Expr, Var, as_index, ceil_div, clamp, extent_of, minimum

LONGEST_PLAIN_SUM = 256
LONGEST_OVER_WEIGHTS = 512  # where one factor is constant
_LONGEST_BLOCK = 2048


def block_length(terms: Dim, least: int = LONGEST_PLAIN_SUM) -> Expr:
    """The terms in a block. A very long sum has longer ones, or their totals would drift too."""
    return clamp(as_index(terms) // LONGEST_PLAIN_SUM, least, _LONGEST_BLOCK)


def block_lengths(axes: Sequence[Var], terms: int) -> dict[Var, Expr]:
    """The length of a block, for those nested loops that need one. The innermost adds `terms`."""
    lengths = {}
    for v in reversed(axes):
        count = extent_of(v)
        if count.hi * terms <= LONGEST_PLAIN_SUM:
            terms *= max(count.hi, 1)
        else:
            lengths[v], terms = block_length(count * terms) // terms, 1
    return lengths


@contextmanager
def over_blocks(b: Builder, axis: Var, length: Expr | None, totals: list[Var]) -> Iterator[None]:
    """A loop over `axis`. With a `length`, each block of it adds to the totals only at its end."""
    count = extent_of(axis)
    if length is None:
        with b.over(axis, 0, count):
            yield
        return
    with b.loop(ceil_div(count, length), name="block") as block:
        earlier = [b.let(total) for total in totals]
        for total in totals:
            b.assign(total, 0)
        with b.over(axis, block * length, minimum(block * length + length, count)):
            yield
        for total, before in zip(totals, earlier, strict=True):
            b.assign(total, before + total)
