"""The older operators of `com.microsoft`, and the corners of a few others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fuzz.judge import magnitude, need
from fuzz.program import RUNS, Dim, Draft, Value, sizes
from fuzz.rules.blocked import plain_window
from fuzz.rules.registry import as_tokens, fixed, least, rule

_MS = "com.microsoft."


def _need_floats(x: Value, *ranks: int) -> None:
    need(x.dtype == np.float32 and x.rank in ranks and all(a.size for a in x.arrays))


def _drawn(g: Draft, shape: list[Dim], draw: Callable[[list[int]], Any], dtype: Any) -> Value:
    return g.input([draw([sizes(dim)[run] for dim in shape]) for run in range(RUNS)], dtype)


def _integers(g: Draft, shape: list[Dim], low: int, high: int, dtype: Any = np.int64) -> Value:
    return _drawn(g, shape, lambda each: g.rng.integers(low, high, each), dtype)


def _lengths(g: Draft, count: Dim, most: Dim) -> Value:
    pairs = zip(sizes(count), sizes(most), strict=True)
    return g.input([g.rng.integers(1, top + 1, n) for n, top in pairs], np.int32)


@rule(0.4)
def early_windows(g: Draft, x: Value) -> Value:
    _need_floats(x, 3, 4, 5)
    window = plain_window(g, x.shape[2:])
    if g.flag():
        shape = [*[g.choice([1, dim]) for dim in x.shape[:2]], *x.shape[2:]]
        return g.op(_MS + "MaxpoolWithMask", x, _integers(g, shape, -1, 40, np.int32), **window)
    channels, filters, pads = fixed(x.shape[1]), g.size(9), window.pop("pads")
    for i, (side, taps) in enumerate(zip(x.shape[2:], window["kernel_shape"], strict=True)):
        need(least(side) - 1 + taps > pads[i] + pads[x.rank - 2 + i])
    weights = g.weight([channels, filters, *window["kernel_shape"]], x.dtype, channels**-0.5)
    pads = g.input([pads] * RUNS) if g.flag() else g.constant(pads)
    bias = g.weight([filters], x.dtype) if g.flag() else None
    return g.op(_MS + "ConvTransposeWithDynamicPads", x, weights, pads, bias, **window)


@rule(0.3)
def early_products(g: Draft, x: Value) -> Value:
    _need_floats(x, 1, 2, 3)
    depth, width = fixed(x.shape[-1]), g.size(20)
    need(depth < 300)
    match g.randrange(4):
        case 0:
            a, b = (_integers(g, s, -150, 150, np.int16) for s in (x.shape, [depth, width]))
            return g.op(_MS + "MatMulInteger16", a, b)
        case 1:
            has_zero, count = g.flag(), width * -(-depth // 32)
            scales = (g.rng.uniform(-0.1, 0.1, (count, 1)) * depth**-0.5).astype("<f4")
            zeros, codes = (
                g.rng.integers(0, n, (count, m)) for n, m in ((16, has_zero), (256, 16))
            )
            blob = g.operand(np.hstack([scales.view(np.uint8), zeros, codes]).ravel(), np.uint8)
            shape = g.constant([depth, width])
            return g.op(_MS + "MatMulFpQ4", x, blob, shape, blk_quant_type=has_zero)
        case 2:
            a, b = g.fresh(x.shape, np.uint8), g.weight([depth, width], g.choice(["u1", "i1"]))
            shapes = [[], g.choice([[], [width], [1, width], [*x.shape[-2:-1], 1]])]
            scales = [g.weight(shape, x.dtype, 0.01) for shape in g.sample(shapes, 2)]
            return g.op(_MS + "MatMulIntegerToFloat", a, b, *scales)
    need(x.rank == 2)
    b, alpha = g.weight([depth, width], x.dtype, depth**-0.5), g.choice([0.5, 1.0, 2.0])
    return g.op(_MS + "FusedGemm", x, b, activation="Celu", activation_alpha=alpha)


@rule(0.15)
def attentive_lstm(g: Draft, x: Value) -> Value:
    x = as_tokens(g, x)
    _need_floats(x, 3)
    need(all(a.size < 5000 and magnitude(a) < 10 for a in x.arrays))
    direction = g.choice(["forward", "reverse", "bidirectional"])
    ways, (steps, batch, _) = 1 + (direction == "bidirectional"), x.shape
    hidden, depth, size, attended = (g.size(9) for _ in range(4))
    weight = lambda *shape: g.weight([ways, *shape], x.dtype, 0.5 * shape[-1] ** -0.5)
    maybe = lambda value: value if g.flag() else None
    layer = maybe(weight(hidden + depth, attended))
    memory = g.weight([batch, g.dim(7, 1), depth], x.dtype)
    operands = [x, weight(4 * hidden, fixed(x.shape[2]) + (attended if layer else depth))]
    operands += [weight(4 * hidden, hidden), maybe(weight(8 * hidden))]
    lengths = _lengths(g, batch, steps)
    for each, most in zip(lengths.arrays, sizes(steps), strict=True):
        each[0] = most  # else ONNX Runtime leaves the last steps of Y unwritten
    operands += [maybe(lengths), *[maybe(g.weight([ways, batch, hidden], x.dtype)) for _ in "hc"]]
    operands += [maybe(weight(3 * hidden)), weight(hidden, size), weight(depth, size), weight(size)]
    operands += [memory, maybe(_lengths(g, batch, memory.shape[1])), layer]
    return g.choice(g.ops(_MS + "AttnLSTM", 3, *operands, hidden_size=hidden, direction=direction))


@rule(0.4)
def decoding_aids(g: Draft, x: Value) -> Value:
    match g.randrange(4):
        case 0:
            _need_floats(x, 2)
            tokens = _integers(g, [x.shape[0], g.dim(12, 1)], 0, min(least(x.shape[1]), 3))
            return g.op(_MS + "NGramRepeatBlock", tokens, x, ngram_size=g.randint(1, 3))
        case 1:
            costs = _integers(g, [1, g.dim(12, 1), g.dim(12, 1)][g.flag() :], -2, 9, np.float32)
            return g.op(_MS + "DynamicTimeWarping", costs)
        case 2:
            source, current = (_integers(g, [g.dim(12, 1)], 0, 3) for _ in range(2))
            starts = [g.randint(0, len(a)) for a in source.arrays]
            copies = [np.append(a[i:], 1) for a, i in zip(source.arrays, starts, strict=True)]
            predicted = g.input([a + (g.rng.random(len(a)) < 0.2) for a in copies])
            operands = source, current, g.input(starts), predicted if g.chance(0.7) else None
            limits = {"min_ngram_size": g.randint(1, 2), "max_ngram_size": g.randint(2, 4)}
            return g.choice(g.ops(_MS + "BifurcationDetector", 2, *operands, **limits))
    window, depth, filters = g.randint(1, 3), g.size(9), g.size(20)
    words = _integers(g, [g.dim(6, 1), g.dim(9, window)], 0, 5, np.int32)
    for each in words.arrays:
        each[:, 0] += 1  # ONNX Runtime leaves an empty word's row unwritten
    shapes = [filters, 1, window, depth], [filters], [6, depth]
    return g.op(_MS + "WordConvEmbedding", words, *[g.weight(s, np.float32, 0.5) for s in shapes])


@rule(0.5)
def early_namesakes(g: Draft, x: Value) -> Value:
    need(x.rank > 0 and all(a.size for a in x.arrays))
    axis = g.axis(x.rank)
    match g.randrange(9):
        case 0:
            return g.op(_MS + "ExpandDims", x, g.constant(g.axis(x.rank + 1), np.int32))
        case 1:
            size = g.randint(1, min(least(x.shape[axis]), 4))
            return g.op(_MS + "UnfoldTensor", x, dim=axis, size=size, step=g.randint(1, 3))
        case 2:
            leading = x.shape[: g.randint(1, x.rank)]
            places = [[g.axis(least(dim)) for dim in leading] for _ in range(g.size(5))]
            return g.op(_MS + "GatherND", x, g.operand(places, g.choice([np.int32, np.int64])))
        case 3:
            need(x.rank > 1 and x.dtype in (np.float32, np.float64, np.int64))
            diagonal = g.operand(g.randint(-3, 3)) if g.flag() else None
            return g.op(_MS + "Trilu", x, diagonal, upper=g.flag())
        case 4:
            dtype, start = g.choice(["i2", "i4", "i8", "f4", "f8"]), g.randint(-9, 9)
            step = g.choice([None, 2, -3])
            ends = (g.operand(n, dtype) for n in (start, start + g.randint(1, 20) * (step or 1)))
            return g.op(_MS + "Range", *ends, step and g.operand(step, dtype))
        case 5:
            return g.choice(g.ops(_MS + "Unique", 3, _integers(g, [g.dim(30, 1)], -4, 5, "f4")))
        case 6:
            keys = _integers(g, x.shape, 0, 1000, g.choice(["i4", "u4", "i8", "u8", "f4", "f8"]))
            g.op(_MS + "MurmurHash3", keys, seed=g.randrange(2**31), positive=g.flag())
            g.pool.pop()  # arithmetic on a hash would overflow
            return x
        case 7:
            _need_floats(x, x.rank)
            return g.op(_MS + "SampleOp", x)
    _need_floats(x, x.rank)
    pads = g.operand([g.randint(0, min(least(dim) - 1, 2)) for dim in x.shape * 2])
    fill = g.operand([1.5], x.dtype) if g.flag() else None
    return g.op(_MS + "Pad", x, pads, fill, mode=g.choice(["constant", "reflect", "edge"]))


@rule(0.2)
def early_algebra(g: Draft, x: Value) -> Value:
    need(x.dtype in (np.float32, np.float64) and x.rank > 1 and all(a.size for a in x.arrays))
    if g.flag():
        side = g.dim(9, 1)
        dominant = lambda each: g.rng.uniform(-1, 1, each) / each[-1] + 3 * np.eye(each[-1])[::-1]
        return g.op(_MS + "Inverse", _drawn(g, [*x.shape[:-2], side, side], dominant, x.dtype))
    need(x.rank == 2 and max(sizes(x.shape[1])) < 300)
    beyond = 2 * max(map(magnitude, x.arrays))  # ONNX Runtime loses the distances of neighbours
    far = _drawn(g, [g.dim(9, 1), x.shape[1]], lambda each: g.rng.random(each) + beyond, x.dtype)
    return g.op(_MS + "CDist", x, far, metric=g.choice(["euclidean", "sqeuclidean"]))


@rule(0.2)
def early_sampling(g: Draft, x: Value) -> Value:
    _need_floats(x, 4)
    need(min(map(least, x.shape[2:])) > 1)
    if g.flag():
        grid = g.weight([x.shape[0], g.dim(9, 1), g.dim(9, 1), 2], x.dtype, 0.7)
        padding = g.choice(["zeros", "border", "reflection"])
        return g.op(_MS + "GridSample", x, grid, padding_mode=padding, align_corners=g.flag())
    count = g.randint(1, 4)
    boxes = g.operand(g.rng.integers(-2, 19, (count, 4)) / 16, x.dtype)  # so positions are exact
    images = g.operand(g.rng.integers(0, least(x.shape[0]), count), np.int32)
    sides = g.operand([g.choice([1, 2, 3, 5, 9]) for _ in range(2)], np.int32)
    options = {"mode": g.choice(["bilinear", "nearest"]), "extrapolation_value": g.random()}
    return g.op(_MS + "CropAndResize", x, boxes, images, sides, **options)


@rule(0.2)
def pooled_codes(g: Draft, x: Value) -> Value:
    need(3 <= x.rank <= 5 and all(a.size for a in x.arrays))
    codes = x if x.dtype in (np.int8, np.uint8) else g.fresh(x.shape, g.choice(["i1", "u1"]))
    are_last = g.flag()
    window = plain_window(g, x.shape[1:-1] if are_last else x.shape[2:]) | {"ceil_mode": g.flag()}
    if are_last and g.flag():
        return g.op(_MS + "NhwcMaxPool", codes, **window)
    # With this ratio of the scales, no mean comes near a tie.
    before, after = ((g.constant(s, "f4"), g.constant(g.size(9), codes.dtype)) for s in (32, 29))
    window |= {"count_include_pad": g.flag(), "channels_last": are_last}
    return g.op(_MS + "QLinearAveragePool", codes, *before, *after, **window)
