"""The attention operators of `com.microsoft`, with their masks, caches and rotary positions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fuzz.judge import magnitude, need
from fuzz.program import RUNS, Dim, Draft, Value, as_dim, sizes
from fuzz.rules.registry import as_tokens, divisor, fixed, least, rule

_LOWEST = float(np.finfo(np.float32).min)


def tokens(g: Draft, x: Value) -> Value:
    """Few, not empty, and not so large that a softmax would magnify the rounding of a score."""
    x = as_tokens(g, x)
    need(x.is_single and all(a.size and a.shape[0] * a.shape[1] <= 150 for a in x.arrays))
    need(all(magnitude(a) < 8 for a in x.arrays))
    return x


def projected(g: Draft, x: Value, width: int) -> Value:
    depth = fixed(x.shape[2])
    return g.op("MatMul", x, g.weight([depth, width], x.dtype, 0.5 * depth**-0.5))


def _plus(a: Dim, b: Dim) -> Dim:
    return as_dim(np.add(sizes(a), sizes(b)))


def _integers(g: Draft, make: Callable[..., Any], *dims: Dim, dtype: Any = np.int32) -> Value:
    """An input that is `make(*dims)` in each run."""
    return g.input([make(*(sizes(dim)[run] for dim in dims)) for run in range(RUNS)], dtype)


def _flags(g: Draft, *shape: Dim) -> Value:
    share = g.choice([0.2, 0.8])
    return _integers(g, lambda *each: g.rng.random(each) < share, *shape)


def _mask(g: Draft, batch: Dim, queries: Dim, keys: Dim, *, starts: bool = False) -> Value | None:
    match g.randrange(4):
        case 0:
            count = 1 + (starts and g.flag())
            return _integers(g, lambda n, most: g.rng.integers(0, most + 1, count * n), batch, keys)
        case 1:
            return _flags(g, batch, keys)
        case 2:
            return _flags(g, batch, queries, keys)
    return None


def _bias(g: Draft, x: Value, heads: int, keys: Dim) -> Value | None:
    shape = [g.choice([1, x.shape[0]]), g.choice([1, heads]), x.shape[1], keys]
    return g.fresh(shape, x.dtype) if g.chance(0.4) else None


def _scoring(g: Draft, heads: int) -> dict[str, Any]:
    """The default penalty of -10000 is left out: it rounds the scores of a wholly masked row."""
    penalty = g.choice([-3.0, _LOWEST])
    return {"num_heads": heads, "scale": g.choice([None, 0.2]), "mask_filter_value": penalty}


@rule(0.4)
def projecting_attention(g: Draft, x: Value) -> Value:
    x, heads, size = tokens(g, x), g.randint(1, 3), g.size(17)
    batch, length, depth = x.shape
    earlier = g.dim(9, 1) if g.chance(0.4) else 0
    widths = [heads * n for n in (size, size, size if earlier else g.size(17))]
    weights = g.weight([depth, sum(widths)], x.dtype, 0.5 * fixed(depth) ** -0.5)
    past = g.fresh([2, batch, heads, earlier, size], x.dtype) if earlier else None
    keys = _plus(earlier, length)
    mask = _mask(g, batch, length, keys, starts=True)
    return g.ops(
        "com.microsoft.Attention",
        2 if past else 1,
        *(x, weights, g.weight([sum(widths)], x.dtype, 0.3), mask, past),
        None if past else _bias(g, x, heads, keys),
        qkv_hidden_sizes=widths if widths[0] != widths[2] else None,
        unidirectional=g.flag(),
        past_present_share_buffer=None if past else g.flag(),
        **_scoring(g, heads),
    )[0]


@rule(0.4)
def multi_head_attention(g: Draft, x: Value) -> Value:
    x = tokens(g, x)
    batch, length, width = x.shape
    heads = divisor(g, fixed(width))
    need(heads <= 8)
    size, form = width // heads, g.choice(["self", "past", "cross", "cached"])
    fresh = length if form in ("self", "past") else g.dim(20, 1)
    shape = [batch, heads, fresh, size] if form == "cached" else [batch, fresh, width]
    earlier = g.dim(9, 1) if form == "past" else 0
    past = [g.fresh([batch, heads, earlier, size], x.dtype) for _ in range(2 if earlier else 0)]
    keys = _plus(earlier, fresh)
    return g.ops(
        "com.microsoft.MultiHeadAttention",
        1 + len(past),
        *(x, g.fresh(shape, x.dtype, 0.5), g.fresh(shape, x.dtype)),
        g.weight([3 * width], x.dtype, 0.3) if g.flag() else None,
        *(_mask(g, batch, length, keys), _bias(g, x, heads, keys), *past),
        unidirectional=g.flag() if fresh == length else None,
        **_scoring(g, heads),
    )[0]


@rule(0.4)
def decoder_step(g: Draft, x: Value) -> Value:
    """One token for each beam, over a buffer or over an encoder's keys."""
    x, beams, heads, size = tokens(g, x), g.randint(1, 3), g.randint(1, 3), g.size(17)
    entries, op = x.shape[0], "com.microsoft.DecoderMaskedMultiHeadAttention"
    first = g.op("Slice", x, *[g.constant([n]) for n in (0, 1, 1)])
    q = g.op("Tile", projected(g, first, heads * size), g.constant([beams, 1, 1]))
    batch, capacity = q.shape[0], g.dim(20, 1)
    buffers = [g.fresh([batch, heads, capacity, size], x.dtype) for _ in range(2)]
    shift = g.weight([3 * heads * size], x.dtype, 0.3) if g.flag() else None
    if g.chance(0.25):
        mask = _flags(g, batch, capacity) if g.flag() else None
        return g.op(op, q, *buffers, mask, *[None] * 6, shift, **_scoring(g, heads))
    used = as_dim([g.randrange(n) for n in sizes(capacity)])
    keys, count = _plus(used, 1), _integers(g, lambda n: [n], used)
    new = q, g.fresh(q.shape, x.dtype), g.fresh(q.shape, x.dtype)
    mask = _flags(g, batch, keys) if g.flag() else None
    width = sources = bias = None
    if beams > 1:
        width = g.operand([beams], np.int32)
        sources = _integers(
            g, lambda *each: g.rng.integers(0, beams, each), entries, beams, capacity
        )
    else:  # with beams, ONNX Runtime reads another entry's bias
        bias = _bias(g, q, heads, keys)
    if g.chance(0.3):
        operands = *new, shift, mask, bias, *buffers, count, sources
        return g.ops("com.microsoft.MultiHeadAttention", 3, *operands, **_scoring(g, heads))[0]
    operands = *new, mask, bias, *buffers, count, width, sources, shift
    return g.ops(op, 3, *operands, past_present_share_buffer=1, **_scoring(g, heads))[0]


def _cache_lengths(g: Draft, batch: Dim, length: Dim, total: Dim, *, padded: bool) -> Value:
    def last_keys(entries: int, queries: int, longest: int) -> Any:
        shortest = 1 if padded and queries == longest else queries
        return [g.choice([longest, g.randint(shortest, longest)]) - 1 for _ in range(entries)]

    return _integers(g, last_keys, batch, length, total)


def cached_length(g: Draft, batch: Dim, length: Dim) -> Dim:
    """ONNX Runtime continues a batch only by one token at a time."""
    may_continue = [1 in pair for pair in zip(sizes(batch), sizes(length), strict=True)]
    return as_dim(np.multiply(may_continue, sizes(g.dim(12))))


@rule(0.8)
def group_query_attention(g: Draft, x: Value) -> Value:
    x, shared, size = tokens(g, x), g.randint(1, 2), g.choice([8, 16, 16, 32])
    if g.chance(0.3):
        x = g.op("Slice", x, *[g.constant([n]) for n in (0, 1, 1)])
    (batch, length, _), heads = x.shape, shared * g.randint(1, 3)
    earlier = cached_length(g, batch, length)
    total, is_float32 = _plus(earlier, length), x.dtype == np.float32
    bits = g.choice([4, 8]) if is_float32 and g.chance(0.15) else 0
    if bits or g.chance(0.7):
        new = [projected(g, x, heads * size)]
        new += [g.fresh([batch, length, shared * size], x.dtype) for _ in range(2)]
    else:
        new = [projected(g, x, (heads + 2 * shared) * size), None, None]
    past, shape = [None, None], [batch, shared, _plus(earlier, g.choice([0, 0, 3, 20]))]
    if bits:
        code = np.int8 if bits == 8 else np.uint8
        past = [g.fresh([*shape, size * bits // 8], code) for _ in range(2)]
    elif earlier != 0 or g.flag():
        past = [g.fresh([*shape, size], x.dtype) for _ in range(2)]
    tables, positions = [None, None], None
    if size > 8 and not bits and g.flag():  # a rotated key might round to another code
        rows, pairs = max(sizes(total)) + 4, g.choice([8, size // 2])
        tables = [g.weight([rows, pairs], x.dtype, 0.6) for _ in range(2)]
        if g.chance(0.4):
            draw, wide = lambda *each: g.rng.integers(0, 5, each), _plus(length, g.choice([0, 2]))
            positions = _integers(g, draw, batch, wide, dtype=np.int64)
    window, scores = g.choice([None, None, None, 0, 1, 3]), g.choice([None] * 5 + [1, 2])
    scale = g.constant([2.0 ** (2 - bits)], np.float32) if bits else None
    kind = "PER_TENSOR" if bits else None
    return g.ops(
        "com.microsoft.GroupQueryAttention",
        4 if scores else 3,
        *(*new, *past),
        # A narrow type and its twin take different kernels, whose padding has different windows.
        _cache_lengths(g, batch, length, total, padded=is_float32 or window is None),
        *(_integers(g, int, total), *tables, positions, _bias(g, x, heads, total)),
        *(g.weight([heads], x.dtype) if g.chance(0.15) else None, scale, scale),
        num_heads=heads,
        kv_num_heads=shared,
        local_window_size=window,
        causal=0 if window is None and g.chance(0.2) else None,
        scale=g.choice([None, 0.2]),
        softcap=2.0 if g.chance(0.15) else None,
        smooth_softmax=1 if g.chance(0.1) else None,
        do_rotary=int(tables[0] is not None),
        rotary_interleaved=g.flag(),
        qk_output=scores,
        k_quant_type=kind,
        v_quant_type=kind,
        kv_cache_bit_width=bits or None,
    )[0]


@rule(0.3)
def multimodal_rotary(g: Draft, x: Value) -> Value:
    x = x if x.rank == 4 else as_tokens(g, x)
    need(x.is_single and all(a.size for a in x.arrays))
    heads = fixed(x.shape[1]) if x.rank == 4 else divisor(g, fixed(x.shape[2]))
    size = fixed(x.shape[-1]) // (1 if x.rank == 4 else heads)
    need(size > 1)
    pairs, rows = g.choice([size // 2, g.randint(1, size // 2)]), g.randint(1, 90)
    cuts = sorted(g.randint(0, pairs) for _ in range(2))
    draw = lambda *each: g.rng.integers(0, rows, each)
    return g.op(
        "com.microsoft.MRotaryEmbedding",
        *(x, _integers(g, draw, 3, x.shape[0], x.shape[-2], dtype=np.int64)),
        *[g.weight([rows, pairs], x.dtype, 0.6) for _ in range(2)],
        mrope_section=np.diff([0, *cuts, pairs]).tolist(),
        mrope_layout=g.flag(),
        interleaved=g.flag(),
        num_heads=heads,
        rotary_embedding_dim=2 * pairs if 2 * pairs < size else None,
        scale=g.choice([None, 0.7]),
    )


@rule(0.2)
def unstashed_layer_norm(g: Draft, x: Value) -> Value:
    need(x.is_float and x.rank > 0 and least(x.shape[-1]) > 0)
    scale, bias = (g.weight(x.shape[-1:], x.dtype) for _ in range(2))
    return g.op("LayerNormalization", x, scale, bias if g.flag() else None, stash_type=0)
