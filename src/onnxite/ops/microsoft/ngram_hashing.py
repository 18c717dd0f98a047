"""Hashes of the last few tokens, by which Engram layers look up their memories."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.token_runs import Runs, equal_runs, ragged_runs
from onnxite.ops.movement.reshaping import view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.limits import limit_cases
from onnxite.ops.support.operands import require_all, require_shape, scalar
from onnxite.symbolic import Expr

# The value at a place in a sequence. Negative places are those of earlier calls.
_History = Callable[[Expr, Expr], Expr]


def _history(
    runs: Runs, now: Tensor, past: Tensor | None, reach: int, missing: Callable[[Expr], Expr]
) -> _History:
    require_shape(past, "the past", runs.batch, reach)

    def value(n: Expr, t: Expr) -> Expr:
        earlier = missing(n) if past is None else past[n, reach + t]
        return sym.branch(t >= 0, now[runs.start(n) + t], earlier)

    return value


def _last(runs: Runs, history: _History, reach: int) -> Tensor:
    return compute([runs.batch, reach], lambda n, i: history(n, runs.length(n) - reach + i))


def _hashed(
    runs: Runs,
    ids: Tensor,
    multipliers: Tensor,
    sizes: Tensor,
    past: Tensor | None,
    offsets: Tensor | None,
    eos: Tensor | None,
    segments: Tensor | None,
    past_segments: Tensor | None = None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: bool = False,
) -> tuple[Tensor, _History, _History | None]:
    """The hashes, and the histories of the ids and of their segments."""
    reach = max_ngram_size - 1
    require(min(reach, n_head_per_ngram) > 0, "max_ngram_size or n_head_per_ngram is too small")
    limit_cases(reach * reach, "pairs of tokens in an n-gram")
    require(ids.dtype.lowest <= pad_id <= ids.dtype.highest, "pad_id is out of range", ids)
    is_enough = multipliers.rank == 1 and multipliers.shape[0] > reach
    require(is_enough, f"expected at least {max_ngram_size} multipliers", multipliers)
    heads = reach * n_head_per_ngram
    require_shape(sizes, "vocab_sizes", heads)
    require_shape(offsets, "head_offsets", heads)
    require_all(sizes, lambda size: size > 0, "a vocabulary is empty")
    filler = scalar(pad_id if eos is None else eos, ids.dtype)
    token = _history(runs, ids, past, reach, lambda _: filler)
    segment = None
    if segments is not None:
        segment = _history(runs, segments, past_segments, reach, lambda n: segments[runs.start(n)])

    def mix(at: Expr, order: Expr) -> Expr:
        n, t = runs.locate(at)
        terms = [ids[at] * multipliers[0]]
        is_cut: Expr = sym.FALSE
        for back in range(1, max_ngram_size):
            earlier = token(n, t - back)
            if reset_on_eos and eos is not None:
                is_cut |= sym.equal(earlier, filler)
            if segment is not None:
                is_cut |= ~sym.equal(segment(n, t - back), segment(n, t))
            terms.append(sym.select(is_cut, filler, earlier) * multipliers[back])
        return sym.pick(order, [*accumulate(terms, operator.xor)][1:])

    mixes = compute([ids.size, reach], mix)

    def element(at: Expr, head: Expr) -> Expr:
        rest = sym.apply("mod", mixes[at, head // n_head_per_ngram], sizes[head])
        return rest if offsets is None else rest + offsets[head]

    return compute([ids.size, heads], element), token, segment


@onnx_op("NGramHashMapping", domain=DOMAIN)
def ngram_hash_mapping(
    ids: Tensor,
    multipliers: Tensor,
    sizes: Tensor,
    past: Tensor | None = None,
    offsets: Tensor | None = None,
    eos: Tensor | None = None,
    segments: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    require(ids.rank == 2, "expected a batch of sequences", ids)
    require_shape(segments, "segment_ids", *ids.shape)
    runs, flat = equal_runs(*ids.shape), view(ids, [ids.size])
    segments = None if segments is None else view(segments, flat.shape)
    hashes, token, _ = _hashed(
        runs, flat, multipliers, sizes, past, offsets, eos, segments, **attributes
    )
    present = _last(runs, token, attributes["max_ngram_size"] - 1)
    return view(hashes, [*ids.shape, hashes.shape[1]]), present


@onnx_op("VarlenNGramHashMapping", domain=DOMAIN)
def varlen_ngram_hash_mapping(
    ids: Tensor,
    multipliers: Tensor,
    sizes: Tensor,
    starts: Tensor,
    past: Tensor | None = None,
    offsets: Tensor | None = None,
    eos: Tensor | None = None,
    segments: Tensor | None = None,
    past_segments: Tensor | None = None,
    capture_count: Tensor | None = None,
    *,
    state_update_capacity: int = 0,
    **attributes: Any,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Open in the spec: without `past_segment_ids`, the past is in the first token's segment."""
    require(ids.rank == 1, "expected a vector of tokens", ids)
    require_shape(segments, "segment_ids", ids.size)
    require(past_segments is None or segments is not None, "past_segment_ids needs segment_ids")
    runs = ragged_runs(starts, ids.size)
    require_all(compute([runs.batch], runs.length), lambda n: n > 0, "a sequence is empty", starts)
    hashes, token, segment = _hashed(
        runs, ids, multipliers, sizes, past, offsets, eos, segments, past_segments, **attributes
    )
    reach = attributes["max_ngram_size"] - 1
    is_captured = runs.captured(capture_count, state_update_capacity)

    def update(n: Expr, t: Expr, i: Expr) -> Expr:
        return sym.branch(is_captured(n, t), token(n, t + 1 - reach + i), attributes["pad_id"])

    updates = compute([runs.batch, state_update_capacity, reach], update)
    present_segments = None if segment is None else _last(runs, segment, reach)
    return hashes, _last(runs, token, reach), present_segments, updates
