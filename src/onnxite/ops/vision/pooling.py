"""Pooling over sliding windows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnxite import symbolic as sym
from onnxite.graph import Tensor, bind, compute, operate, require
from onnxite.ops.movement.reshaping import require_countable, view
from onnxite.ops.movement.scatter import scatter_elements
from onnxite.ops.reductions.reduction import average, reduce
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.axes import replaced
from onnxite.ops.support.operands import Integers, integers, require_all, require_shape, widened
from onnxite.ops.vision.windows import (
    Window,
    padded,
    require_cells,
    sliding_windows,
    source_positions,
    window_attributes,
)
from onnxite.symbolic import Combiner, Dim, Expr

_MOST_REPEATED_READS = 16  # of each element, beyond which one axis is pooled at a time


def _over_window(
    combiner: Combiner, windows: Sequence[Window], at: Sequence[Expr], term: Callable[..., Expr]
) -> Expr:
    """`term` of each position in one window, counted from the start of the padding, combined."""
    firsts, counts = zip(*map(Window.taps_to_visit, windows, at), strict=True)

    def visit(*steps: Expr) -> Expr:
        taps = [first + step for first, step in zip(firsts, steps, strict=True)]
        return term(*source_positions(windows, at, taps))

    return sym.reduce(combiner, counts, visit)


def pool(x: Tensor, windows: Sequence[Window], combiner: Combiner) -> Tensor:
    """Each window's elements combined. Padding takes no part."""
    taps, steps = sym.product(w.kernel for w in windows), math.prod(w.stride for w in windows)
    if sym.estimate(taps) <= _MOST_REPEATED_READS * steps:
        return _pool_at_once(x, windows, combiner)
    for axis, window in enumerate(windows):  # windows that overlap much share their parts
        still = [Window(n, 1, 1, 1, 0, 0, n) for n in x.shape[2:]]
        x = _pool_at_once(x, replaced(still, axis, window), combiner)
    return x


def _pool_at_once(x: Tensor, windows: Sequence[Window], combiner: Combiner) -> Tensor:
    source = padded(x, windows, sym.identity(combiner, x.dtype))

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        return _over_window(combiner, windows, at, lambda *place: source[n, c, *place])

    return compute((*x.shape[:2], *[w.positions for w in windows]), element)


def _pool_windows(x: Tensor, kernel_shape: Sequence[int], **attributes: Any) -> list[Window]:
    return sliding_windows(x, kernel_shape, may_overhang=True, **attributes)


def mean_of_windows(
    x: Tensor,
    kernel_shape: Sequence[int],
    *,
    count_include_pad: bool = False,
    overhang_is_padding: bool,
    **attributes: Any,
) -> Tensor:
    """The overhang is the part of a window that lies past the end of the padding."""
    windows = _pool_windows(x, kernel_shape, **attributes)
    total = pool(x, windows, "add")

    def counted(w: Window, position: Expr) -> Dim:
        if not count_include_pad:
            return w.taps_within(position, w.before, w.before + w.size)[1]
        if overhang_is_padding:
            return w.kernel
        return w.taps_within(position, 0, w.before + w.size + w.after)[1]

    def element(*at: Expr) -> Expr:
        count = sym.product(map(counted, windows, at[2:]))
        return total[at] / sym.cast(sym.maximum(count, 1), x.dtype)

    return compute(total.shape, element)


@onnx_op("AveragePool", since=19)
@widened
def average_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """The mean of each window. What hangs past the padding is never counted."""
    return mean_of_windows(
        x,
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        overhang_is_padding=False,
    )


@onnx_op("AveragePool")
@widened
def _average_pool_before_19(x: Tensor, *, ceil_mode: bool = False, **attributes: Any) -> Tensor:
    """Open in the spec: before opset 19 and without `ceil_mode`, `count_include_pad` also counts
    the part of a window that hangs past the padding.
    """
    return mean_of_windows(x, ceil_mode=ceil_mode, overhang_is_padding=not ceil_mode, **attributes)


def _first_maximum(
    x: Tensor, largest: Tensor, windows: Sequence[Window], by_column: bool
) -> Tensor:
    """Where in the flattened `x` each window first holds its maximum; -1 if it is all padding."""
    extents, area = x.shape[2:], sym.product(x.shape[2:])

    def first(n: Expr, c: Expr, *at: Expr) -> Expr:
        def candidate(*padded_place: Expr) -> Expr:
            place = [i - w.before for w, i in zip(windows, padded_place, strict=True)]
            value = x[n, c, *place]
            wins = sym.equal(value, largest[n, c, *at]) | sym.is_nan(value)
            position = sym.select(wins, sym.ravel(place, extents), area)
            return sym.branch(sym.all_of(map(sym.within, place, extents)), position, area)

        return _over_window("min", windows, at, candidate)

    found = compute(largest.shape, first)

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        position = offset = sym.as_index(found[n, c, *at])
        if by_column:
            offset = sym.ravel(sym.unravel(position, extents)[::-1], extents[::-1])
        return sym.select(position < area, (n * x.shape[1] + c) * area + offset, -1)

    return compute(largest.shape, element)


@onnx_op("MaxPool")
def _max_pool_with_indices(
    x: Tensor,
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    storage_order: int = 0,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    """Open in the spec: of equal maxima the first is indexed. A NaN is the maximum."""
    require(storage_order in (0, 1), f"storage_order is {storage_order}, not 0 or 1")
    windows = _pool_windows(
        x,
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )
    y = pool(x, windows, "max")
    return (y,) if outputs == 1 else (y, _first_maximum(x, y, windows, storage_order == 1))


def max_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window. Padding never wins."""
    return _max_pool_with_indices(
        x,
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )[0]


@onnx_op("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Integers | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> Tensor:
    """Open in the spec: indices count within `output_shape`, if given. Of repeats the last wins."""
    strides, _, pads = window_attributes(x, kernel_shape, strides, None, pads, "NOTSET")
    require_shape(indices, "I", *x.shape)
    if output_shape is None:
        rank = len(kernel_shape)
        grown = [
            (size - 1) * strides[i] + kernel_shape[i] - pads[i] - pads[rank + i]
            for i, size in enumerate(x.shape[2:])
        ]
        left = sym.all_of(size > 0 for size in grown)
        require(left, "nothing of the result is left after its padding", x)
        output_shape = [*x.shape[:2], *grown]
    shape = [bind(dim, x) for dim in integers(output_shape)]
    require(len(shape) == x.rank, "output_shape has the wrong length", x)
    require_countable(shape)
    size = sym.product(shape)
    require_all(indices, lambda i: sym.within(sym.as_index(i), size), "an index is out of range")
    zeros = compute([size], lambda _: sym.const(0, x.dtype))
    return view(scatter_elements(zeros, view(indices, [x.size]), view(x, [x.size])), shape)


def _lp(x: Tensor, p: float, total: Callable[[Tensor], Tensor]) -> Tensor:
    """The p-norm, where `total` takes the sums."""
    require(p > 0, "p must be positive")
    if p == 1:
        return total(operate("abs", x))
    if p == 2:
        return operate("sqrt", total(x * x))
    return operate("pow", total(operate("pow", operate("abs", x), p)), 1 / p)


@onnx_op("LpPool")
@widened
def lp_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    *,
    p: float = 2,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
) -> Tensor:
    windows = _pool_windows(
        x,
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )
    return _lp(x, p, lambda powers: pool(powers, windows, "add"))


def _spatial_axes(x: Tensor) -> range:
    require(x.rank >= 2, "expected batch and channel axes", x)
    require_cells(x)
    return range(2, x.rank)


@onnx_op("GlobalAveragePool")
@widened
def global_average_pool(x: Tensor) -> Tensor:
    return average(x, _spatial_axes(x))


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce(x, "max", _spatial_axes(x))


@onnx_op("GlobalLpPool")
@widened
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return _lp(x, p, lambda powers: reduce(powers, "add", _spatial_axes(x)))
