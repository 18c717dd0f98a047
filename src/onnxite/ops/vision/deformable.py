"""Operators that read a feature map between its cells."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial

from onnxite import symbolic as sym
from onnxite.dtypes import int64
from onnxite.graph import Tensor, compute, require
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.limits import limit_cases
from onnxite.ops.support.operands import require_all, require_shape, widened
from onnxite.ops.vision.convolution import add_bias, filter_groups, kernel_of
from onnxite.ops.vision.windows import sliding_windows
from onnxite.symbolic import Dim, Expr, as_index

_MOST_SAMPLES = 2.0**15  # along one side of a bin


def _whole(coordinate: Expr, size: Dim) -> Expr:
    """The cell at or before a coordinate. One far outside, or NaN, is still safe to count from."""
    bounded = sym.minimum(coordinate, sym.cast(size + 1, coordinate.dtype))
    return as_index(sym.cast(sym.apply("floor", sym.select(bounded > -2, bounded, -2)), int64))


@onnx_op("DeformConv", since=19)
@widened
def deform_conv(
    x: Tensor,
    weights: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] | None = None,
) -> Tensor:
    kernel = kernel_of(x, weights, kernel_shape)
    filters, depth = filter_groups(x, weights, group)
    (batch, channels), extents = x.shape[:2], x.shape[2:]
    fits = offset_group > 0 and sym.equal(channels % offset_group, 0)
    require(fits, f"the channels do not fit {offset_group} offset group(s)", x)
    windows = sliding_windows(
        x, kernel, strides=strides, dilations=dilations, pads=pads, may_overhang=True
    )
    limit_cases(2 ** len(windows), "cells around each point")
    positions, taps = [w.positions for w in windows], sym.product(kernel)
    require_shape(offset, "offset", batch, offset_group * taps * len(kernel), *positions)
    require_shape(mask, "mask", batch, offset_group * taps, *positions)

    def sample(n: Expr, c: Expr, tap: Expr, *at: Expr) -> Expr:
        point = c // (channels // offset_group) * taps + tap
        sides = []
        for axis, (w, k) in enumerate(zip(windows, sym.unravel(tap, kernel), strict=True)):
            regular = sym.cast(w.source(at[axis], k) - w.before, x.dtype)
            coordinate = regular + offset[n, point * len(kernel) + axis, *at]
            low, fraction = _whole(coordinate, w.size), coordinate - sym.apply("floor", coordinate)
            sides.append([(low, 1 - fraction), (low + 1, fraction)])
        terms = []
        for corner in itertools.product(*sides):
            cell, shares = zip(*corner, strict=True)
            inside = sym.all_of(map(sym.within, cell, extents))
            terms.append(sym.branch(inside, x[n, c, *cell] * math.prod(shares), 0))
        total = sym.fold("add", terms)
        return total if mask is None else total * mask[n, point, *at]

    samples = compute((batch, channels, taps, *positions), sample)

    def element(n: Expr, f: Expr, *at: Expr) -> Expr:
        first = f // (filters // group) * depth

        def term(*k: Expr) -> Expr:
            *tap, c = k
            return samples[n, first + c, sym.ravel(tap, kernel), *at] * weights[f, c, *tap]

        return sym.reduce("add", [*kernel, depth], term)

    return add_bias(compute((batch, filters, *positions), element), bias)


def _neighbours(coordinate: Expr, size: Dim) -> tuple[Expr, list[tuple[Expr, Expr]]]:
    """Whether a coordinate is within a cell of the map; the two cells around it, with weights."""
    end = sym.cast(size, coordinate.dtype)
    near = (coordinate >= -1) & (coordinate <= end) & (size > 0)
    clamped = sym.clamp(coordinate, 0, end - 1)
    low = sym.clamp(_whole(clamped, size), 0, size - 1)
    fraction = clamped - sym.cast(low, coordinate.dtype)
    return near, [(low, 1 - fraction), (sym.minimum(low + 1, size - 1), fraction)]


@onnx_op("RoiAlign", since=10)
@widened
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str | None = None,
    opset: int = 22,
) -> Tensor:
    """Each row of rois is (x1, y1, x2, y2).

    Open in the spec: mode `max` takes the largest of a sample's four weighted cells, not their sum.
    """
    transformation = coordinate_transformation_mode or "output_" * (opset < 16) + "half_pixel"
    known = transformation in ("half_pixel", "output_half_pixel")
    require(known, f"coordinate_transformation_mode {transformation!r} is unknown")
    require(mode.lower() in ("avg", "max"), f"mode is {mode!r}, not avg or max")
    require(x.rank == 4, "expected [batch, channels, height, width]", x)
    require(rois.rank == 2 and sym.equal(rois.shape[1], 4), "expected [regions, 4]", rois)
    require_shape(batch_indices, "batch_indices", rois.shape[0])
    inside = lambda n: sym.within(as_index(n), x.shape[0])
    require_all(batch_indices, inside, "a region's batch index is out of range", x)
    bins, shifted = (output_height, output_width), transformation == "half_pixel"
    require(min(bins) > 0 and sampling_ratio >= 0, "an output size or sampling_ratio is too small")
    require(sampling_ratio <= _MOST_SAMPLES, f"sampling_ratio is above {_MOST_SAMPLES:,.0f}")

    def corner(r: Expr, column: Dim) -> Expr:
        return rois[r, column] * spatial_scale - 0.5 * shifted

    def bin_size(r: Expr, axis: Expr) -> Expr:
        extent = corner(r, 3 - axis) - corner(r, 1 - axis)
        count = sym.cast(sym.pick(axis, bins), x.dtype)
        return (extent if shifted else sym.maximum(extent, 1)) / count

    sizes = compute((rois.shape[0], 2), bin_size)
    if not sampling_ratio:
        require_all(sizes, lambda size: ~(size > _MOST_SAMPLES), "a region is too large")

    def samples(r: Expr, axis: int) -> Dim:
        adaptive = sym.apply("ceil", sym.select(sizes[r, axis] > 0, sizes[r, axis], 0))
        return sampling_ratio or as_index(sym.cast(adaptive, int64))

    def element(r: Expr, c: Expr, *at: Expr) -> Expr:
        counts = [samples(r, axis) for axis in range(2)]
        combiner: sym.Combiner = "add" if mode.lower() == "avg" else "max"

        def side(axis: int, k: Expr) -> tuple[Expr, list[tuple[Expr, Expr]]]:
            size, real = sizes[r, axis], partial(sym.cast, dtype=x.dtype)
            inner = (real(k) + 0.5) * size / real(counts[axis])
            return _neighbours(
                corner(r, 1 - axis) + real(at[axis]) * size + inner, x.shape[2 + axis]
            )

        def sample(i: Expr, j: Expr) -> Expr:
            (in_rows, rows), (in_columns, columns) = side(0, i), side(1, j)
            cells = [a * b * x[batch_indices[r], c, h, w] for h, a in rows for w, b in columns]
            return sym.branch(in_rows & in_columns, sym.fold(combiner, cells), 0)

        total, count = sym.reduce(combiner, counts, sample), sym.product(counts)
        value = total / sym.cast(count, x.dtype) if combiner == "add" else total
        return sym.select(count > 0, value, 0)

    return compute((rois.shape[0], x.shape[1], *bins), element)
