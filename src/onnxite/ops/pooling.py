"""Pooling over sliding windows."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, require
from onnxite.ops.operands import widened
from onnxite.ops.reduction import reduce_mean
from onnxite.ops.registry import onnx_op
from onnxite.ops.windows import Window, padded, sliding_windows, sources
from onnxite.symbolic import Combiner, Expr


def pool(x: Tensor, windows: Sequence[Window], combiner: Combiner) -> Tensor:
    """Each window's elements combined. Padding takes no part."""
    source = padded(x, windows, sym.identity(combiner, x.dtype))

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        kernel = [w.kernel for w in windows]
        return sym.reduce(combiner, kernel, lambda *k: source[n, c, *sources(windows, at, k)])

    return compute((*x.shape[:2], *[w.positions for w in windows]), element)


@onnx_op("AveragePool")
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
    """The mean of each window. What `ceil_mode` lets hang past the padding is never counted."""
    windows = sliding_windows(
        x,
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )
    total = pool(x, windows, "add")

    def counted(w: Window, position: Expr) -> Expr:
        if count_include_pad:
            return w.taps_within(position, 0, w.before + w.size + w.after)
        return w.taps_within(position, w.before, w.before + w.size)

    def element(*at: Expr) -> Expr:
        count = sym.product(map(counted, windows, at[2:]))
        return total[at] / sym.cast(sym.maximum(count, 1), x.dtype)

    return compute(total.shape, element)


@onnx_op("MaxPool")
def max_pool(
    x: Tensor,
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    storage_order: int = 0,
) -> Tensor:
    windows = sliding_windows(
        x,
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
    )
    return pool(x, windows, "max")


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    require(x.rank >= 2, "expected batch and channel axes", x)
    return reduce_mean(x, range(2, x.rank), noop_with_empty_axes=True)
