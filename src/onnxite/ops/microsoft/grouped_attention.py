"""GroupQueryAttention: attention over a cache that each batch entry fills to its own length."""

from __future__ import annotations

from collections.abc import Callable

from onnxite import symbolic as sym
from onnxite.dtypes import LOWEST_FLOAT32, float32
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
from onnxite.ops.microsoft.caches import Coding, Lengths
from onnxite.ops.microsoft.rotary import in_shorter_rows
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

_Sees = Callable[[Expr, Expr, Expr], Expr]  # of a batch entry, a query, and a row of the cache


def turned_heads(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """What `do_rotary` does to the queries and the new keys."""
    require(cos is not None and sin is not None, "do_rotary needs cos_cache and sin_cache")
    assert cos is not None and sin is not None
    tables = (converted(cos, q.dtype), converted(sin, q.dtype), rows_at(positions, q, cos))
    q, k = (rotate(x, *tables, cos.shape[1], interleaved) for x in (q, k))
    return q, k


def grouped_heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The three as [batch, head, position, feature], widened. `query` may hold them all."""
    require(query.rank == 3 and min(heads, kv_heads) > 0, "expected rank 3, and heads", query)
    require((key is None) == (value is None), "key and value go together")
    counts = heads, kv_heads, kv_heads
    if key is None or value is None:
        query, key, value = pieces(query, [query.shape[2] // sum(counts) * n for n in counts])
    operands = map(split_heads, (query, key, value), counts)
    q, k, v = (converted(x, query.dtype.wide) for x in operands)
    require_shape(v, "value", q.shape[0], *k.shape[1:3], v.shape[3])
    require(sym.equal(k.shape[0], q.shape[0]), "the batch sizes differ", query, key)
    return q, k, v


def _narrowed(positions: Tensor, queries: Dim) -> Tensor:
    if positions.rank != 2:
        return positions
    return in_shorter_rows(positions, as_dim(sym.minimum(positions.shape[1], queries)))


def _counted_up_if(is_prompt: Expr, positions: Tensor, *shape: Dim) -> Tensor:
    """A first prompt takes only the first of its positions, and counts on from there."""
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


def _bias(scores: Tensor, lengths: Lengths, sees: _Sees, given: Tensor | None) -> Tensor:
    batch, heads, queries, keys = scores.shape
    if given is not None:
        require(given.rank == 4, "expected [batch, head, query, key]", given)
        shape = (batch, heads, queries, given.shape[3])
        require_broadcasts(given, shape, scores)
        require_all(
            lengths.seqlens_k, lambda last: as_index(last) < shape[3], "too few columns", given
        )

    def element(n: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        seen = sees(n, i, j)
        hidden = as_score_bias(seen, scores.dtype)
        if given is None:
            return hidden
        value = broadcast_read(given, shape, (n, h, i, j + lengths.origin(n)))
        return sym.branch(seen, sym.cast(value, scores.dtype), hidden)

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
    """The result, the caches of keys and values, and the scores or their softmax.

    Open in the spec: a row with no key to attend to is as in ONNX Runtime, which has two kernels.
    The tiled one takes causal attention over several keys, in float32 or with a quantized cache,
    without `softcap`, a smooth softmax or `qk_output`. It gives zeros where the bias or the window
    hides every key, and the lowest finite bias hides a key too. In the other, a padding row has the
    last token's window, and a bias of all minus infinity gives NaN. A window of 0 gives zeros.
    `position_ids` that are wider than the sequence are read as if their rows were that long.
    The present's rows beyond an entry's length are zeros. In a state, or in a buffer that past and
    present share, those beyond `total_sequence_length` stay as they were.
    """
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    dtype = query.dtype
    q, k, v = grouped_heads(query, key, value, num_heads, kv_num_heads)
    batch, _, queries, _ = q.shape
    if past_key is not None:
        require(past_key.rank == 4, "expected [batch, head, position, feature]", past_key)
    capacity = 0 if past_key is None else past_key.shape[2]
    window = local_window_size if local_window_size >= 0 else None
    if sliding_window_cache:
        require(
            window is not None and window > 0 and window <= capacity, "the cache must hold a window"
        )

    require(sym.equal(seqlens_k.size, batch), "expected a length for each batch entry", seqlens_k)
    require_shape(query_seqlens, "query_seqlens", batch)
    evicting = window if sliding_window_cache else None
    lengths = Lengths(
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
        if position_ids is None:
            position_ids = compute((batch, queries), lengths.position)
        else:
            is_prompt = sym.all_of((query_seqlens is None, sym.equal(longest, queries)))
            position_ids = _counted_up_if(
                is_prompt, _narrowed(position_ids, queries), batch, queries
            )
        require(
            sym.equal(k.shape[2], queries) | sym.equal(k.shape[2], 0), "the lengths differ", q, k
        )
        q, k = turned_heads(q, k, cos, sin, position_ids, rotary_interleaved)

    keys = longest if evicting is None else capacity + k.shape[2]

    def cached(past: Tensor | None, new: Tensor, coding: Coding) -> tuple[Tensor, Tensor]:
        joined = lengths.joined(past, coding.encode(new, dtype), keys)
        used = compute((*joined.shape[:2], keys, joined.shape[3]), lambda *at: joined[at])
        return coding.decode(used, q.dtype), lengths.present(joined)

    k, present_key = cached(past_key, k, Coding(k_quant_type, k_scale, kv_cache_bit_width, k))
    v, present_value = cached(past_value, v, Coding(v_quant_type, v_scale, kv_cache_bit_width, v))
    scores = capped(attention_scores(q, k, scale or None), softcap)
    band = Band(None if window is None else window - 1, 0 if causal else None)
    smooth = smooth_softmax == 1 or head_sink is not None
    has_tiles = dtype is float32 or k_quant_type != "NONE"
    tiled = has_tiles and causal and not (smooth or softcap or qk_output)

    def sees(n: Expr, i: Expr, j: Expr) -> Expr:
        key, position = j + lengths.origin(n), lengths.first_query(n) + i
        if not tiled:
            position = sym.minimum(position, lengths.total(n) - 1)
        return (key < lengths.total(n)) & band.contains(key, position)

    bias = _bias(scores, lengths, sees, attention_bias)
    scores = biased(scores, bias)
    weights = _with_sink(scores, head_sink) if smooth else softmax(scores)
    y = weighted_values(weights, k, v)
    if tiled or window == 0:
        cleared = zero_where_all_masked(y, bias, LOWEST_FLOAT32)
        has_several_keys = (queries > 1) | (longest - lengths.evicted(longest) > 1)
        clears = attention_bias is None or window == 0 or has_several_keys
        y = elementwise(lambda zeroed, plain: sym.select(clears, zeroed, plain), cleared, y)
    stage = scores if qk_output == 1 else weights
    shown = compute(stage.shape, lambda n, h, i, j: sym.select(sees(n, i, j), stage[n, h, i, j], 0))
    return converted(merge_heads(y), dtype), present_key, present_value, converted(shown, dtype)
