"""Forms that have a schedule, or a way with memory, of their own."""

from __future__ import annotations

import numpy as np

from fuzz.judge import need
from fuzz.program import Draft, Value
from fuzz.rules.registry import as_tokens, divisor, fixed, least, rule


def _is_filled(x: Value) -> bool:
    return x.is_float and all(least(dim) > 0 for dim in x.shape[1:])


@rule(1.5)
def masked_attention(g: Draft, x: Value) -> Value:
    """Over many keys, of which a band hides some; the first is always seen."""
    q = as_tokens(g, x)
    size, keys = fixed(q.shape[2]), g.dim(260, 1)
    k, v = (g.fresh([q.shape[0], *shape], x.dtype) for shape in ([size, keys], [keys, g.size(70)]))
    scores = g.op("Mul", g.op("MatMul", q, k), g.constant(g.choice([1, 1, 8]) / size**0.5, x.dtype))
    if g.chance(0.8):
        lengths = (g.op("Gather", g.op("Shape", scores), g.constant(axis)) for axis in (1, 2))
        rows, columns = (g.op("Range", g.constant(0), n, g.constant(1)) for n in lengths)
        reach = g.op("Mul", g.op("Unsqueeze", rows, g.constant([1])), g.constant(g.randint(1, 4)))
        hidden = g.constant(-np.inf, x.dtype)
        scores = g.op("Where", g.op("LessOrEqual", columns, reach), scores, hidden)
    return g.op("MatMul", g.op("Softmax", scores), v)


@rule()
def small_groups(g: Draft, x: Value) -> Value:
    need(_is_filled(x) and x.rank in (3, 4))
    size, groups, side = g.choice([2, 4, 4, 8]), g.randint(2, 9), g.choice([1, 3, 3])
    ones, channels = [1] * (x.rank - 2), fixed(x.shape[1])
    x = g.op("Conv", x, g.weight([size * groups, channels, *ones], x.dtype, channels**-0.5))
    weights = g.weight([size * groups, size, *[side] * len(ones)], x.dtype, 0.2)
    window = {"pads": [side // 2] * 2 * len(ones), "strides": [g.choice([1, 1, 2])] * len(ones)}
    y = g.op("Conv", x, weights, group=groups, **window)
    return g.op("Conv", y, g.weight([g.size(), size * groups, *ones], x.dtype, 0.2))


@rule()
def exported_group_norm(g: Draft, x: Value) -> Value:
    need(_is_filled(x) and x.rank > 3 and least(x.shape[0]) > 0)
    groups = divisor(g, fixed(x.shape[1]))
    scale, bias = (g.weight([groups], x.dtype) for _ in range(2))
    y = g.op("InstanceNormalization", g.op("Reshape", x, g.constant([0, groups, -1])), scale, bias)
    return g.op("Reshape", y, g.op("Shape", x)) if g.chance(0.8) else y


@rule(0.7)
def wide_pool(g: Draft, x: Value) -> Value:
    need(_is_filled(x) and x.rank in (3, 4))
    kernel = [g.choice([5, 7, 13, 35]) for _ in x.shape[2:]]
    window = {"kernel_shape": kernel, "pads": [k // 2 for k in kernel] * 2}
    if g.flag():
        return g.op("MaxPool", x, **window)
    return g.op("AveragePool", x, count_include_pad=g.flag(), **window)


@rule(0.7)
def three_factors(g: Draft, x: Value) -> Value:
    need(_is_filled(x) and x.rank > 1 and least(x.shape[0]) > 0)
    inner, last = g.dim(30, 1), g.dim(30, 1)
    b, c = (g.weight(shape, x.dtype, 0.2) for shape in ([x.shape[-1], inner], [inner, last]))
    outer = "abcde"[: x.rank - 1]
    return g.op("Einsum", x, b, c, equation=f"{outer}x,xy,yz->{outer}z")
