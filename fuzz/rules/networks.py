"""Products, windows and normalizations; and the patterns that passes look for, nearly or fully."""

from __future__ import annotations

import math
from typing import Any

from fuzz.judge import need
from fuzz.program import Draft, Value, sizes
from fuzz.rules.elementwise import activation
from fuzz.rules.registry import as_tokens, broadcastable, divisor, fixed, least, rule


def _window(g: Draft, x: Value, *, pooling: bool = False) -> dict[str, Any]:
    need(x.is_float and 3 <= x.rank <= 5 and all(least(dim) > 0 for dim in x.shape[1:]))
    rank = x.rank - 2
    each = lambda *options: (
        [g.choice(options)] * rank if g.chance(0.6) else [g.choice(options) for _ in range(rank)]
    )
    kernel = each(1, 2, 3, 3, 3, 4, 5, 7) if rank < 3 else each(1, 2, 3)
    strides, dilations = each(1, 1, 1, 2, 2, 3), each(1, 1, 1, 1, 2, 3)
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": strides}
    # ONNX Runtime pads for the undilated kernel, and shifts windows that a stride skips past.
    if g.chance(0.12) and all(s <= k for s, k in zip(strides, kernel, strict=True)):
        return window | {"auto_pad": g.choice(["SAME_UPPER", "SAME_LOWER"])}
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    pads = [span // 2 for span in spans] * 2
    if g.flag():
        pads = [g.randrange(k + (not pooling)) for k in kernel * 2]
    for i, span in enumerate(spans):
        size = least(x.shape[2 + i])
        need(size + pads[i] + pads[rank + i] >= span)
        need(not pooling or dilations[i] <= size)  # else a window may hold padding alone
    return window | {"pads": pads, "dilations": dilations}


def _convolve(g: Draft, x: Value, filters: int, group: int, **window: Any) -> Value:
    shape = [filters, fixed(x.shape[1]) // group, *window["kernel_shape"]]
    weights = g.weight(shape, x.dtype, math.prod(shape[1:]) ** -0.5)
    bias = g.weight([filters], x.dtype) if g.chance(0.7) else None
    return g.op("Conv", x, weights, bias, group=group, **window)


@rule(10)
def conv(g: Draft, x: Value) -> Value:
    window, channels = _window(g, x), fixed(x.shape[1])
    group = g.choice([1, 1, 1, channels, divisor(g, channels)])
    each = g.size(70) if group == 1 else g.choice([1, 1, 2, g.size(max(70 // group, 1))])
    return _convolve(g, x, each * group, group, **window)


@rule(5)
def conv_block(g: Draft, x: Value) -> Value:
    """As in real networks: 3x3 layers, or expand, depthwise and project; perhaps a shortcut."""
    need(x.is_float and x.rank in (3, 4) and all(least(dim) > 0 for dim in x.shape[1:]))
    rank, y = x.rank - 2, x

    def layer(y: Value, filters: int, group: int, size: int, stride: int = 1) -> Value:
        pads = [size // 2] * 2 * rank
        if g.chance(0.15):
            pads = [g.randrange(size) for _ in pads]
            need(min(map(least, y.shape[2:])) >= size)
        window = {"kernel_shape": [size] * rank, "pads": pads, "strides": [stride] * rank}
        y = _convolve(g, y, filters, group, **window)
        return activation(g, y) if g.chance(0.6) else y

    wide = g.choice([16, 32, 48, 64, 96, g.size(130)])
    if g.flag():
        y = layer(layer(y, wide, 1, g.choice([1, 3])), g.choice([wide, 64, g.size(70)]), 1, 3)
    else:
        y = layer(layer(y, wide, 1, 1), wide, wide, g.choice([3, 3, 5]), g.choice([1, 1, 2]))
    y = layer(y, fixed(x.shape[1]), 1, 1) if g.flag() else y
    return g.op("Add", y, x) if y.shape == x.shape else y


@rule(2)
def conv_transpose(g: Draft, x: Value) -> Value:
    window, channels = _window(g, x), fixed(x.shape[1])
    need("auto_pad" not in window)
    group = g.choice([1, 1, divisor(g, channels)])
    shape = [channels, g.size(max(24 // group, 1)), *window["kernel_shape"]]
    weights = g.weight(shape, x.dtype, (channels / group) ** -0.5)
    bias = g.weight([shape[1] * group], x.dtype) if g.flag() else None
    extra = [g.randrange(stride) for stride in window["strides"]]
    return g.op("ConvTranspose", x, weights, bias, group=group, output_padding=extra, **window)


@rule(5)
def pool(g: Draft, x: Value) -> Value:
    window = _window(g, x, pooling=True)
    op = g.choice(["MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool", "Global"])
    if op == "Global":
        return g.op(g.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
    if "pads" in window and op != "LpPool" and max(window["dilations"]) == 1:
        window["ceil_mode"] = g.flag()
    if op == "MaxPool" and g.chance(0.15):
        return g.ops(op, 2, x, **window)[0]
    return g.op(op, x, count_include_pad=g.flag() if op == "AveragePool" else None, **window)


@rule(2)
def overhanging_pool(g: Draft, x: Value) -> Value:
    """A window that is larger than the padded input, in some run and along some axis."""
    need(x.is_float and 3 <= x.rank <= 5 and all(least(dim) > 0 for dim in x.shape[1:]))
    axes, large = [], g.randrange(x.rank - 2)
    for axis, size in enumerate(map(least, x.shape[2:])):
        dilation, pads = min(g.choice([1, 1, 1, 2]), size), [g.choice([0, 0, 1]) for _ in range(2)]
        if axis == large or g.chance(0.3):
            need(size < 20)
            kernel = (size + sum(pads) + g.randrange(3) - 1) // dilation + 2
            overhang = (kernel - 1) * dilation + 1 - size - sum(pads)
            axes.append((kernel, overhang + g.choice([0, 1, 1, 1, 2, 5]), dilation, *pads))
        else:
            axes.append((min(2, size), g.randint(1, 2), 1, 0, 0))
    kernel, strides, dilations, before, after = zip(*axes, strict=True)
    window = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    op = g.choice(["MaxPool", "AveragePool", "LpPool"])
    window |= {"pads": before + after, "ceil_mode": g.flag()}
    if op == "MaxPool":
        return g.ops(op, g.choice([1, 1, 2]), x, **window)[0]
    return g.op(op, x, count_include_pad=g.flag() if op == "AveragePool" else None, **window)


@rule(10)
def matmul(g: Draft, x: Value) -> Value:
    need(x.rank > 0 and (x.is_float or x.dtype.itemsize >= 4))
    on_left = x.rank == 1 or g.chance(0.75)
    depth, width = x.shape[-1 if on_left else -2], g.choice([g.size(260), g.size(70), g.dim(70)])
    batch = broadcastable(g, x.shape[:-2]) if g.chance(0.4) else []
    shape = [*batch, *([depth, width] if on_left else [width, depth])]
    scale = max(*sizes(depth), 1) ** -0.5
    if g.chance(0.08):
        other = g.weight([depth], x.dtype, scale)
    elif g.chance(0.25):
        swap = [*range(len(batch)), len(batch) + 1, len(batch)]
        other = g.op("Transpose", g.weight([shape[d] for d in swap], x.dtype, scale), perm=swap)
    else:
        other = g.weight(shape, x.dtype, scale) if g.chance(0.7) else g.like(shape, x.dtype)
    y = g.op("MatMul", *([x, other] if on_left else [other, x]))
    return g.op("Add", y, g.like(broadcastable(g, y.shape[-1:]), x.dtype)) if g.flag() else y


@rule(2)
def gemm(g: Draft, x: Value) -> Value:
    need(x.rank in (1, 2) and x.is_float)
    flip_a, flip_b, width = g.flag(), g.flag(), g.dim(70)
    rows, depth = [1, *x.shape][-2:][:: -1 if flip_a else 1]
    b = g.weight([depth, width][:: -1 if flip_b else 1], x.dtype, max(*sizes(depth), 1) ** -0.5)
    c = g.like(broadcastable(g, [rows, width], widen=False), x.dtype) if g.flag() else None
    factors = {name: g.choice([1.0, 1.0, 0.5, -2.0]) for name in ("alpha", "beta")}
    return g.op("Gemm", x, b, c, transA=flip_a, transB=flip_b, **factors)


@rule(3)
def contraction(g: Draft, x: Value) -> Value:
    """Any sum of products: as an Einsum, or spelled out."""
    need(x.is_float and 0 < x.rank < 5 and all(a.size for a in x.arrays))
    if g.chance(0.3):
        product = g.op("Mul", x, g.like(broadcastable(g, x.shape), x.dtype))
        return g.op("ReduceSum", product, g.constant([g.axis(x.rank)]), keepdims=g.flag())
    dims = dict(zip("abcd", x.shape, strict=False))
    left = "".join(dims)
    dims |= {letter: g.dim(20, 1) for letter in "yz"[: g.randrange(3)]}
    right = [letter for letter in dims if letter not in left or g.chance(0.6)]
    kept = [
        letter for letter in dims if g.chance(0.4 if letter in left and letter in right else 0.9)
    ]
    need(right)
    g.shuffle(right), g.shuffle(kept)
    other = g.weight([dims[letter] for letter in right], x.dtype, 0.3)
    return g.op("Einsum", x, other, equation=f"{left},{''.join(right)}->{''.join(kept)}")


def _near(g: Draft, x: Value) -> int:
    """The last axis, as a pattern has it; or sometimes another."""
    need(x.rank > 0)
    return -1 if g.chance(0.7) else g.axis(x.rank)


@rule(4)
def softmax(g: Draft, x: Value) -> Value:
    need(x.is_float)
    if g.chance(0.6):
        return g.op(g.choice(["Softmax", "Softmax", "LogSoftmax"]), x, axis=_near(g, x))
    powers = g.op("Exp", g.op("Sub", x, g.op("ReduceMax", x, g.constant([_near(g, x)]))))
    return g.op("Div", powers, g.op("ReduceSum", powers, g.constant([_near(g, x)])))


@rule(4)
def layer_norm(g: Draft, x: Value) -> Value:
    axis = _near(g, x)
    need(x.is_float and all(least(dim) > 0 for dim in x.shape[axis:]))
    if g.chance(0.4):
        scale, bias = (g.weight(x.shape[axis:], x.dtype) for _ in range(2))
        return g.op("LayerNormalization", x, scale, bias if g.flag() else None, axis=axis)
    mean = lambda v: g.op("ReduceMean", v, g.constant([axis if g.chance(0.9) else -1]))
    centred = g.op("Sub", x, mean(x)) if g.chance(0.7) else x
    square = (
        g.op("Pow", centred, g.constant(2, x.dtype)) if g.flag() else g.op("Mul", centred, centred)
    )
    spread = g.op("Sqrt", g.op("Add", mean(square), g.constant(g.choice([1e-5, 0.1]), x.dtype)))
    y = (
        g.op("Div", centred, spread)
        if g.flag()
        else g.op("Mul", centred, g.op("Reciprocal", spread))
    )
    return g.op("Mul", y, g.weight(broadcastable(g, x.shape[-1:]), x.dtype))


@rule(3)
def channel_norm(g: Draft, x: Value) -> Value:
    need(x.is_float and x.rank > 1 and all(least(dim) > 0 for dim in x.shape[1:]))
    channels = fixed(x.shape[1])
    scale, bias, mean = (g.weight([channels], x.dtype) for _ in range(3))
    op = g.choice(["Batch", "Batch", "Instance", "Group", "LRN", "Lp"])
    if op == "Batch":
        variance = g.constant(g.rng.uniform(0.5, 2, channels), x.dtype)
        return g.op("BatchNormalization", x, scale, bias, mean, variance)
    if op == "LRN":
        return g.op(op, x, size=g.choice([1, 3, 5]), alpha=0.1, beta=g.choice([0.75, 0.5, 0.6]))
    if op == "Lp":
        return g.op("LpNormalization", x, axis=g.axis(x.rank), p=g.randint(1, 2))
    groups = divisor(g, channels) if op == "Group" else None
    return g.op(f"{op}Normalization", x, scale, bias, num_groups=groups)


@rule(2)
def gated(g: Draft, x: Value) -> Value:
    """GELU, SiLU and rotary embedding, as exporters spell them."""
    need(x.is_float and x.rank > 0)
    number = lambda value: g.constant(value if g.chance(0.9) else 0.75, x.dtype)
    form = g.randrange(3)
    if form == 0:
        gate = g.op("Add", g.op("Erf", g.op("Div", x, number(2**0.5))), number(1))
        return g.op("Mul", g.op("Mul", x, gate), number(0.5))
    if form == 1:
        return g.op("Mul", x, g.op("Sigmoid", x))
    size = fixed(x.shape[-1])
    part = lambda *ends: g.op("Slice", x, *[g.constant([n]) for n in (*ends, -1)])
    turned = g.op("Concat", g.op("Neg", part(size // 2, size)), part(0, size // 2), axis=-1)
    cos, sin = (g.weight(x.shape[-2:], x.dtype) for _ in range(2))
    return g.op("Add", g.op("Mul", x, cos), g.op("Mul", turned, sin))


@rule(4)
def attention(g: Draft, x: Value) -> Value:
    x = as_tokens(g, x)
    width, heads, size = fixed(x.shape[2]), g.randint(1, 4), g.choice([4, 8, 16, 32, g.size(33)])
    shared = g.choice([heads, heads, divisor(g, heads)])

    def project(count: int) -> Value:
        y = g.op("MatMul", x, g.weight([width, count * size], x.dtype, width**-0.5))
        y = g.op("Add", y, g.weight([count * size], x.dtype)) if g.flag() else y
        return g.op(
            "Transpose", g.op("Reshape", y, g.constant([0, 0, count, size])), perm=[0, 2, 1, 3]
        )

    past = g.dim(20) if g.chance(0.3) else None

    def remembered(y: Value) -> Value:
        if past is not None:
            y = g.op("Concat", g.fresh([x.shape[0], shared, past, size], x.dtype), y, axis=2)
        if shared == heads:
            return y
        y = g.op("Unsqueeze", y, g.constant([2]))
        y = g.op("Expand", y, g.constant([1, 1, heads // shared, 1, 1]))
        return g.op("Reshape", y, g.constant([0, heads, -1, size]))

    q, k, v = project(heads), remembered(project(shared)), remembered(project(shared))
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    scores = g.op("Mul", scores, g.constant(size**-0.5, x.dtype))
    if g.flag():
        scores = g.op("Add", scores, g.fresh(broadcastable(g, scores.shape, widen=False), x.dtype))
    y = g.op("MatMul", g.op("Softmax", scores, axis=_near(g, scores)), v)
    return g.op(
        "Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), g.constant([0, 0, heads * size])
    )
