"""The operators of `com.microsoft.nchwc`, with ordinary ones between them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx

from fuzz.judge import need
from fuzz.program import Draft, Value
from fuzz.rules.registry import fixed, least, rule
from onnxite.frontend.channel_blocks import channel_block
from onnxite.target import host

_NCHWC = "com.microsoft.nchwc."
_BLOCK = channel_block(onnx.ModelProto(), host())  # the judge's
_ACTIVATIONS = {"Relu": None, "Tanh": None, "Sigmoid": None, "LeakyRelu": [0.1]}
_ACTIVATIONS |= {"Clip": [-0.5, 1.0], "HardSigmoid": [0.2, 0.5]}


def plain_window(g: Draft, sides: list[Any]) -> dict[str, Any]:
    """One that fits, and that never holds padding alone."""
    kernel = [g.randint(1, min(least(side) + 1, 3)) for side in sides]
    pads = [g.randrange(k) for k in kernel * 2]
    for i, side in enumerate(sides):
        need(least(side) > 0 and least(side) + pads[i] + pads[len(sides) + i] >= kernel[i])
    return {"kernel_shape": kernel, "pads": pads, "strides": [g.randint(1, 2) for _ in sides]}


def _conv(g: Draft, x: Value, filters: int, group: int) -> Value:
    window = plain_window(g, x.shape[2:])
    shape = [filters, fixed(x.shape[1]) // group, *window["kernel_shape"]]
    weights = g.weight(shape, x.dtype, math.prod(shape[1:]) ** -0.5)
    operands = x, weights, g.weight([filters], x.dtype) if g.flag() else None
    y = g.op(_NCHWC + "Conv", *operands, group=group, **window)
    if g.flag():
        return y
    name = g.choice(sorted(_ACTIVATIONS))
    window |= {"activation": name, "activation_params": _ACTIVATIONS[name]}
    return g.op(_NCHWC + "Conv", *operands, y if g.flag() else None, group=group, **window)


def _split(g: Draft, x: Value) -> Value:
    return g.op("Reshape", x, g.constant([0, fixed(x.shape[1]) // _BLOCK, 0, 0, _BLOCK]))


def _layer(g: Draft, x: Value) -> Value:
    channels = fixed(x.shape[1])
    match g.randrange(9):
        case 0 | 1:
            group = g.choice([1, channels // _BLOCK])
            return _conv(g, x, group * _BLOCK * g.randint(1, 2), group)
        case 2:
            return _conv(g, x, channels, channels)
        case 3:
            window = plain_window(g, x.shape[2:]) | {"ceil_mode": g.flag()}
            if g.flag():
                return g.op(_NCHWC + "MaxPool", x, **window)
            return g.op(_NCHWC + "AveragePool", x, count_include_pad=g.flag(), **window)
        case 4:
            return g.op(_NCHWC + g.choice(["GlobalMaxPool", "GlobalAveragePool"]), x)
        case 5:
            where = g.choice([None, "asymmetric", "half_pixel", "align_corners"])
            options = {"mode": where and "linear", "coordinate_transformation_mode": where}
            scales = [1, 1, g.randint(1, 3), g.randint(1, 2)]
            return g.op(_NCHWC + "Upsample", x, scales=scales, **options)
        case 6:
            return g.op("Concat", x, g.op("Relu", x), axis=g.choice([0, 1, 1, 2]))
        case 7:
            other = g.op(_NCHWC + "GlobalMaxPool", x) if g.flag() else g.op("Neg", x)
            total = g.op("Add", _split(g, x), _split(g, other))
            if g.chance(0.3):
                total = g.op("Transpose", total, perm=g.choice([[0, 1, 3, 2, 4], [2, 1, 0, 3, 4]]))
            return g.op("Reshape", total, g.constant([0, channels, 0, 0]))
    if g.chance(0.2):
        return g.op("Transpose", x, perm=[0, 1, 3, 2])
    shape = g.choice([x.shape, [channels, 1, 1], [x.shape[0], 1, 1, 1], x.shape[3:]])
    return g.op("Mul", x, g.op("Sigmoid", x) if g.flag() else g.weight(shape, x.dtype))


@rule(0.7)
def blocked_layers(g: Draft, x: Value) -> Value:
    """A Reshape always shows the judge's block, since the target's may be another."""
    need(x.dtype == np.float32 and not x.has_outliers)
    if x.rank != 4:
        x = g.weight([g.dim(2, 1), g.choice([3, 4, 12, 32]), g.dim(9, 1), g.dim(9, 1)], x.dtype)
    need(all(0 < a.size < 20_000 and np.isfinite(a).all() for a in x.arrays))
    are_last = g.flag()
    if fixed(x.shape[1]) < _BLOCK and g.flag():
        y = _conv(g, x, _BLOCK * g.randint(1, 2), 1)
    else:
        need(fixed(x.shape[3 if are_last else 1]) % 4 == 0)
        y = g.op(_NCHWC + "ReorderInput", x, channels_last=are_last)
    split = _split(g, y)
    y = g.op("Reshape", split, g.constant([0, fixed(y.shape[1]), 0, 0])) if g.flag() else y
    for _ in range(g.randint(1, 3)):
        y = _layer(g, y)
    kept = fixed(y.shape[1]) - g.choice([0, g.randrange(_BLOCK)])
    return g.op(_NCHWC + "ReorderOutput", y, channels=kept, channels_last=g.flag())
