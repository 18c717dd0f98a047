"""A random valid graph for each seed."""

from __future__ import annotations

import numpy as np

from fuzz.judge import need
from fuzz.program import Dim, Draft, Program
from fuzz.rules import OLD_OPSET, OLD_RULES, RULES
from onnxite.tools.divergence import reads

_TRIES = 60
_STARTS = {"image": 6, "large image": 2, "tokens": 5, "deep": 0.7, "any": 5}
_VISION = ("conv", "conv_block", "pool", "conv_transpose", "resize", "channel_norm", "regions")
_VISION += ("blocks", "grid_sample", "detections", "quantized_layer", "pad", "concat")
_VISION += ("overhanging_pool",)
_LANGUAGE = ("matmul", "attention", "layer_norm", "softmax", "gated", "recurrent", "gemm", "fused")
_LANGUAGE += ("packed_weights", "quantized_layer", "contraction", "transpose", "reshape")
_SUITED = {"image": _VISION, "large image": _VISION, "tokens": _LANGUAGE, "deep": _LANGUAGE}
_TYPES = {"f4": 58, "f8": 5, "f2": 13, "bfloat16": 4, "i4": 4, "i8": 4, "u1": 3, "i1": 3, "b1": 2}


def _first_shape(g: Draft, kind: str) -> list[Dim]:
    if kind == "image":
        rank, least = g.choice([1, 2, 2, 2, 2, 3]), g.choice([1, 3, 7])
        return [g.dim(3), g.size(35), *[g.dim([70, 20, 7][rank - 1], least) for _ in range(rank)]]
    if kind == "large image":
        side = lambda: g.choice([14, 28, g.dim(56, 6)])
        return [g.dim(2), g.choice([3, 16, 32, 64, g.size(70)]), side(), side()]
    if kind == "tokens":
        return [g.dim(4), g.dim(70), g.size(130)][g.chance(0.3) :]
    if kind == "deep":
        return [g.dim(30), g.choice([1024, 2051, 4096, 5000])][:: -1 if g.chance(0.2) else 1]
    rank = g.choice([0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5])
    return [g.dim([0, 300, 70, 20, 12, 7][rank]) for _ in range(rank)]


def _filter_raster(g: Draft, dtype: np.dtype) -> None:
    """Begin with a convolution for which Winograd's method pays: it mixes neighbouring windows."""
    channels, filters = (g.choice([16, 24, 32, 64]) for _ in range(2))
    x = g.fresh([g.dim(2, 1), channels, g.dim(30, 8), g.dim(30, 8)], dtype)
    need(x.is_float)
    weights = g.weight([filters, channels, 3, 3], dtype, (9 * channels) ** -0.5)
    g.op("Conv", x, weights, pads=[g.choice([0, 1, 1])] * 4)


def _rule_names(seed: int) -> list[str]:
    """One graph in fifty is of an old opset, in which most rules would write nothing valid."""
    if seed % 50 == 49:
        return [*OLD_RULES, "conv", "matmul", "transpose"]
    return sorted(RULES.keys() - OLD_RULES)


def generate(seed: int, only: tuple[str, ...] = ()) -> Program:
    """Each graph favours a few of the rules, which repeats them and brings them together."""
    g = Draft(seed)
    (kind,), names = g.choices([*_STARTS], [*_STARTS.values()]), only or _rule_names(seed)
    rules = [RULES[name] for name in names]
    favour = lambda name: g.choice([0.2, 0.2, 1, 5]) * (5 if name in _SUITED.get(kind, ()) else 1)
    weights = [RULES[name].weight * favour(name) for name in names]
    dtype = np.dtype(g.choices([*_TYPES], [*_TYPES.values()])[0])
    if set(names) & set(OLD_RULES):
        g.opset, dtype = OLD_OPSET, np.dtype(np.float32)
    elif dtype.name == "bfloat16":
        g.opset = 23  # before 22, few operators take it
    if g.has_outliers and not only and g.chance(0.4):
        with g.attempt():
            _filter_raster(g, dtype)
    while not g.pool:
        with g.attempt():
            make = g.weight if g.chance(0.12) else g.fresh  # a constant is folded
            g.pool.append(make(_first_shape(g, kind), dtype))
    latest, steps = g.pool[-1], g.randint(2, 10)
    if g.nodes:  # a raster's layers are the slowest to compile
        steps = 1 + steps % 2
    for _ in range(_TRIES):
        with g.attempt():
            source = latest if g.chance(0.8) else g.choice(g.pool)
            latest = g.choices(rules, weights)[0].grow(g, source)
            steps -= 1
        if steps == 0:
            break
    if not g.nodes:
        g.op("Identity", latest)
    used = {name for node in g.nodes for name in reads(node)}
    exposed = g.choice([0, 0, 0.1, 0.3])
    made = [name for node in g.nodes for name in node.output]
    outputs = [name for name in made if name not in used or g.chance(exposed)]
    return Program(g.nodes, outputs, g.values, g.opset)
