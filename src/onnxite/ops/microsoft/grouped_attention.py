"""GroupQueryAttention: attention over a cache that each batch entry fills to its own length."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxite import symbolic as sym
from onnxite.dtypes import DType, float32, int8, int32, uint8
from onnxite.graph import (
    Tensor,
    bind,
    broadcast_read,
    compute,
    elementwise,
    operate,
    require,
    require_broadcasts,
)
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.attention import pieces
from onnxite.ops.movement.reshaping import view
from onnxite.ops.products.attention import (
    Band,
    as_score_bias,
    attention_scores,
    biased,
    capped,
    merge_heads,
    rotate,
    rows_at,
    split_heads,
    weighted_values,
    zero_where_all_masked,
)
from onnxite.ops.reductions.normalization import rms_norm, softmax
from onnxite.ops.reductions.reduction import reduce
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted, require_all, require_shape, scalar
from onnxite.symbolic import Dim, Expr, as_dim, as_index


@dataclass(frozen=True)
class _Lengths:
    """Where things stand in each batch entry `n`, in tokens."""

    seqlens_k: Tensor
    query_seqlens: Tensor | None
    queries: Dim  # rows of the query, with padding
    fresh: Dim  # rows of the new keys
    capacity: Dim  # of the past
    window: int | None  # set if the cache evicts what has left the window

    def total(self, n: Expr) -> Expr:
        return as_index(self.seqlens_k[n]) + 1

    def valid(self, n: Expr) -> Expr:
        if self.query_seqlens is None:
            return sym.minimum(self.queries, self.total(n))
        return as_index(self.query_seqlens[n])

    def first_query(self, n: Expr) -> Expr:
        return self.total(n) - self.valid(n)

    def position(self, n: Expr, row: Expr) -> Expr:
        """A query's place in the rotary tables, which a padded chunk may run off the end of."""
        place = self.first_query(n) + row
        return place if self.query_seqlens is None else sym.select(row < self.valid(n), place, 0)

    def past(self, n: Expr) -> Expr:
        return self.total(n) - sym.minimum(self.valid(n), self.fresh)

    def evicted(self, tokens: Expr) -> Dim:
        """The position in the first row of a cache that has seen so many tokens."""
        if self.window is None:
            return 0
        chunk = self.capacity - self.window + 1
        return chunk * sym.ceil_div(sym.maximum(tokens - self.capacity, 0), chunk)

    def origin(self, n: Expr) -> Dim:
        return self.evicted(self.past(n))

    def joined(self, past: Tensor | None, new: Tensor, rows: Dim) -> Tensor:
        """The tokens in the past, then the new ones, then zeros."""
        batch, heads, _, width = new.shape
        require_shape(past, "the past", batch, heads, self.capacity, width)
        if past is not None:
            require(past.dtype is new.dtype, "the past has the wrong type", past, new)

        def element(n: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
            row = j - (self.past(n) - self.origin(n))
            count = self.fresh if self.query_seqlens is None else self.total(n) - self.past(n)
            value = sym.branch(sym.within(row, count), new[n, h, row, d], 0)
            return value if past is None else sym.branch(row < 0, past[n, h, j, d], value)

        return compute((batch, heads, rows, width), element)

    def present(self, joined: Tensor) -> Tensor:
        if self.window is None:
            return joined

        def element(n: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
            row = j + self.evicted(self.total(n)) - self.origin(n)
            return sym.branch(row < joined.shape[2], joined[n, h, row, d], 0)

        return compute((*joined.shape[:2], self.capacity, joined.shape[3]), element)


class _Coding:
    """How a cache holds its values: as they are, as int8, or two to a byte with an offset of 8."""

    def __init__(self, kind: str, scale: Tensor | None, bits: int, like: Tensor) -> None:
        require(kind in ("NONE", "PER_TENSOR", "PER_CHANNEL"), f"{kind!r} is no quantization type")
        self.bits, self.scale = bits, None
        if kind != "NONE":
            require(scale is not None and bits in (4, 8), "expected a scale, and 4 or 8 bits")
            assert scale is not None
            shape = (1, 1, 1) if kind == "PER_TENSOR" else (like.shape[1], 1, like.shape[3])
            require(sym.equal(scale.size, sym.product(shape)), f"the scale is not {kind}", scale)
            require(bits == 8 or sym.equal(like.shape[3] % 2, 0), "the head size is odd", like)
            self.scale = view(scale, shape)

    def encode(self, x: Tensor, dtype: DType) -> Tensor:
        if self.scale is None:
            return converted(x, dtype)
        half = 2 ** (self.bits - 1)

        def level(value: Expr, scale: Expr) -> Expr:
            steps = sym.select(sym.equal(scale, 0), 0, sym.apply("round", value / scale))
            return sym.cast(sym.clamp(steps, -half, half - 1), int32)

        levels = elementwise(level, converted(x, float32), self.scale)
        if self.bits == 8:
            return converted(levels, int8)

        def pair(*at: Expr) -> Expr:
            low, high = (levels[*at[:3], 2 * at[3] + i] + half for i in range(2))
            return sym.cast(low | high << 4, uint8)

        return compute((*x.shape[:3], x.shape[3] // 2), pair)

    def decode(self, x: Tensor, dtype: DType) -> Tensor:
        if self.scale is None:
            return converted(x, dtype)

        def nibble(*at: Expr) -> Expr:
            byte = sym.cast(x[*at[:3], at[3] // 2], int32)
            return (byte >> sym.cast(at[3] % 2 * 4, int32) & 15) - 8

        levels = x if self.bits == 8 else compute((*x.shape[:3], 2 * x.shape[3]), nibble)
        return converted(levels, dtype) * converted(self.scale, dtype)


def _counted_up_if(is_prompt: Expr, positions: Tensor, *shape: Dim) -> Tensor:
    """A first prompt takes only the first of its positions, and counts on from there."""
    if positions.rank == 2:  # it may hold more than these tokens need
        wide, used = positions, as_dim(sym.minimum(positions.shape[1], shape[1]))
        positions = compute([wide.shape[0], used], lambda *at: wide[at])
    require_broadcasts(positions, shape)
    first = positions[[0] * positions.rank]
    return compute(
        shape,
        lambda n, i: sym.select(is_prompt, first + i, broadcast_read(positions, shape, (n, i))),
    )


def _with_sink(scores: Tensor, head_sink: Tensor | None) -> Tensor:
    """A softmax with one more score, for each head, whose share is thrown away."""
    require_shape(head_sink, "head_sink", scores.shape[1])
    sink: Tensor | float = 0.0
    if head_sink is not None:
        sink = view(converted(head_sink, scores.dtype), (scores.shape[1], 1, 1))
    largest = operate("max", reduce(scores, "max", [3]), sink)
    shares = operate("exp", scores - largest)
    return shares * (1 / (reduce(shares, "add", [3]) + operate("exp", sink - largest)))


def _bias(scores: Tensor, lengths: _Lengths, band: Band, given: Tensor | None) -> Tensor:
    batch, heads, queries, keys = scores.shape
    if given is not None:
        require(given.rank == 4, "expected [batch, head, query, key]", given)
        shape = (batch, heads, queries, given.shape[3])
        require_broadcasts(given, shape, scores)
        require_all(
            lengths.seqlens_k, lambda last: as_index(last) < shape[3], "too few columns", given
        )

    def element(n: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        key = j + lengths.origin(n)
        seen = (key < lengths.total(n)) & band.contains(key, lengths.first_query(n) + i)
        hidden = as_score_bias(seen, scores.dtype)
        if given is None:
            return hidden
        value = sym.cast(broadcast_read(given, shape, (n, h, i, key)), scores.dtype)
        return sym.branch(seen, value, hidden)

    return compute((batch, 1 if given is None else heads, queries, keys), element)


@onnx_op("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: bool = True,
    local_window_size: int = -1,
    sliding_window_cache: bool = False,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the caches of keys and values, and the scores or their softmax."""
    require(
        query.rank == 3 and min(num_heads, kv_num_heads) > 0, "expected rank 3, and heads", query
    )
    require((key is None) == (value is None), "key and value go together")
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    dtype, counts = query.dtype, (num_heads, kv_num_heads, kv_num_heads)
    if key is None or value is None:
        query, key, value = pieces(query, [query.shape[2] // sum(counts) * n for n in counts])
    q, k, v = (converted(x, dtype.wide) for x in map(split_heads, (query, key, value), counts))
    batch, _, queries, _ = q.shape
    require_shape(v, "value", batch, *k.shape[1:3], v.shape[3])
    require(sym.equal(k.shape[0], batch), "the batch sizes differ", query, key)
    if past_key is not None:
        require(past_key.rank == 4, "expected [batch, head, position, feature]", past_key)
    capacity = 0 if past_key is None else past_key.shape[2]
    window = local_window_size if local_window_size > 0 else None
    if sliding_window_cache:
        require(window is not None and window <= capacity, "the cache must hold a window")

    require(sym.equal(seqlens_k.size, batch), "expected a length for each batch entry", seqlens_k)
    require_shape(query_seqlens, "query_seqlens", batch)
    evicting = window if sliding_window_cache else None
    lengths = _Lengths(
        view(seqlens_k, [batch]), query_seqlens, queries, k.shape[2], capacity, evicting
    )
    longest = bind(scalar(total_sequence_length))

    def is_possible(n: Expr) -> Expr:
        total = lengths.total(n)
        fits = sym.within(lengths.valid(n), sym.minimum(queries, total) + 1) & (total <= longest)
        return fits & (lengths.past(n) - lengths.origin(n) <= capacity)

    message = "seqlens_k does not fit the past, the query or total_sequence_length"
    require_all(compute([batch], is_possible), lambda possible: possible, message)

    if q_norm_weight is not None:
        epsilon = q_norm_epsilon or qk_norm_epsilon
        q, _ = rms_norm(q, converted(q_norm_weight, q.dtype), epsilon=epsilon)
    if k_norm_weight is not None:
        epsilon = k_norm_epsilon or qk_norm_epsilon
        k, _ = rms_norm(k, converted(k_norm_weight, k.dtype), epsilon=epsilon)
    if do_rotary:
        require(cos is not None and sin is not None, "do_rotary needs cos_cache and sin_cache")
        assert cos is not None and sin is not None
        if position_ids is None:
            position_ids = compute((batch, queries), lengths.position)
        elif query_seqlens is None:
            position_ids = _counted_up_if(sym.equal(longest, queries), position_ids, batch, queries)
        require(
            sym.equal(k.shape[2], queries) | sym.equal(k.shape[2], 0), "the lengths differ", q, k
        )
        tables = (converted(cos, q.dtype), converted(sin, q.dtype), rows_at(position_ids, q, cos))
        q, k = (rotate(x, *tables, cos.shape[1], rotary_interleaved) for x in (q, k))

    keys = longest if evicting is None else capacity + k.shape[2]
    rows = sym.as_dim(sym.maximum(keys, capacity))

    def cached(past: Tensor | None, new: Tensor, coding: _Coding) -> tuple[Tensor, Tensor]:
        joined = lengths.joined(past, coding.encode(new, dtype), rows)
        used = compute((*joined.shape[:2], keys, joined.shape[3]), lambda *at: joined[at])
        return coding.decode(used, q.dtype), lengths.present(joined)

    k, present_key = cached(past_key, k, _Coding(k_quant_type, k_scale, kv_cache_bit_width, k))
    v, present_value = cached(past_value, v, _Coding(v_quant_type, v_scale, kv_cache_bit_width, v))
    scores = capped(attention_scores(q, k, scale or None), softcap)
    band = Band(None if window is None else window - 1, 0 if causal else None)
    bias = _bias(scores, lengths, band, attention_bias)
    scores = biased(scores, bias)
    smooth = smooth_softmax == 1 or head_sink is not None
    weights = _with_sink(scores, head_sink) if smooth else softmax(scores)
    y = merge_heads(zero_where_all_masked(weighted_values(weights, k, v), bias))
    if qk_output == 1:
        weights = elementwise(lambda score, b: sym.select(b > -math.inf, score, 0), scores, bias)
    return converted(y, dtype), present_key, present_value, converted(weights, dtype)
