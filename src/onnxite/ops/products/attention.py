"""Scaled dot-product attention and rotary position embedding.

The helpers work on [batch, head, position, feature].
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from onnxite import symbolic as sym
from onnxite.dtypes import DType, bool_, float64
from onnxite.graph import (
    Tensor,
    broadcast_index,
    broadcast_read,
    compute,
    concat,
    elementwise,
    operate,
    require,
    require_broadcasts,
    same,
)
from onnxite.ops.reductions.normalization import softmax
from onnxite.ops.reductions.reduction import reduce
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted, require_all, widened
from onnxite.symbolic import Dim, Expr, Scalar, as_index


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """From [batch, position, head * feature]."""
    require(x.rank == 3, "expected [batch, sequence, hidden]", x)
    require(heads > 0, "the number of heads must be given, and positive")
    require(sym.equal(x.shape[2] % heads, 0), f"the hidden size does not fit {heads} head(s)", x)
    batch, length, width = x.shape[0], x.shape[1], x.shape[2] // heads
    return compute((batch, heads, length, width), lambda n, h, i, d: x[n, i, h * width + d])


def merge_heads(x: Tensor) -> Tensor:
    """To [batch, position, head * feature]."""
    batch, heads, length, width = x.shape
    return compute((batch, length, heads * width), lambda n, i, d: x[n, d // width, i, d % width])


def appended(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else concat([past, new], 2)


def as_score_bias(allowed: Scalar, dtype: DType, otherwise: float = -math.inf) -> Expr:
    """A condition as a bias on a score."""
    return sym.select(allowed, sym.const(0, dtype), otherwise)


def total_bias(*biases: Tensor | None) -> Tensor | None:
    given = [bias for bias in biases if bias is not None]
    return sum(given[1:], given[0]) if given else None


def _key_head(head: Expr, queries: Tensor, keys: Tensor) -> Expr:
    """The head of the keys or values that a head of the queries shares."""
    if queries.shape[1] == keys.shape[1]:
        return head
    return head // (queries.shape[1] // keys.shape[1])


def attention_scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """[batch, head, query, key]. The default scale is the inverse root of the head size."""
    require(q.rank == k.rank == 4, "expected [batch, head, sequence, feature]", q, k)
    batch = same(q.shape[0], k.shape[0], "the batch sizes differ", q, k)
    width = same(q.shape[3], k.shape[3], "the head sizes differ", q, k)
    if q.shape[1] != k.shape[1]:
        require(k.shape[1] > 0, "the keys have no heads", k)
        require(sym.equal(q.shape[1] % k.shape[1], 0), "the heads do not form groups", q, k)

    def element(n: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        return sym.reduce("add", [width], lambda d: q[n, h, i, d] * k[n, _key_head(h, q, k), j, d])

    products = compute((batch, *q.shape[1:3], k.shape[2]), element)
    default = 1 / sym.apply("sqrt", sym.cast(sym.maximum(width, 1), q.dtype))
    return products * (default if scale is None else scale)


def capped(scores: Tensor, softcap: float) -> Tensor:
    return operate("tanh", scores * (1 / softcap)) * softcap if softcap > 0 else scores


def biased(scores: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return scores
    require_broadcasts(bias, scores.shape, scores)
    return compute(scores.shape, lambda *at: scores[at] + broadcast_read(bias, scores.shape, at))


def weighted_values(weights: Tensor, k: Tensor, v: Tensor) -> Tensor:
    fits = v.rank == 4 and sym.all_of(map(sym.equal, k.shape[:3], v.shape[:3]))
    require(fits, "the keys and values differ in batch, heads or length", k, v)

    def element(n: Expr, h: Expr, i: Expr, d: Expr) -> Expr:
        head = _key_head(h, weights, k)
        return sym.reduce(
            "add", weights.shape[3:], lambda j: weights[n, h, i, j] * v[n, head, j, d]
        )

    return compute((*weights.shape[:3], v.shape[3]), element)


def zero_where_all_masked(y: Tensor, bias: Tensor | None, masked: float = -math.inf) -> Tensor:
    """Clear the rows of queries that see no key, whose softmax is not a number."""
    if bias is None:
        return y
    largest = reduce(bias, "max", [bias.rank - 1])

    def element(*at: Expr) -> Expr:
        return sym.select(broadcast_read(largest, y.shape, at) <= masked, 0, y[at])

    return compute(y.shape, element)


class Band(NamedTuple):
    """How far a query sees to either side of its own position. None is no limit."""

    left: int | None
    right: int | None

    def contains(self, key: Expr, position: Expr) -> Expr:
        near = True if self.left is None else position - key <= min(self.left, sym.MAX_SIZE)
        far = True if self.right is None else key - position <= min(self.right, sym.MAX_SIZE)
        return sym.all_of((near, far))


def _mask_bias(mask: Tensor | None, scores: Tensor, pad: bool) -> Tensor | None:
    if mask is None:
        return None
    if mask.dtype is bool_:
        bias = elementwise(lambda allowed: as_score_bias(allowed, scores.dtype), mask)
    else:
        bias = converted(mask, scores.dtype)
    if bias.rank == 0:
        return compute([1], lambda _: bias[()])
    if not pad:
        return bias
    given, keys = bias.shape[-1], scores.shape[3]
    require(given <= keys, "the mask is longer than the keys", mask, scores)
    shape = (*bias.shape[:-1], keys)
    return compute(shape, lambda *at: sym.branch(at[-1] < given, bias[at], -math.inf))


def _position_bias(scores: Tensor, band: Band, past: Dim, lengths: Tensor | None) -> Tensor | None:
    """Hides the keys outside the band, and those beyond each batch entry's length."""
    batch, _, queries, keys = scores.shape
    if lengths is None:
        if band == (None, None):
            return None
        return compute(
            (queries, keys), lambda i, j: as_score_bias(band.contains(j, i + past), scores.dtype)
        )
    fits = lengths.rank == 1 and sym.equal(lengths.shape[0], batch)
    require(fits, "expected one length for each batch entry", lengths, scores)
    require_all(lengths, lambda n: (n >= 0) & (n <= keys), "a length is out of range")

    def element(n: Expr, _: Expr, i: Expr, j: Expr) -> Expr:
        length = as_index(lengths[n])
        return as_score_bias((j < length) & band.contains(j, i + length - queries), scores.dtype)

    return compute((batch, 1, queries, keys), element)


@onnx_op("Attention", since=23)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    opset: int = 25,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the keys and values with their past, and one stage of the scores.

    Open in the spec: `softmax_precision` is the least precision; nothing is below float32.
    """
    require(q.rank == k.rank == v.rank in (3, 4), "expected three inputs of rank 3 or 4", q, k, v)
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    require(past_key is None or nonpad_kv_seqlen is None, "nonpad_kv_seqlen excludes a past")
    require(0 <= qk_matmul_output_mode <= 3, f"qk_matmul_output_mode is {qk_matmul_output_mode}")
    require(min(left_window_size, right_window_size) >= -1, "a window size is below -1")
    dtype, packed = q.dtype, q.rank == 3
    if packed:
        q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    k, v = appended(past_key, k), appended(past_value, v)
    wide = float64 if softmax_precision == float64.onnx else dtype.wide
    scores = attention_scores(converted(q, wide), converted(k, wide), scale)
    left, right = (None if size < 0 else size for size in (left_window_size, right_window_size))
    band = Band(left, 0 if is_causal else right)
    past = 0 if past_key is None else past_key.shape[2]
    bias = total_bias(
        _mask_bias(attn_mask, scores, pad=opset >= 24),
        _position_bias(scores, band, past, nonpad_kv_seqlen),
    )
    limited = capped(scores, softcap)
    masked = biased(limited, bias)
    weights = softmax(masked)
    # By position alone, and with no limit to the left, every query sees the first key.
    hiding = None if attn_mask is None and nonpad_kv_seqlen is None and left is None else bias
    y = zero_where_all_masked(weighted_values(weights, k, converted(v, wide)), hiding)
    stage = (scores, limited, masked, zero_where_all_masked(weights, hiding))[qk_matmul_output_mode]
    return converted(merge_heads(y) if packed else y, dtype), k, v, converted(stage, dtype)


def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    row: Callable[[Expr, Expr], tuple[Expr, ...]],
    pairs: Dim,
    interleaved: bool,
) -> Tensor:
    """Turn the first `pairs` pairs of each head's features by the angles in `row(batch, position)`
    of the tables. The partners are neighbours if `interleaved`, and else `pairs` apart.
    """
    fits = cos.rank == sin.rank > 0 and sym.all_of(map(sym.equal, cos.shape, sin.shape))
    require(fits, "the tables of cosines and sines differ in shape", cos, sin)
    fits = sym.all_of((pairs >= 0, pairs <= cos.shape[-1], 2 * pairs <= x.shape[3]))
    require(fits, "the rotated size does not fit the heads or the tables", x, cos)

    def element(n: Expr, h: Expr, i: Expr, d: Expr) -> Expr:
        pair, second = (d // 2, d % 2) if interleaved else (d % pairs, d // pairs)
        partner = x[n, h, i, d + (1 - 2 * second) * (1 if interleaved else pairs)]
        angle = (*row(n, i), pair)
        turned = x[n, h, i, d] * cos[angle] + sym.select(second < 1, -partner, partner) * sin[angle]
        return sym.branch(d < 2 * pairs, turned, x[n, h, i, d])

    return x if pairs == 0 else compute(x.shape, element)


def rows_at(
    positions: Tensor, x: Tensor, table: Tensor
) -> Callable[[Expr, Expr], tuple[Expr, ...]]:
    """For `rotate`: the rows that [batch, sequence] positions name."""
    require(table.rank == 2, "expected a table of [position, angle]", table)
    shape = (x.shape[0], x.shape[2])
    require_broadcasts(positions, shape, x)
    inside = lambda position: sym.within(as_index(position), table.shape[0])
    require_all(positions, inside, "a position is outside the table", table)
    return lambda n, i: (broadcast_read(positions, shape, (n, i)),)


@onnx_op("RotaryEmbedding", since=23)
@widened
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if position_ids is None:
        require(cos.rank == 3, "expected a table of [batch, sequence, angle]", cos)
        shape = (heads.shape[0], heads.shape[2], cos.shape[2])
        require_broadcasts(cos, shape, x)
        row = lambda n, i: tuple(broadcast_index(cos.shape[:2], shape[:2], (n, i)))
    else:
        row = rows_at(position_ids, heads, cos)
    y = rotate(heads, cos, sin, row, pairs, interleaved)
    same(cos.shape[-1], pairs, "expected one angle for each rotated pair", cos, x)
    return y if x.rank == 4 else merge_heads(y)
