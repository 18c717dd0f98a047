"""Sampling a map at given coordinates, and summing patches back into one."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.graph import Tensor, bind, compute, require, same
from onnxite.ops.movement.padding import mirrored
from onnxite.ops.movement.reshaping import require_countable
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.limits import limit_cases
from onnxite.ops.support.operands import Integers, converted, integers, truncated_index, widened
from onnxite.ops.vision.interpolation import as_float, cubic, from_float, linear
from onnxite.symbolic import Dim, Expr, as_index, product, ravel

_RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}
_FARTHEST = 2.0**40  # beyond any map, yet an exact integer


def _sample_tables(
    grid: Tensor, component: int, size: Dim, radius: int, padding: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """Along one axis, each tap's position (-1 if it is padding) and weight: [tap, *points]."""
    extent = sym.cast(size, grid.dtype)

    def coordinate(at: Sequence[Expr]) -> Expr:
        unit = grid[*at, component] + 1
        value = unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2
        value = sym.clamp(value, -_FARTHEST, _FARTHEST)
        return sym.clamp(value, 0, extent - 1) if padding == "border" and radius < 2 else value

    def position(tap: Expr, *at: Expr) -> Expr:
        whole = truncated_index(sym.apply("floor" if radius else "round", coordinate(at)))
        place = whole + 1 - radius + tap if radius else whole
        if padding == "zeros":
            return sym.select(sym.within(place, size), place, -1)
        if padding == "border":
            return sym.clamp(place, 0, size - 1)
        if align_corners:
            return mirrored(place, size)
        turned = place % (2 * size)
        return sym.minimum(turned, 2 * size - 1 - turned)

    def weight(tap: Expr, *at: Expr) -> Expr:
        fraction = coordinate(at) - sym.apply("floor", coordinate(at))
        return (linear if radius == 1 else cubic)(sym.cast(tap + 1 - radius, grid.dtype) - fraction)

    shape = (max(2 * radius, 1), *grid.shape[:-1])
    return compute(shape, position), compute(shape, weight)


@onnx_op("GridSample", since=16)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Open in the spec: `cubic` pads each of its taps, not the coordinate, as PyTorch does."""
    require(mode in _RADII, f"mode {mode!r} is unknown")
    require(padding_mode in ("zeros", "border", "reflection"), f"{padding_mode!r} is unknown")
    fits = x.rank == grid.rank > 2 and sym.equal(grid.shape[-1], x.rank - 2)
    require(fits, "the grid needs one coordinate for each spatial axis", x, grid)
    batch = same(x.shape[0], grid.shape[0], "the batch sizes differ", x, grid)
    shape, sizes, radius = (batch, x.shape[1], *grid.shape[1:-1]), x.shape[2:], _RADII[mode]
    limit_cases((2 * radius) ** len(sizes), "cells around each point")
    if padding_mode != "zeros":
        can_read = (as_index(product(sizes)) > 0) | sym.equal(product(shape), 0)
        require(can_read, "the map is empty", x)
    values, points = as_float(x) if radius else x, as_float(grid)
    tables = [
        _sample_tables(points, len(sizes) - 1 - axis, size, radius, padding_mode, align_corners)
        for axis, size in enumerate(sizes)
    ]

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        def sample(places: list[Expr]) -> Expr:
            if len(places) == len(sizes):
                inside = padding_mode != "zeros" or sym.all_of(place >= 0 for place in places)
                return sym.branch(inside, values[n, c, *places], 0)
            positions, weights = tables[len(places)]
            taps = [
                sample([*places, as_index(positions[t, n, *at])]) for t in range(2 * radius or 1)
            ]
            if not radius:
                return taps[0]
            terms = [v * sym.cast(weights[t, n, *at], v.dtype) for t, v in enumerate(taps)]
            return sym.fold("add", terms)

        return sample([])

    return from_float(compute(shape, element), x.dtype) if radius else compute(shape, element)


@onnx_op("AffineGrid", since=20)
@widened
def affine_grid(theta: Tensor, size: Integers, *, align_corners: bool = False) -> Tensor:
    """Open in the spec: with `align_corners`, an axis of size 1 lies at -1."""
    dims = [bind(dim) for dim in integers(size)]
    require(len(dims) in (4, 5), "size must have 4 or 5 values")
    sizes, rank = dims[2:], len(dims) - 2
    fits = theta.rank == 3 and sym.all_of(map(sym.equal, theta.shape, (dims[0], rank, rank + 1)))
    require(fits, f"expected [batch, {rank}, {rank + 1}]", theta)

    def centre(i: Expr, count: Dim) -> Expr:
        top, bottom = (2 * i, sym.maximum(count - 1, 1)) if align_corners else (2 * i + 1, count)
        return sym.cast(top, theta.dtype) / sym.cast(bottom, theta.dtype) - 1

    def element(n: Expr, *at: Expr) -> Expr:
        point = list(map(centre, at, sizes))[::-1]
        terms = [theta[n, at[-1], j] * value for j, value in enumerate(point)]
        return sym.fold("add", terms) + theta[n, at[-1], rank]

    return compute((theta.shape[0], *sizes, rank), element)


@onnx_op("Col2Im", since=18)
def col2im(
    x: Tensor,
    image_shape: Integers,
    block_shape: Integers,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    image = [bind(size, x) for size in integers(image_shape)]
    block = [bind(size, x, likely=3) for size in integers(block_shape)]
    rank = len(image)
    gaps, steps, margins = dilations or [1] * rank, strides or [1] * rank, pads or [0] * 2 * rank
    require(x.rank == 3, "expected [batch, channels * block, blocks]", x)
    require({len(block), len(gaps), len(steps), len(margins) / 2} == {rank}, "the ranks differ")
    require(min(*gaps, *steps, 1) > 0, "strides and dilations must be positive")
    require_countable([*image, *block], x)
    spans = [
        as_index(size + margins[i] + margins[rank + i] - gaps[i] * (block[i] - 1) - 1)
        for i, size in enumerate(image)
    ]
    counts, cells = (
        [span // step + 1 for span, step in zip(spans, steps, strict=True)],
        product(block),
    )
    require(sym.all_of(span >= 0 for span in spans), "the block is larger than the image", x)
    require(sym.equal(product(counts), x.shape[2]), "the number of blocks is wrong", x)
    require((as_index(cells) > 0) & sym.equal(x.shape[1] % cells, 0), "blocks are incomplete", x)
    wide = converted(x, x.dtype.wide)

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        def term(*tap: Expr) -> Expr:
            starts = [at[i] + margins[i] - tap[i] * gaps[i] for i in range(rank)]
            which = [start // step for start, step in zip(starts, steps, strict=True)]
            aligned = sym.all_of(sym.equal(starts[i] % steps[i], 0) for i in range(rank))
            covers = aligned & sym.all_of(map(sym.within, which, counts))
            return sym.branch(
                covers, wide[n, c * cells + ravel(tap, block), ravel(which, counts)], 0
            )

        return sym.cast(sym.reduce("add", block, term), x.dtype)

    return compute((x.shape[0], x.shape[1] // cells, *image), element)
