"""ONNX Runtime's operators for language models with experts, recurrences and several streams."""

from __future__ import annotations

from typing import Any

import numpy as np

from fuzz.judge import need
from fuzz.program import Dim, Draft, Value, sizes
from fuzz.rules.registry import as_tokens, divisor, fixed, least, rule


def _need_filled(x: Value, *ranks: int) -> None:
    need(x.rank in ranks and x.dtype == np.float32 and all(a.size for a in x.arrays))


def _one_of(g: Draft, op: str, count: int, *inputs: Value | None, **attributes: Any) -> Value:
    return g.choice(g.ops(f"com.microsoft.{op}", count, *inputs, **attributes))


def _offsets(g: Draft, tokens: Dim) -> tuple[int, Value]:
    """How many sequences there are, none of them empty, and where they start and end."""
    batch = g.randint(1, min(least(tokens), 4))
    cuts = ([0, *sorted(g.sample(range(1, n), batch - 1)), n] for n in sizes(tokens))
    return batch, g.input(list(cuts), np.int32)


def _capture(g: Draft, batch: int) -> tuple[int, Value | None]:
    capacity = g.choice([0, 1, 3])
    return capacity, g.operand(g.rng.integers(-1, 5, batch), np.int32) if capacity else None


@rule(0.5)
def gates(g: Draft, x: Value) -> Value:
    _need_filled(x, 1, 2, 3, 4)
    other, width = g.like(x.shape, x.dtype), x.shape[-1]
    match g.randrange(5):
        case 0:
            bias, scale = (g.weight([width], x.dtype) for _ in range(2))
            return _one_of(g, "LinearAttentionGate", 2, x, bias, scale, other)
        case 1:
            scale, name = (
                g.weight([divisor(g, fixed(width))], x.dtype),
                g.choice(["silu", "sigmoid"]),
            )
            return _one_of(g, "GatedRMSNorm", 1, x, scale, other, activation=name)
        case 2:
            return _one_of(g, "GatedAdd", 1, x, other, g.like([*x.shape[:-1], 1], x.dtype))
        case 3:
            factor = g.weight([], x.dtype) if g.flag() else None
            return _one_of(g, "ScaledSiLU", 1, x, factor, alpha=g.choice([1.0, -0.5]))
    need(x.rank == 4)
    value = g.like([*x.shape[:2], width], x.dtype)
    scales = (g.weight(x.shape[2:], x.dtype) for _ in range(3))
    return _one_of(g, "EngramGate", 2, x, other, value, *scales)


@rule(0.4)
def hyper_connections(g: Draft, x: Value) -> Value:
    _need_filled(x, 2, 3, 4)
    *rows, count, hidden = x.shape
    branches = 0
    if g.flag():
        rows, branches = x.shape[:-1], divisor(g, fixed(hidden))
        count, hidden = branches, fixed(hidden) // branches
    if g.chance(0.3):
        scale = g.weight(g.choice([[hidden], [count, hidden]]), x.dtype) if g.flag() else None
        return _one_of(g, "BranchwiseRMSNorm", 1, x, scale, num_branches=branches)
    mix = g.like([*rows, count, *g.choice([[], [1], [hidden]])], x.dtype)
    if g.flag():
        scale_by = g.choice([1.0, 0.25])
        return _one_of(
            g, "HyperConnectionPreMix", 1, x, mix, num_branches=branches, reduction_scale=scale_by
        )
    exchange = g.like([*rows, count, count], x.dtype) if g.flag() else None
    operands = x, g.like([*rows, hidden], x.dtype), mix, exchange
    return _one_of(g, "HyperConnectionPostMix", 1, *operands, num_branches=branches)


@rule(0.4)
def delta_net(g: Draft, x: Value) -> Value:
    _need_filled(x, 3, 4)
    *tokens, heads, width = x.shape
    key_heads, depth = divisor(g, fixed(heads)), g.size(17)
    query, key = (g.fresh([*tokens, key_heads, depth], x.dtype) for _ in range(2))
    batch, offsets = _offsets(g, tokens[0]) if x.rank == 3 else (tokens[0], None)
    capacity, counts = _capture(g, batch) if isinstance(batch, int) else (0, None)
    update = g.choice(["linear", "gated", "delta", "gated_delta"])
    decay = beta = a_log = bias = gate = None
    if "gated" in update:
        each = [heads, depth][: g.randint(1, 2)]
        decay, gate = g.fresh([*tokens, *each], x.dtype), g.choice(["softplus", "sigmoid"])
        a_log, bias = g.weight([heads], x.dtype), g.weight(each, x.dtype)
    if "delta" in update:
        beta = g.fresh([*tokens, heads], x.dtype)
    past = g.like([batch, heads, width, depth], x.dtype) if g.flag() else None
    return _one_of(
        g,
        "GatedDeltaNet",
        3 if capacity else 2,
        *(query, key, x, offsets, decay, beta, past, a_log, bias, counts),
        update_rule=update,
        gate_activation=gate,
        beta_activation="sigmoid",
        qk_l2_norm=1,
        state_update_capacity=capacity,
    )


@rule(0.3)
def ragged_convolution(g: Draft, x: Value) -> Value:
    _need_filled(x, 2)
    (batch, offsets), channels = _offsets(g, x.shape[0]), x.shape[1]
    taps, dilation, (capacity, counts) = g.randint(2, 4), g.randint(1, 2), _capture(g, batch)
    bias = g.weight([channels], x.dtype) if g.flag() else None
    past = g.like([batch, channels, (taps - 1) * dilation], x.dtype)
    return _one_of(
        g,
        "VarlenCausalConvWithState",
        3 if capacity else 2,
        *(x, g.weight([channels, 1, taps], x.dtype), offsets, bias, past, counts),
        dilation=dilation,
        activation=g.choice(["none", "silu"]),
        state_update_capacity=capacity,
    )


@rule(0.4)
def ngram_hashes(g: Draft, x: Value) -> Value:
    need(x.rank > 0 and all(a.size for a in x.arrays))
    if x.rank > 2 or x.dtype not in (np.int32, np.int64):
        x = g.fresh(x.shape[: g.randint(1, 2)], g.choice([np.int32, np.int64]))
    reach, each = g.randint(1, 3), g.randint(1, 3)
    batch, starts = _offsets(g, x.shape[0]) if x.rank == 1 else (x.shape[0], None)

    def numbers(count: int, most: int) -> Value:
        return g.operand(g.rng.integers(1, most, count), x.dtype)

    def labels(shape: list[Dim]) -> Value:
        runs = zip(*map(sizes, shape), strict=True)
        return g.input([g.rng.integers(0, 4, run) // 3 for run in runs], np.int32)

    tables = numbers(reach + 1, np.iinfo(x.dtype).max), numbers(reach * each, 1000)
    past = g.like([batch, reach], x.dtype) if g.flag() else None
    offsets = numbers(reach * each, 1000) if g.flag() else None
    eos = g.operand(g.randint(0, 2), x.dtype) if g.flag() else None
    segments = labels(x.shape) if g.flag() else None
    optional = past, offsets, eos, segments
    attributes = {"max_ngram_size": reach + 1, "n_head_per_ngram": each, "pad_id": 5}
    attributes["reset_on_eos"] = g.flag()
    if starts is None:
        return _one_of(g, "NGramHashMapping", 2, x, *tables, *optional, **attributes)
    earlier = labels([batch, reach]) if segments and g.flag() else None
    capacity, counts = _capture(g, fixed(batch)) if segments else (0, None)
    operands = x, *tables, starts, *optional, earlier, counts
    count = 2 + bool(segments) + bool(capacity)
    return _one_of(
        g, "VarlenNGramHashMapping", count, *operands, state_update_capacity=capacity, **attributes
    )


@rule(0.2)
def grouped_router(g: Draft, x: Value) -> Value:
    """On new logits, as two that ONNX Runtime's sigmoid cannot tell apart are a matter of luck."""
    _need_filled(x, 2, 3)
    experts = fixed(x.shape[-1])
    groups = divisor(g, experts)
    return _one_of(
        g,
        "MoEGroupRouter",
        1,
        *(g.fresh(x.shape, x.dtype), g.weight([experts], x.dtype)),
        top_k=g.randint(1, experts),
        n_group=groups,
        topk_group=g.randint(1, groups),
        group_topk=g.randint(1, 3),
        router_sentinel=-9.0,
    )


@rule(0.3)
def quantized_experts(g: Draft, x: Value) -> Value:
    x = as_tokens(g, x)
    _need_filled(x, 3)
    width, hidden, inner = fixed(x.shape[2]), g.choice([16, 32, 48]), g.choice([16, 32])
    x = g.op("MatMul", x, g.weight([width, hidden], x.dtype, width**-0.5))
    experts, bits = g.randint(1, 5), g.choice([2, 4, 8])
    block = 16 if bits != 8 and g.flag() else None  # with 8 bits, ONNX Runtime rounds the tokens
    layers = []
    for outputs, inputs in ((2 * inner, hidden), (hidden, inner)):
        codes = g.rng.integers(0, 256, [experts, outputs, inputs * bits // 8])
        shape = [experts, outputs, *([inputs // block] if block else [])]
        scales = g.rng.uniform(0.1, 0.5, shape) / 2**bits
        bias = g.weight([experts, outputs], x.dtype) if g.flag() else None
        layers += [g.operand(codes, np.uint8), g.operand(scales, x.dtype), bias]
    tokens = g.op("Flatten", x, axis=2)
    return _one_of(
        g,
        "QMoE",
        1,
        *(g.choice([x, tokens]), g.fresh([tokens.shape[0], experts], x.dtype), *layers),
        k=g.randint(1, experts),
        expert_weight_bits=bits,
        block_size=block,
        activation_type="swiglu",
        swiglu_fusion=1,
    )


@rule(0.2)
def packed_embedding(g: Draft, x: Value) -> Value:
    need(x.dtype in (np.int32, np.int64) and x.rank < 4)
    kind, size = g.choice([(2, 18), (6, 22), (8, 34), (20, 18)])
    blocks = g.rng.integers(0, 256, [g.size(9), g.randint(1, 2), size])
    blocks[..., 1] = 0x20  # a small scale
    table = g.operand(blocks.reshape(len(blocks), -1), np.uint8)
    attributes = {"K": 32 * blocks.shape[1], "packed_type": kind, "output_dtype": 1}
    return _one_of(g, "GatherPacked", 1, table, x, **attributes)


@rule(0.3)
def chosen_matrices(g: Draft, x: Value) -> Value:
    """Each of a batch meets the constant matrix that data picks, as an expert's tokens do."""
    need(x.rank == 3 and x.is_float)
    depth, options = fixed(x.shape[2]), g.randint(1, 4)
    weights = g.weight([options, depth, g.size()], x.dtype, depth**-0.5)
    picks = g.input([g.rng.integers(-options, options, n) for n in sizes(x.shape[0])])
    return g.op("MatMul", x, g.op("Gather", weights, picks))
