"""Attention and MultiHeadAttention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import LOWEST_FLOAT32
from onnxite.graph import (
    Tensor,
    bind,
    broadcast_read,
    compute,
    concat,
    elementwise,
    operate,
    require,
    require_broadcasts,
)
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.caches import in_buffer
from onnxite.ops.movement.indexing import consecutive
from onnxite.ops.movement.reshaping import view
from onnxite.ops.products.attention import (
    appended,
    as_score_bias,
    attention_scores,
    biased,
    merge_heads,
    rotate,
    split_heads,
    total_bias,
    weighted_values,
)
from onnxite.ops.products.matrices import matmul
from onnxite.ops.reductions.normalization import softmax
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_shape, scalar, widened
from onnxite.symbolic import Dim, Expr, as_index

_ROTARY_BASE = 10_000


def pieces(x: Tensor, widths: Sequence[Dim]) -> list[Tensor]:
    """Split along the last axis."""
    fits = x.rank > 0 and sym.equal(x.shape[-1], sum(widths))
    require(fits, "the last axis does not hold the query, key and value", x, *widths)

    return list(consecutive(x, x.rank - 1, widths))


def _padding_bias(mask: Tensor | None, scores: Tensor, penalty: float) -> Tensor | None:
    """From the keys' ends, their ends and then starts, or flags for each key or each pair."""
    if mask is None:
        return None
    batch, _, queries, keys = scores.shape
    require(1 <= mask.rank <= 3, "expected a mask of rank 1 to 3", mask)
    shape = (batch, queries, keys) if mask.rank == 3 else (batch, keys)
    if mask.rank == 1:
        fits = sym.any_of(sym.equal(mask.shape[0], n) for n in (batch, 2 * batch, 3 * batch + 2))
        require(fits, "the mask's length does not fit the batch", mask, scores)
    else:
        require_broadcasts(mask, shape, scores)

    def element(n: Expr, _: Expr, i: Expr, j: Expr) -> Expr:
        if mask.rank == 1:
            start = sym.branch(sym.equal(mask.shape[0], 2 * batch), mask[batch + n], 0)
            kept = (j >= as_index(start)) & (j < as_index(mask[n]))
        else:
            kept = broadcast_read(mask, shape, (n, i, j) if mask.rank == 3 else (n, j)) > 0
        return as_score_bias(kept, scores.dtype, penalty)

    return compute((batch, 1, queries if mask.rank == 3 else 1, keys), element)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    causal_from: Dim | None,
    scale: float,
    penalty: float,
) -> tuple[Tensor, Tensor]:
    """The result and the biased scores. `causal_from` is the first query's position."""
    scores = attention_scores(q, k, scale or None)
    hidden = _padding_bias(mask, scores, penalty)
    if causal_from is not None:
        last = q.shape[2] - 1  # sees every key, even where the keys outnumber the queries
        seen = compute(scores.shape[2:], lambda i, j: (j <= i + causal_from) | (i >= last))
        kept = compute((), lambda: sym.const(0, scores.dtype)) if hidden is None else hidden
        hidden = elementwise(lambda s, value: sym.select(s, value, LOWEST_FLOAT32), seen, kept)
    scores = biased(scores, total_bias(hidden, bias))
    return merge_heads(weighted_values(softmax(scores), k, v)), scores


@onnx_op("Attention", domain=DOMAIN)
@widened
def self_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] | None = None,
    unidirectional: bool = False,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: bool = False,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: bool = False,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    """Attention with its input projection. `past` and the second output stack keys on values.

    Open in the spec: `do_rotary` turns the halves of each head as GPT-NeoX does. Without a past,
    sharing its buffer has no effect. Masks are as in MultiHeadAttention.
    """
    require(x.rank == 3 and weights.rank == 2, "expected ranks 3 and 2", x, weights)
    widths: Sequence[Dim] = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    require(len(widths) == 3 and sym.all_of(n > 0 for n in widths), "expected three hidden sizes")
    require_shape(bias, "bias", weights.shape[1])
    projected = [matmul(x, part) for part in pieces(weights, widths)]
    if bias is not None:
        projected = [y + part for y, part in zip(projected, pieces(bias, widths), strict=True)]
    q, k, v = (split_heads(y, num_heads) for y in projected)
    start: Dim = 0
    pasts: list[Tensor | None] = [None, None]
    if past is not None:
        require(past.rank == 5 and sym.equal(past.shape[0], 2), "expected [2, ...] of rank 5", past)
        pasts = [compute(past.shape[1:], lambda *at, i=i: past[i, *at]) for i in range(2)]
        start = past.shape[3]
        if past_present_share_buffer:
            require(past_sequence_length is not None, "a shared buffer needs past_sequence_length")
            start = bind(scalar(0 if past_sequence_length is None else past_sequence_length))
    if do_rotary:
        q, k = (_turned(z, start, rotary_embedding_dim or z.shape[3]) for z in (q, k))

    def cached(old: Tensor | None, new: Tensor) -> tuple[Tensor, Tensor]:
        if old is not None and past_present_share_buffer:
            return in_buffer(old, new, start, None)
        return (whole := appended(old, new)), whole

    (k, v), present = zip(*map(cached, pasts, (k, v)), strict=True)
    y, _ = _attend(
        *(q, k, v, mask_index, attention_bias),
        causal_from=start if unidirectional else None,
        scale=scale,
        penalty=mask_filter_value,
    )
    return (y,) if outputs == 1 else (y, concat([view(z, (1, *z.shape)) for z in present], 0))


def _turned(x: Tensor, start: Dim, width: Dim) -> Tensor:
    def angle(i: Expr, pair: Expr) -> Expr:
        power = sym.cast(2 * pair, x.dtype) / sym.cast(width, x.dtype)
        return sym.cast(start + i, x.dtype) * sym.apply("exp", power * -math.log(_ROTARY_BASE))

    angles = compute((x.shape[2], width // 2), angle)
    cos, sin = (operate(kind, angles) for kind in ("cos", "sin"))
    return rotate(x, cos, sin, lambda _, i: (i,), width // 2, interleaved=False)


def _unpacked(x: Tensor, count: int) -> list[Tensor]:
    """From [batch, position, head, count, feature] to `count` of [batch, position, hidden]."""
    require(x.rank == 5 and sym.equal(x.shape[3], count), f"expected {count} packed operands", x)
    batch, length, heads, _, width = x.shape

    def part(index: int) -> Tensor:
        shape = (batch, length, heads * width)
        return compute(shape, lambda n, i, d: x[n, i, d // width, index, d % width])

    return [part(index) for index in range(count)]


@onnx_op("MultiHeadAttention", domain=DOMAIN)
@widened
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: bool = False,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the keys and values with their past, and the scores before the softmax.

    Open in the spec: `unidirectional` gives later keys the lowest finite score, so they count in a
    row whose other keys are masked as hard. A row of nothing but minus infinity gives NaN.
    """
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    if key is None:
        query, key, value = _unpacked(query, 3)
    elif value is None:
        key, value = _unpacked(key, 2)
    require(
        query.rank == 3 and key.rank == value.rank in (3, 4), "the ranks do not fit", query, key
    )
    if bias is not None:
        require(bias.rank == 1, "expected a vector", bias)
        hidden = query.shape[2]
        shifts = pieces(bias, (hidden, hidden, bias.shape[0] - 2 * hidden))
        query = query + shifts[0]
        if key.rank == 3:  # else they come from a cache, biased already
            key, value = key + shifts[1], value + shifts[2]
    q, k, v = (x if x.rank == 4 else split_heads(x, num_heads) for x in (query, key, value))
    fresh = k.shape[2]
    if past_key is None or past_value is None or past_sequence_length is None:
        present = k, v = appended(past_key, k), appended(past_value, v)
    else:
        used = bind(scalar(past_sequence_length))
        k, keys = in_buffer(past_key, k, used, cache_indirection)
        v, values = in_buffer(past_value, v, used, cache_indirection)
        present = keys, values
    y, scores = _attend(
        *(q, k, v, key_padding_mask, attention_bias),
        causal_from=k.shape[2] - fresh if unidirectional else None,
        scale=scale,
        penalty=mask_filter_value,
    )
    return y, *present, scores
