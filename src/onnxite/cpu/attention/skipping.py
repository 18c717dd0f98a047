"""The keys at the end of a block that no query of a unit can see."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnxite.cpu.description import Cpu
from onnxite.cpu.products.formula import FlatProduct
from onnxite.dtypes import float32
from onnxite.loops import Buffer, Builder
from onnxite.lowering.vector_math.expansion import expand
from onnxite.symbolic import (
    Dim,
    Expr,
    Var,
    cast,
    ceil_div,
    const,
    extent_of,
    is_op,
    minimum,
    reduce,
    rewriter,
    select,
    substitute,
)

_OUTWEIGHS = 1e37  # any score: a mask that lowers one by so much rules it out


def mask_of(score: Expr, total: Var) -> Expr:
    """What the score would be, were the product's `total` of no account."""
    if total not in score.free:
        return score
    if is_op(score, "add") or (is_op(score, "sub") and total not in score.args[1].free):
        return score.rebuild([mask_of(arg, total) for arg in score.args])
    if is_op(score, "select") and total not in score.args[0].free:
        return select(score.args[0], *[mask_of(arg, total) for arg in score.args[1:]])
    return const(0, score.dtype)


@dataclass(frozen=True)
class Skipping:
    """For the stages of one block. The `mask` is of a `row`, and of a column of the scores."""

    scores: FlatProduct
    values: FlatProduct
    mask: Expr
    row: Var
    largest: Buffer  # of each row's scores so far
    cpu: Cpu

    def needed(self, b: Builder, width: Expr) -> Expr:
        """The block's keys, less any last panels that the mask rules out and that are finite."""
        panel, kept = self.scores.panel, b.variable(0, "kept")
        b.assign(kept, width)
        with b.forever():
            b.break_if(kept <= 0)
            first, count = Var("first", bounds=(0, width.hi)), Var("count", bounds=(1, panel))
            b.define(first, (kept - 1) // panel * panel)
            b.define(count, kept - first)
            b.break_if(self._shows(b, first, count))
            b.break_if(self._has_special(b, first, count))
            b.assign(kept, first)
        return b.let(kept)

    def _shows(self, b: Builder, first: Expr, count: Expr) -> Expr:
        shows, mask = b.variable(False, "shows"), self.mask
        floor = select(self.largest[self.row] > -_OUTWEIGHS / 2, -_OUTWEIGHS, -math.inf)

        def is_seen(key: Expr) -> Expr:
            return ~(substitute(mask, {self.scores.column: first + key}) <= floor)

        with b.loop(extent_of(self.row)) as r:
            b.break_if(shows)
            b.define(self.row, extent_of(self.row) - 1 - r)  # under a causal mask, it sees the most
            b.assign(shows, self._any(b, [count], is_seen))
        return shows

    def _has_special(self, b: Builder, first: Expr, count: Expr) -> Expr:
        """Among these keys of the block, or their values."""
        scores, values = self.scores, self.values
        expanded = rewriter(lambda node: expand(node, self.cpu.target))

        def any_in(p: FlatProduct, step: Expr, steps: Dim, columns: Dim) -> Expr:
            def is_special(k: Expr, j: Expr) -> Expr:
                return ~(abs(expanded(cast(p.right[(step + k) * p.panel + j], float32))) < math.inf)

            return self._any(b, [steps, columns], is_special)

        step = scores.first_step + first // scores.panel * scores.panel_steps
        found = b.variable(any_in(scores, step, extent_of(scores.run), count), "special")
        with b.loop(ceil_div(extent_of(values.column), values.panel)) as panel:
            step = values.first_step + panel * values.panel_steps + first
            columns = minimum(extent_of(values.column) - panel * values.panel, values.panel)
            b.assign(found, found | any_in(values, step, count, columns))
        return found

    def _any(self, b: Builder, counts: list[Dim], test: Callable[..., Expr]) -> Expr:
        return self.cpu.emitter(b).values([reduce("max", counts, test)])[0]
