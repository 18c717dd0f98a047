"""One step of a beam search, and its best hypotheses."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnxite import symbolic as sym
from onnxite.dtypes import float32, float64, int32, int64
from onnxite.graph import Tensor, compute
from onnxite.ops.microsoft.search.generation import Choice, Text
from onnxite.ops.reductions.scans import cumsum
from onnxite.ops.reductions.sorting import top_k
from onnxite.symbolic import Dim, Expr, as_index

_IDLE = -1e9  # the first score of all beams but one, which would only repeat it
# Hypotheses are ranked in float64, so that a vacant place is below even a score of -inf.
_VACANT, _WORST = -math.inf, -1e300

Offer = Callable[[Expr, Expr], tuple[Expr, Expr, Expr]]  # whether there is one, its sum and its row


@dataclass(frozen=True)
class Beams:
    """The states are: which items have ended, each row's sum of log-probabilities, and the scores
    [batch, beams] and tokens [batch, beams, length] of the hypotheses, best first.
    """

    batch: Dim
    width: Dim
    eos: int
    pad: int
    length_penalty: Expr
    early_stopping: bool

    def initial(self, limit: Dim) -> list[Tensor]:
        batch, width = self.batch, self.width
        total = lambda row: sym.select(row % width > 0, sym.const(_IDLE, float32), 0)
        return [
            compute([batch], lambda _: False),
            compute([batch * width], total),
            compute([batch, width], lambda *_: sym.const(_VACANT, float64)),
            compute([batch, width, limit], lambda *_: sym.const(self.pad, int32)),
        ]

    def _score(self, total: Expr, length: Dim) -> Expr:
        divisor = sym.apply("pow", sym.cast(as_index(length), float32), self.length_penalty)
        return sym.maximum(sym.cast(total / divisor, float64), _WORST)

    def _admit(
        self, scores: Tensor, tokens: Tensor, sequences: Tensor, length: Dim, offer: Offer
    ) -> list[Tensor]:
        """The best of the hypotheses and as many offers. Of equals, the older stays."""
        width = self.width

        def score(item: Expr, i: Expr) -> Expr:
            is_made, total, _ = offer(item, i % width)
            new = sym.select(is_made, self._score(total, length), _VACANT)
            return sym.select(i < width, scores[item, i % width], new)

        best, places = top_k(compute([self.batch, 2 * width], score), width)

        def token(item: Expr, rank: Expr, i: Expr) -> Expr:
            place = as_index(places[item, rank])
            new = sequences[offer(item, place % width)[2], i]
            return sym.select(place < width, tokens[item, place % width, i], new)

        return [compute(scores.shape, lambda *at: best[at]), compute(tokens.shape, token)]

    def step(self, log_probabilities: Tensor, text: Text, states: list[Tensor]) -> Choice:
        ended, totals, scores, tokens = states
        batch, width, (rows, words) = self.batch, self.width, log_probabilities.shape
        sums = compute([rows, words], lambda row, word: log_probabilities[row, word] + totals[row])
        flat = compute([batch, width * words], lambda b, i: sums[b * width + i // words, i % words])
        best, places = top_k(flat, 2 * width)  # at most half of them end their sequences

        def word(item: Expr, i: Expr) -> Expr:
            return as_index(places[item, i]) % words

        def parent(item: Expr, i: Expr) -> Expr:
            return item * width + as_index(places[item, i]) // words

        def offer(item: Expr, i: Expr) -> tuple[Expr, Expr, Expr]:
            return sym.equal(word(item, i), self.eos) & ~ended[item], best[item, i], parent(item, i)

        scores, tokens = self._admit(scores, tokens, text.sequences, text.length, offer)
        lives = lambda item, i: sym.cast(~sym.equal(word(item, i), self.eos), int64)
        living = cumsum(compute(best.shape, lives), 1)

        def survivor(row: Expr) -> Expr:
            passed = lambda i: sym.cast(living[row // width, i] <= row % width, int64)
            return sym.reduce("add", [2 * width - 1], passed)

        survivors = compute([rows], survivor)

        def of_survivors(value: Callable[[Expr, Expr], Expr], idle: int) -> Tensor:
            def element(row: Expr) -> Expr:
                item = row // width
                return sym.select(ended[item], idle, value(item, as_index(survivors[row])))

            return compute([rows], element)

        def has_ended(item: Expr) -> Expr:
            worst = scores[item, width - 1]
            if self.early_stopping:
                return worst > _VACANT
            # ONNX Runtime looks for the best candidate at half the item's offset.
            candidate = lambda i: best[sym.unravel(item * width + i, best.shape)]
            hope = self._score(sym.reduce("max", [2 * width], candidate), text.length)
            return ended[item] | (worst >= hope)

        totals = of_survivors(lambda item, i: best[item, i], 0)
        return Choice(
            tokens=of_survivors(word, self.pad),
            states=[compute([batch], has_ended), totals, scores, tokens],
            parents=of_survivors(parent, 0),
            record=sums,
        )

    def best(self, sequences: Tensor, states: list[Tensor], count: Dim) -> tuple[Tensor, Tensor]:
        """The sequences and scores of each item's first hypotheses, counting the open ones."""
        ended, totals, scores, tokens = states
        limit = sequences.shape[1]

        def offer(item: Expr, i: Expr) -> tuple[Expr, Expr, Expr]:
            return ~ended[item], totals[item * self.width + i], item * self.width + i

        scores, tokens = self._admit(scores, tokens, sequences, limit, offer)
        return (
            compute([self.batch, count, limit], lambda *at: tokens[at]),
            compute([self.batch, count], lambda *at: sym.cast(scores[at], float32)),
        )
