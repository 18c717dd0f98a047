"""Resampling, recurrence, detection and quantization."""

from __future__ import annotations

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from fuzz.judge import need
from fuzz.program import Draft, Value, sizes
from fuzz.rules.registry import as_tokens, divisor, fixed, least, rule
from onnxite.tools.twin import NARROW


def _is_image(x: Value) -> bool:
    return x.rank == 4 and x.is_single and all(a.size for a in x.arrays)


@rule(2)
def resize(g: Draft, x: Value) -> Value:
    """Scales are powers of two, so that no coordinate rounds to either side of a tie."""
    need(_is_image(x))
    scales = [g.choice([1, 2, 2, 4, 0.5]) for _ in range(2)]
    need(all(n * s % 1 == 0 for d, s in zip(x.shape[2:], scales, strict=True) for n in sizes(d)))
    mode = g.choice(["nearest", "nearest", "linear", "cubic"])
    ways = ["half_pixel", "asymmetric", *["align_corners"] * (mode == "linear")]
    return g.op(
        "Resize",
        x,
        None,
        g.operand([1, 1, *scales], np.float32),
        mode=mode,
        coordinate_transformation_mode=g.choice(ways),
        nearest_mode=g.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    )


@rule()
def grid_sample(g: Draft, x: Value) -> Value:
    need(_is_image(x) and min(map(least, x.shape[2:])) > 1)
    grid = g.weight([x.shape[0], g.dim(9, 1), g.dim(12, 1), 2], x.dtype, 0.7)
    padding = g.choice(["zeros", "border", "reflection"])
    return g.op("GridSample", x, grid, padding_mode=padding, align_corners=g.flag())


@rule()
def regions(g: Draft, x: Value) -> Value:
    need(_is_image(x))
    count, side = g.randint(1, 5), max(map(least, x.shape[2:]))
    corners = np.sort(g.rng.integers(-1, side + 2, (count, 2, 2)), 1).reshape(count, 4)
    images = g.rng.integers(0, least(x.shape[0]), (count, 1))
    rois = g.operand(np.hstack([images, corners]), x.dtype)
    return g.op("MaxRoiPool", x, rois, pooled_shape=[g.choice([1, 2, 4]) for _ in range(2)])


@rule(2)
def recurrent(g: Draft, x: Value) -> Value:
    x = as_tokens(g, x)
    need(x.is_single and all(a.size for a in x.arrays))
    op, gates = g.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
    direction = g.choice(["forward", "reverse", "bidirectional"])
    ways, hidden, width = 1 + (direction == "bidirectional"), g.size(35), fixed(x.shape[2])
    w = g.weight([ways, gates * hidden, width], x.dtype, width**-0.5)
    r = g.weight([ways, gates * hidden, hidden], x.dtype, 0.5 * hidden**-0.5)
    bias = g.weight([ways, 2 * gates * hidden], x.dtype) if g.flag() else None
    lengths = None
    if g.chance(0.3):
        lengths = g.input([g.rng.integers(1, len(a) + 1, a.shape[1]) for a in x.arrays], np.int32)
    start = g.like([ways, x.shape[1], hidden], x.dtype) if g.flag() else None
    options = {"linear_before_reset": g.flag()} if op == "GRU" else {}
    operands = x, w, r, bias, lengths, start
    return g.choice(g.ops(op, 2, *operands, hidden_size=hidden, direction=direction, **options))


def _quantized(g: Draft, x: Value) -> tuple[Value, Value, Value]:
    """Codes, their scale and their zero point. A power of two divides exactly."""
    need(x.is_single)
    if x.dtype in NARROW:  # the division is in the scale's type, as the twin's is not
        x = g.op("Cast", g.op("Cast", x, to=1), to=np_dtype_to_tensor_dtype(x.dtype))
    dtype = g.choice([np.uint8, np.int8])
    scale = g.constant(2.0 ** -g.randint(2, 5), x.dtype)
    zero = g.constant(g.choice([0, 3, 100]), dtype)
    return g.op("QuantizeLinear", x, scale, zero), scale, zero


def _codes(g: Draft, *shape: int) -> Value:
    """Of 7 bits, since on AVX2 ONNX Runtime's sums of pairs saturate beyond that."""
    return g.operand(g.rng.integers(-63, 64, shape), np.int8)


@rule(2)
def quantized_layer(g: Draft, x: Value) -> Value:
    need(x.rank > 1 and all(a.size for a in x.arrays))
    if g.flag():  # what has been rounded would often lie too near a step
        x = g.fresh(x.shape, x.dtype)
    codes, scale, zero = _quantized(g, x)
    filters, is_conv = g.size(70), x.rank in (3, 4) and g.flag()
    if is_conv:
        size = g.choice([1, 3])
        weights = _codes(g, filters, fixed(x.shape[1]), *[size] * (x.rank - 2))
        window = {
            "pads": [size // 2] * 2 * (x.rank - 2),
            "strides": [g.randint(1, 2)] * (x.rank - 2),
        }
    else:
        weights, window = _codes(g, fixed(x.shape[-1]), filters), {}
    op = "Conv" if is_conv else "MatMul"
    if g.flag():
        shift = g.constant(g.randint(-2, 2), np.int8) if g.flag() else None
        return g.op(f"{op}Integer", codes, weights, zero, shift, **window)
    steps = g.constant(g.rng.uniform(1e-3, 4e-3, filters if g.flag() else ()), x.dtype)
    right = g.op("DequantizeLinear", weights, steps, axis=0 if is_conv else 1)
    return g.op(op, g.op("DequantizeLinear", codes, scale, zero), right, **window)


@rule()
def packed_weights(g: Draft, x: Value) -> Value:
    need(x.rank > 1 and x.is_single and all(a.size for a in x.arrays))
    depth, columns, block = fixed(x.shape[-1]), g.size(70), g.choice([16, 32, 64])
    count = -(-depth // block)
    codes = g.constant(g.rng.integers(0, 256, (columns, count, block // 2)), np.uint8)
    scales = g.constant(g.rng.uniform(0.01, 0.05, (columns, count)), x.dtype)
    zeros = g.constant(g.rng.integers(0, 256, (columns, (count + 1) // 2)), np.uint8)
    operands = x, codes, scales, zeros if g.flag() else None
    return g.op(
        "com.microsoft.MatMulNBits", *operands, K=depth, N=columns, bits=4, block_size=block
    )


@rule(2)
def fused(g: Draft, x: Value) -> Value:
    """What later opsets and ONNX Runtime's own optimizer make of a transformer's parts."""
    x = as_tokens(g, x)
    need(x.is_single and all(a.size for a in x.arrays))
    (batch, length, _), width = x.shape, fixed(x.shape[2])
    need(max(sizes(length)) <= 5000)  # attention is quadratic, and a slow run counts as a hang
    vector, heads = lambda: g.weight([width], x.dtype), divisor(g, width)
    match g.randrange(6):
        case 0:
            return g.op("RMSNormalization", x, vector())
        case 1:
            shared, others = divisor(g, heads), length if g.flag() else g.dim(20, 1)
            k, v = (g.like([batch, others, width // heads * shared], x.dtype) for _ in range(2))
            mask = g.fresh([length, others], x.dtype) if g.flag() else None
            options = {"q_num_heads": heads, "kv_num_heads": shared}
            return g.op(
                "Attention", x, k, v, mask, is_causal=g.flag() * (others == length), **options
            )
        case 2:
            need(width // heads % 2 == 0)
            cos, sin = (g.weight([batch, length, width // heads // 2], x.dtype) for _ in range(2))
            return g.op("RotaryEmbedding", x, cos, sin, num_heads=heads, interleaved=g.flag())
        case 3:
            operands = (
                x,
                g.like(x.shape, x.dtype),
                vector(),
                vector(),
                vector() if g.flag() else None,
            )
            return g.op("com.microsoft.SkipLayerNormalization", *operands, epsilon=1e-3)
        case 4:
            k, v = (g.like(x.shape, x.dtype) for _ in range(2))
            return g.op("com.microsoft.MultiHeadAttention", x, k, v, num_heads=heads)
    return g.op(f"com.microsoft.{g.choice(['BiasGelu', 'FastGelu'])}", x, vector())


@rule()
def experts(g: Draft, x: Value) -> Value:
    need(x.rank == 2 and x.is_single and all(a.size for a in x.arrays))
    width, inner, count = fixed(x.shape[1]), g.size(20), g.randint(1, 5)
    activation = g.choice(["relu", "silu", "identity", "swiglu"])
    is_gated = int(activation == "swiglu")
    layers = []
    for shape in ([count, inner << is_gated, width], [count, width, inner]):
        bias = g.weight(shape[:2], x.dtype) if g.flag() else None
        layers += [g.weight(shape, x.dtype, shape[2] ** -0.5), bias]
    return g.op(
        "com.microsoft.MoE",
        *(x, g.fresh([x.shape[0], count], x.dtype), *layers),
        k=g.randint(1, count),
        activation_type=activation,
        swiglu_fusion=is_gated,
        normalize_routing_weights=g.flag(),
    )


@rule()
def carried_state(g: Draft, x: Value) -> Value:
    """The layers of state-space models."""
    x = as_tokens(g, x)
    need(x.is_single and all(a.size for a in x.arrays))
    batch, length, width = x.shape
    if g.flag():
        taps, channels = g.randint(2, 4), fixed(length)
        past = g.like([batch, channels, taps - 1], x.dtype) if g.flag() else None
        operands = x, g.weight([channels, 1, taps], x.dtype), None, past
        return g.choice(g.ops("com.microsoft.CausalConvWithState", 2, *operands))
    heads = divisor(g, fixed(width))
    key = g.fresh(x.shape, x.dtype, (fixed(width) // heads) ** -0.5)
    decay = g.op("Neg", g.op("Abs", g.fresh([batch, length, heads], x.dtype)))
    rate = g.op("Sigmoid", g.fresh([batch, length, heads], x.dtype))
    operands = x, key, g.like(x.shape, x.dtype), None, decay, rate
    counts = {"q_num_heads": heads, "kv_num_heads": heads}
    return g.choice(g.ops("com.microsoft.LinearAttention", 2, *operands, **counts))


@rule()
def detections(g: Draft, x: Value) -> Value:
    if g.flag():
        need(_is_image(x))
        count, side = g.randint(1, 4), min(map(least, x.shape[2:]))
        corners = np.sort(g.rng.integers(0, side + 1, (count, 2, 2)), 1).reshape(count, 4)
        images = g.operand(g.rng.integers(0, least(x.shape[0]), count))
        grid = {"output_height": g.choice([1, 2, 4]), "output_width": g.choice([1, 2])}
        rois = g.operand(corners, x.dtype)
        return g.op("RoiAlign", x, rois, images, sampling_ratio=g.choice([0, 1, 2]), **grid)
    need(x.rank == 3 and x.dtype == np.float32)
    boxes = g.fresh([x.shape[0], x.shape[2], 4], x.dtype)
    limits = g.operand([g.size(20)]), g.operand([0.3], x.dtype), g.operand([-0.123], x.dtype)
    return g.op("NonMaxSuppression", boxes, x, *limits)


@rule()
def rarities(g: Draft, x: Value) -> Value:
    need(all(a.size for a in x.arrays))
    axis = g.axis(x.rank)
    match g.randrange(5):
        case 0:
            need(x.dtype == np.int64)
            pair = g.operand([0.5, 2], np.float32)
            return g.op("OneHot", x, g.operand(g.size(9)), pair, axis=axis)
        case 1:
            need(x.rank > 1)
            lengths = g.input([g.rng.integers(1, len(a) + 1, a.shape[1]) for a in x.arrays])
            return g.op("ReverseSequence", x, lengths, time_axis=0, batch_axis=1)
        case 2:
            return g.op("CenterCropPad", x, g.operand([g.size(20)]), axes=[axis])
        case 3:
            need(x.rank == 2 and max(sizes(x.shape[1])) < 70)
            return g.op("DFT", g.op("Unsqueeze", x, g.constant([2])), inverse=g.flag())
    need(
        not any(noise.plain for noise in x.noise)
    )  # among many rounded values, two may be equal by chance
    return g.choice(g.ops("Unique", 4, x, sorted=g.flag()))
