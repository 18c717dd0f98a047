"""Penalties and bans, which change the scores [rows, vocabulary] before a token is chosen."""

from __future__ import annotations

from dataclasses import dataclass

from onnxite import symbolic as sym
from onnxite.dtypes import LOWEST_FLOAT32, float32
from onnxite.graph import Tensor, Writable, compute, handwritten, require
from onnxite.loops import Builder
from onnxite.ops.microsoft.decoding_aids import without_repeats
from onnxite.ops.microsoft.search.generation import Text
from onnxite.ops.support.operands import Number, require_shape, scalar
from onnxite.symbolic import Dim, Expr, as_index

BANNED = LOWEST_FLOAT32
_LATEST_FIRST_TIMESTAMP = 50  # one second


@dataclass(frozen=True)
class Rules:
    """What every search takes."""

    batch: Dim
    beams: Dim
    eos: int
    min_length: Tensor | None
    repetition_penalty: Tensor | None
    no_repeat_ngram_size: int
    vocab_mask: Tensor | None
    prefix_vocab_mask: Tensor | None

    def apply(self, scores: Tensor, text: Text, temperature: Number | None) -> Tensor:
        words = scores.shape[1]
        require_shape(self.vocab_mask, "vocab_mask", words)
        require_shape(self.prefix_vocab_mask, "prefix_vocab_mask", self.batch, words)
        if self.repetition_penalty is not None:
            scores = _penalized(scores, text, scalar(self.repetition_penalty, float32))
        if (size := self.no_repeat_ngram_size) > 0:
            scores = without_repeats(scores, text.sequences, text.length, size, BANNED)
        shortest = as_index(0 if self.min_length is None else scalar(self.min_length))
        heat = scalar(1.0 if temperature is None else temperature, float32)

        def element(row: Expr, word: Expr) -> Expr:
            banned = sym.equal(word, self.eos) & (shortest > text.length)
            if self.vocab_mask is not None:
                banned |= sym.equal(self.vocab_mask[word], 0)
            if self.prefix_vocab_mask is not None:
                allowed = self.prefix_vocab_mask[row // self.beams, word]
                banned |= sym.equal(allowed, 0) & sym.equal(text.added, 0)
            return sym.select(banned, BANNED, scores[row, word]) / sym.select(heat > 0, heat, 1)

        return compute(scores.shape, element)


def _penalized(scores: Tensor, text: Text, penalty: Expr) -> Tensor:
    """The tokens of the text become less likely."""
    require(penalty > 0, "repetition_penalty must be positive")
    rows, words = scores.shape

    def write(b: Builder, row: Expr, out: Writable) -> None:
        with b.loop(text.length) as i:
            word = b.let_index(text.sequences[row, i])
            with b.when(sym.within(word, words)):
                score = b.let(scores[row, word])
                out[row, word] = sym.select(score < 0, score * penalty, score / penalty)

    return handwritten(write, [scores], tasks=rows, work=16 * text.length)[0]


@dataclass(frozen=True)
class Timestamps:
    """Whisper's rules: timestamps come in pairs, never go back, and win by their sum."""

    first: int  # all tokens from this one on are timestamps
    eos: int
    never: tuple[int, ...]
    only_before: tuple[int, ...]  # the first timestamp

    def apply(self, scores: Tensor, text: Text) -> Tensor:
        (rows, words), first = scores.shape, self.first
        known = (as_index(first) > 0) & (as_index(words) > first)
        require(known, "beginning_timestamp_token_id is out of range")
        scores = self._in_order(scores, text)
        stamps = sym.maximum(words - first, 0)
        peaks = compute(
            [rows], lambda r: sym.reduce("max", [stamps], lambda k: scores[r, first + k])
        )

        def prefers_time(row: Expr) -> Expr:
            def share(k: Expr) -> Expr:
                score = scores[row, first + k]
                return sym.select(score > BANNED, sym.apply("exp", score - peaks[row]), 0)

            total = sym.apply("log", sym.reduce("add", [stamps], share)) + peaks[row]
            return total > sym.reduce("max", [first], lambda word: scores[row, word])

        timed = compute([rows], prefers_time)
        element = lambda row, word: sym.select(
            timed[row] & (word < first), BANNED, scores[row, word]
        )
        return compute(scores.shape, element)

    def _in_order(self, scores: Tensor, text: Text) -> Tensor:
        rows, tokens, length, first = scores.shape[0], text.sequences, text.length, self.first

        def latest(stop: Dim) -> Tensor:
            """The position of each row's last timestamp before `stop`, or a negative number."""

            def place(row: Expr, i: Expr) -> Expr:
                return sym.select(tokens[row, i] >= first, i, -1)

            return compute([rows], lambda r: sym.reduce("max", [stop], lambda i: place(r, i)))

        last, earlier = latest(length), latest(length - 1)

        def element(row: Expr, word: Expr) -> Expr:
            has_begun, ends_in_time = earlier[row] >= 0, sym.equal(last[row], length - 1)
            is_unpaired = ends_in_time & has_begun & (earlier[row] < length - 2)
            now = as_index(tokens[row, sym.maximum(as_index(last[row]), 0)])
            is_past = (last[row] >= 0) & sym.select(is_unpaired, word < now, word <= now)
            bans = [
                *[sym.equal(word, token) for token in self.never],
                *[sym.equal(word, token) & has_begun for token in self.only_before],
                (word >= first) & (is_past | (ends_in_time & ~is_unpaired)),
                (word < self.eos) & is_unpaired,
                (word > first + _LATEST_FIRST_TIMESTAMP) & ~has_begun,
            ]
            return sym.select(sym.any_of(bans), BANNED, scores[row, word])

        return compute(scores.shape, element)


def forced(scores: Tensor, text: Text, ids: Tensor, batch: Dim, beams: Dim) -> Tensor:
    """Leave only the token that `ids` [batch, steps] holds for this step, unless it is negative."""
    require(ids.rank == 2, "extra_decoding_ids must be a matrix", ids)
    require_shape(ids, "extra_decoding_ids", batch, ids.shape[1])

    def wanted(item: Expr) -> Expr:
        steps = sym.minimum(text.added + 1, ids.shape[1])
        unbroken = sym.reduce("min", [steps], lambda i: ids[item, i] >= 0)
        return sym.branch(
            unbroken & (as_index(text.added) < ids.shape[1]), ids[item, text.added], -1
        )

    tokens = compute([batch], wanted)

    def element(row: Expr, word: Expr) -> Expr:
        token = as_index(tokens[row // beams])
        only = sym.select(sym.equal(word, token), sym.const(0, float32), BANNED)
        return sym.select(token < 0, scores[row, word], only)

    return compute(scores.shape, element)
