"""GreedySearch and Sampling, which keep one sequence for each item."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxite import symbolic as sym
from onnxite.dtypes import float32, float64, int64
from onnxite.errors import UnsupportedError
from onnxite.graph import Tensor, Writable, compute, handwritten, require
from onnxite.loops import Builder
from onnxite.ops.control.subgraphs import Subgraph
from onnxite.ops.generators.random import classes_at
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.search import decoders
from onnxite.ops.microsoft.search.generation import (
    Choice,
    Text,
    generate,
    length_limit,
)
from onnxite.ops.microsoft.search.scores import Rules
from onnxite.ops.reductions.normalization import softmax
from onnxite.ops.reductions.reduction import argmax
from onnxite.ops.reductions.scans import cumsum
from onnxite.ops.reductions.sorting import top_k
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted, require_shape, scalar
from onnxite.symbolic import Dim, Expr

_MULTIPLIER, _MODULUS = 16807, 2**31 - 1  # of Park and Miller's generator, C++'s minstd_rand0

# From the scores: each row's token [rows, 1], and any further outputs of the operator.
Picker = Callable[[Tensor, Text], list[Tensor]]


def _search(
    pick: Picker,
    input_ids: Tensor,
    max_length: Tensor,
    min_length: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    init_decoder: Subgraph | None = None,
    model_type: int = 0,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    temperature: float = 1.0,
    encoder: Subgraph | None = None,
    decoder_start_token_id: int = -1,
) -> tuple[Tensor, ...]:
    if model_type != 0:
        raise UnsupportedError("only model_type 0, a decoder with no encoder, is supported")
    limit, pad, first = length_limit(max_length), pad_token_id, init_decoder or decoder
    model = decoders.gpt(input_ids, attention_mask, first, decoder, 1, limit, pad)
    batch, masks = input_ids.shape[0], (vocab_mask, prefix_vocab_mask)
    rules = Rules(
        batch, 1, eos_token_id, min_length, repetition_penalty, no_repeat_ngram_size, *masks
    )

    def choose(logits: Tensor, text: Text, states: list[Tensor]) -> Choice:
        picked, *further = pick(rules.apply(logits, text, temperature), text)
        ended = compute(
            [batch], lambda row: states[0][row] | sym.equal(picked[row, 0], eos_token_id)
        )
        return Choice(
            compute([batch], lambda row: sym.select(ended[row], pad, picked[row, 0])),
            [ended, *further],
        )

    initial = [compute([batch], lambda _: False)]
    sequences, states, _ = generate(model, choose, initial, limit, pad, vocab_size)
    return sequences, *states[1:]


@onnx_op("GreedySearch", domain=DOMAIN)
def greedy_search(*inputs: Any, **attributes: Any) -> tuple[Tensor, ...]:
    """Open in the spec: the end-of-sequence token, and all after it, are given as padding."""
    return _search(lambda scores, _: [argmax(scores, axis=1)], *inputs, **attributes)


def _fractions(seed: Expr, steps: Dim, rows: Dim) -> Tensor:
    """Doubles in [0, 1), as GNU's C++ library makes them from its default generator."""

    def write(b: Builder, _: Expr, out: Writable) -> None:
        state = b.variable(sym.maximum(sym.cast(seed, int64) % _MODULUS, 1), "state")

        def digit() -> Expr:
            b.assign(state, state * _MULTIPLIER % _MODULUS)
            return b.let(sym.cast(state - 1, float64))

        base = float(_MODULUS - 1)
        with b.loop(steps) as step, b.loop(rows) as row:
            low, high = digit(), digit()
            out[step, row] = (low + high * base) / (base * base)

    return handwritten(write, [(float64, (steps, rows))])[0]


def _nucleus(scores: Tensor, top_p: float, least: int, filler: float, custom: bool) -> Tensor:
    """The scores of the likeliest tokens, whose probabilities reach `top_p`; `filler` elsewhere."""
    rows, words = scores.shape
    ranked, order = top_k(scores, words)
    mass = cumsum(softmax(ranked), 1, exclusive=custom, reverse=not custom)

    def last_rank(row: Expr) -> Expr:
        def stays(i: Expr) -> Expr:
            share = sym.const(top_p, float32)
            return mass[row, i] <= share if custom else (mass[row, i] > 1 - share) | (i < least)

        return sym.reduce("max", [words], lambda i: sym.select(stays(i), i, 0))

    last = compute([rows], last_rank)

    def element(row: Expr, word: Expr) -> Expr:
        score, bar = scores[row, word], ranked[row, last[row]]
        stays = (score > bar) | (sym.equal(score, bar) & (word <= order[row, last[row]]))
        return sym.select(stays, score, filler)

    return compute(scores.shape, element)


@onnx_op("Sampling", domain=DOMAIN)
def sampling(
    input_ids: Tensor,
    max_length: Tensor,
    min_length: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    presence_mask: Tensor | None = None,
    seed: Tensor | None = None,
    *,
    top_p: float = 0.0,
    min_tokens_to_keep: int = 0,
    filter_value: float = -1e20,
    custom: int = 0,
    presence_penalty: float = 0.0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Open in the spec: as GreedySearch. The random numbers are those of ONNX Runtime on Linux, and
    an omitted seed is 0. The likeliest token is never filtered out. `filtered_logits` are the last
    step's. `presence_penalty` lowers every token that `presence_mask` marks, which ONNX Runtime's
    CPU kernel does not.
    """
    require(input_ids.rank == 2, "input_ids must be a matrix", input_ids)
    batch, start = input_ids.shape[0], scalar(0 if seed is None else seed, int64)
    require(start >= 0, "the seed is negative")
    fractions = _fractions(start, length_limit(max_length), batch)

    def pick(scores: Tensor, text: Text) -> list[Tensor]:
        require_shape(presence_mask, "presence_mask", *scores.shape)
        if presence_mask is not None:
            scores = scores - converted(presence_mask, float32) * presence_penalty
        kept = _nucleus(scores, top_p, min_tokens_to_keep, filter_value, custom == 1)
        drawn = compute([batch, 1], lambda row, _: fractions[text.added, row])
        return [classes_at(kept, drawn), kept]

    masks = vocab_mask, prefix_vocab_mask, attention_mask
    return _search(
        pick, input_ids, max_length, min_length, repetition_penalty, *masks, **attributes
    )
