"""Operators that ONNX has withdrawn. ONNX Runtime runs them only in graphs of an old opset."""

from __future__ import annotations

from fuzz.judge import need
from fuzz.program import Draft, Value
from fuzz.rules.registry import fixed, least, rule

OLD_OPSET = 8
OLD_RULES = ("withdrawn_map", "withdrawn_on_images", "dynamic_slice")


@rule(6)
def withdrawn_map(g: Draft, x: Value) -> Value:
    names = {"Scale": ["scale"], "ThresholdedRelu": ["alpha"]}
    op = g.choice([*names, "Affine", "ScaledTanh", "ParametricSoftplus"])
    return g.op(op, x, **{name: g.uniform(-2, 2) for name in names.get(op, ["alpha", "beta"])})


@rule(12)
def withdrawn_on_images(g: Draft, x: Value) -> Value:
    need(x.rank == 4 and all(a.size for a in x.arrays))
    match g.randrange(3):
        case 0:
            bias = [g.uniform(-2, 2) for _ in range(fixed(x.shape[1]))]
            return g.op("ImageScaler", x, scale=g.uniform(-2, 2), bias=bias)
        case 1:
            options = {"across_channels": g.flag(), "normalize_variance": g.flag()}
            return g.op("MeanVarianceNormalization", x, **options)
    height, width = map(least, x.shape[2:])
    top, left = g.randrange(height), g.randrange(width)
    rows, columns = g.randint(1, height - top), g.randint(1, width - left)
    border = [left, top, width - left - columns, height - top - rows]
    return g.op("Crop", x, border=border, scale=[rows, columns] if g.flag() else None)


@rule(3)
def dynamic_slice(g: Draft, x: Value) -> Value:
    need(x.rank > 0)
    axes = g.sample(range(x.rank), g.randint(1, x.rank))
    starts, ends = ([g.randint(low, high) for _ in axes] for low, high in ((-9, 2), (-2, 50)))
    return g.op("DynamicSlice", x, g.operand(starts), g.operand(ends), g.constant(axes))
