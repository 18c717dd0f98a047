"""Operators that move elements, and the shape arithmetic that exporters put around them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from fuzz.judge import need
from fuzz.program import RUNS, Draft, Value, as_dim, sizes
from fuzz.rules.registry import divisor, fixed, least, rule, shape_tensor, some_axes

_END = 2**63 - 1


@rule(5)
def transpose(g: Draft, x: Value) -> Value:
    need(x.rank > 1)
    return g.op("Transpose", x, perm=g.sample(range(x.rank), x.rank))


@rule(5)
def reshape(g: Draft, x: Value) -> Value:
    """Merge neighbouring axes, and split static ones."""
    need(x.rank > 0)
    groups: list[list[int]] = []
    for axis in range(x.rank):
        groups += [[*groups.pop(), axis]] if groups and g.chance(0.35) else [[axis]]
    parts: list[int | list[int]] = []
    for group in groups:
        dims = [x.shape[axis] for axis in group]
        if all(isinstance(dim, int) for dim in dims):
            total = int(np.prod(dims))
            inner = divisor(g, total) if total and g.chance(0.5) else 0
            parts += [total // inner, inner] if inner else [total]
        else:
            parts.append(group)
    need(len(parts) <= 6)
    if g.chance(0.2):
        g.shuffle(parts)
    has_minus = g.flag() and all(a.size for a in x.arrays)
    if has_minus:
        parts[g.randrange(len(parts))] = -1
    static = [part for part in parts if isinstance(part, int)]
    target = g.operand(static) if len(static) == len(parts) else shape_tensor(g, x, parts)
    return g.op("Reshape", x, target, allowzero=int(not has_minus))


@rule(0.5)
def open_rank(g: Draft, x: Value) -> Value:
    """Ranks that only a run settles, though they are the same in each."""
    ones = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    if ones and g.flag():
        axes = [g.choice(ones) - x.rank * g.flag() for _ in range(g.randint(2, 3))]
        return g.op("Squeeze", x, g.input([axes]))
    need(0 < x.rank < 4)
    depth = g.randint(1, x.rank)
    indices = _indices(g, [g.dim(9), depth], min(map(least, x.shape[:depth])))
    kept = g.op("Compress", indices, g.input([[True] * depth], bool), axis=1)
    return g.op("GatherND", x, g.op("Cast", kept, to=np_dtype_to_tensor_dtype(np.dtype("i8"))))


@rule(2)
def change_rank(g: Draft, x: Value) -> Value:
    ones = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    if ones and g.flag():
        return g.op("Squeeze", x, g.constant(g.sample(ones, g.randint(1, len(ones)))))
    if x.rank < 5 and g.chance(0.7):
        return g.op("Unsqueeze", x, g.constant([g.axis(x.rank + 1)]))
    return g.op("Flatten", x, axis=g.randint(-x.rank, x.rank))


@rule(4)
def slice_(g: Draft, x: Value) -> Value:
    axes = some_axes(g, x.rank)[: g.choice([1, 1, 2, 3])]
    starts, ends, steps = [], [], []
    for axis in axes:
        n, step = max(sizes(x.shape[axis])), g.choice([1, 1, 1, 1, 2, 2, 3, 5, -1, -1, -2])
        low = g.choice([0, 0, 1, g.randint(0, n // 2), -g.randint(1, n + 2)])
        high = g.choice([_END, -1, n, g.randint(n // 2, n + 2)])
        starts.append(low if step > 0 else high)
        ends.append(high if step > 0 else g.choice([low, -_END]))
        steps.append(step)
    return g.op("Slice", x, g.operand(starts), g.operand(ends), g.constant(axes), g.operand(steps))


@rule(5)
def concat(g: Draft, x: Value) -> Value:
    axis = g.choice([g.axis(x.rank), -1, min(1, x.rank - 1)])
    rest = lambda y: [d for i, d in enumerate(y.shape) if i != axis % x.rank]
    fitting = [y for y in g.pool if (y.rank, y.dtype) == (x.rank, x.dtype) and rest(y) == rest(x)]
    parts = [x]
    for _ in range(g.choice([0, 1, 1, 1, 2, 2, 4])):
        shape = x.shape
        shape[axis] = g.dim(20)
        part = g.choice(fitting) if fitting and g.chance(0.6) else g.like(shape, x.dtype)
        parts.append(g.op("Abs", part) if x.is_float and g.chance(0.3) else part)
    g.shuffle(parts)
    return g.op("Concat", *parts, axis=axis)


@rule()
def concat_with_empty(g: Draft, x: Value) -> Value:
    """In the runs where a part has length 0, its other dimensions are anything."""
    need(x.rank > 1 and all(a.size for a in x.arrays))
    axis = g.axis(x.rank) % x.rank

    def part_for(whole: Sequence[int]) -> list[int]:
        if g.flag():
            return [0 if i == axis else g.randint(0, 9) for i in range(x.rank)]
        return [g.randint(1, 9) if i == axis else n for i, n in enumerate(whole)]

    shapes = [part_for(a.shape) for a in x.arrays]
    if not g.is_symbolic:
        shapes = shapes[:1] * len(shapes)
    part = g.fresh([as_dim(each) for each in zip(*shapes, strict=True)], x.dtype)
    if g.chance(0.3):  # then its length depends on data
        keep = g.input([np.ones(a.shape[axis], bool) for a in part.arrays], bool)
        part = g.op("Compress", part, keep, axis=axis)
    parts = [x, g.op("Abs", part) if x.is_float and g.flag() else part]
    g.shuffle(parts)
    return g.op("Concat", *parts, axis=axis)


@rule(2)
def split(g: Draft, x: Value) -> Value:
    axis, count = g.axis(x.rank), g.randint(2, 3)
    if g.flag():
        need(least(x.shape[axis]) >= 2 * count)
        return g.choice(g.ops("Split", count, x, axis=axis, num_outputs=count))
    n = fixed(x.shape[axis])
    cuts = np.diff([0, *sorted(g.randint(0, n) for _ in range(count - 1)), n])
    return g.choice(g.ops("Split", count, x, g.operand(cuts), axis=axis))


@rule(4)
def pad(g: Draft, x: Value) -> Value:
    need(x.rank > 0)
    mode = g.choice(["constant"] * 4 + ["reflect", "edge", "wrap"])
    need(mode == "constant" or all(a.size for a in x.arrays))
    spatial = x.rank > 2 and g.flag()

    def width(axis: int) -> int:
        room = least(x.shape[axis])
        if (spatial and axis < 2) or g.chance(0.3):
            return 0
        if mode == "constant":
            return -1 if room > 2 and g.chance(0.1) else g.choice([1, 1, 2, 3, 9])
        return g.randint(0, min(room - 1, 3))

    pads = g.operand([width(axis) for _ in range(2) for axis in range(x.rank)])
    fill = g.operand(g.choice([0, 1]), x.dtype) if mode == "constant" and g.flag() else None
    return g.op("Pad", x, pads, fill, mode=mode)


@rule(2)
def repeat(g: Draft, x: Value) -> Value:
    if g.flag():
        need(x.rank > 0)
        return g.op("Tile", x, g.operand([g.choice([1, 1, 2, 3]) for _ in range(x.rank)]))
    shape = [g.size(9) if dim == 1 else 1 for dim in [1] * (x.rank < 5) * g.flag() + x.shape]
    return g.op("Expand", x, g.operand(shape))


def _indices(g: Draft, shape: list, limit: int | tuple[int, ...]) -> Value:
    need(least(limit) > 0)
    dtype = g.choice([np.int64, np.int32])
    if all(isinstance(dim, int) for dim in shape) and g.flag():
        return g.constant(g.rng.integers(-least(limit), least(limit), shape), dtype)
    runs = zip(range(RUNS), sizes(limit), strict=True)
    return g.input(
        [g.rng.integers(-n, n, [sizes(d)[run] for d in shape]) for run, n in runs], dtype
    )


@rule(3)
def gather(g: Draft, x: Value) -> Value:
    axis, shape = g.axis(x.rank), x.shape
    if g.chance(0.7):
        picks = [g.dim(12) for _ in range(g.randrange(3 if x.rank < 5 else 2))]
        return g.op("Gather", x, _indices(g, picks, shape[axis]), axis=axis)
    if g.flag():
        shape[axis] = g.dim(12)
        return g.op("GatherElements", x, _indices(g, shape, x.shape[axis]), axis=axis)
    depth = g.randint(1, x.rank)
    indices = _indices(g, [g.dim(9), depth], min(map(least, shape[:depth])))
    return g.op("GatherND", x, g.op("Cast", indices, to=np_dtype_to_tensor_dtype(np.dtype("i8"))))


@rule()
def scatter(g: Draft, x: Value) -> Value:
    axis, shape = g.axis(x.rank), x.shape
    need(x.dtype != bool)
    if g.flag():
        shape[axis] = g.dim(6)
        indices, reduction = _indices(g, shape, x.shape[axis]), g.choice(["add", "max", "min"])
        updates = g.like(shape, x.dtype)
        return g.op("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)
    rows = g.sample(range(least(shape[0])), min(least(shape[0]), 3))
    need(rows)
    updates = g.like([len(rows), *shape[1:]], x.dtype)
    return g.op("ScatterND", x, g.operand([[row] for row in rows]), updates)


@rule()
def blocks(g: Draft, x: Value) -> Value:
    need(x.rank == 4)
    size, mode = g.randint(2, 3), g.choice(["DCR", "CRD"])
    if g.flag():
        return g.op("SpaceToDepth", g.op("Tile", x, g.constant([1, 1, size, size])), blocksize=size)
    deep = g.op("Pad", x, g.constant([0] * 5 + [-fixed(x.shape[1]) % size**2, 0, 0]))
    return g.op("DepthToSpace", deep, blocksize=size, mode=mode)


@rule()
def triangle(g: Draft, x: Value) -> Value:
    return g.op("Trilu", x, g.operand(g.randint(-3, 3)), upper=g.flag())


@rule(2)
def size_arithmetic(g: Draft, x: Value) -> Value:
    """Integer formulas in a dimension, as a slice's bound or the length of a ramp."""
    axis = g.axis(x.rank)
    n = g.op("Gather", g.op("Shape", x), g.constant([axis]))
    bound = n
    for _ in range(g.randint(1, 3)):
        op = g.choice(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
        other = g.constant([g.choice([1, 2, 2, 3, 4, 7, -2, -3])])
        bound = g.op(op, bound, n if op not in ("Div", "Mod") and g.chance(0.25) else other)
    if g.flag():
        ends = [g.constant([0]), bound] if g.flag() else [bound, g.constant([_END])]
        return g.op("Slice", x, *ends, g.constant([axis]))
    scalar = lambda v: g.op("Squeeze", v, g.constant([0]))
    ramp = g.op("Range", scalar(bound), scalar(g.op("Add", bound, n)), g.constant(1))
    ramp = g.op("Cast", ramp, to=np_dtype_to_tensor_dtype(x.dtype))
    trailing = list(range(1, x.rank - axis % x.rank))
    return g.op("Add", x, g.op("Unsqueeze", ramp, g.constant(trailing)) if trailing else ramp)


@rule()
def compact(g: Draft, x: Value) -> Value:
    """Sizes that depend on data."""
    axis = g.axis(x.rank)
    keep = g.fresh([x.shape[axis]], bool)
    if g.flag():
        return g.op("Compress", x, keep, axis=axis)
    return g.op("Gather", x, g.op("Squeeze", g.op("NonZero", keep), g.constant([0])), axis=axis)
