"""Convolution."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, require
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import widened
from onnxite.ops.vision.windows import padded, sliding_windows, source_positions
from onnxite.symbolic import Dim, Expr


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Add one value to each channel."""
    if bias is None:
        return y
    fits = bias.rank == 1 and sym.equal(bias.shape[0], y.shape[1])
    require(fits, "expected one bias for each output channel", bias, y)
    return compute(y.shape, lambda *at: y[at] + bias[at[1]])


def kernel_of(x: Tensor, weights: Tensor, kernel_shape: Sequence[int] | None) -> Sequence[Dim]:
    """The size of the window, which the attribute makes static where the weights do not."""
    require(x.rank == weights.rank >= 3, "the ranks differ or are below 3", x, weights)
    kernel = weights.shape[2:]
    if not kernel_shape:
        return kernel
    fits = len(kernel_shape) == len(kernel) and sym.all_of(map(sym.equal, kernel, kernel_shape))
    require(fits, f"kernel_shape is {kernel_shape}", weights)
    return kernel_shape


def filter_groups(x: Tensor, weights: Tensor, group: int) -> tuple[Dim, Dim]:
    """The number of filters, and of the channels that each one reads."""
    filters, depth = weights.shape[:2]
    fits = group > 0 and sym.equal(x.shape[1], depth * group) & sym.equal(filters % group, 0)
    require(fits, f"the channels do not fit {group} group(s)", x, weights)
    return filters, depth


@onnx_op("Conv")
@widened
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Sequence[int] | None = None,
) -> Tensor:
    """x is [batch, channels, ...]; weights is [filters, channels / group, ...].

    Open in the spec: where the stride outruns the kernel, `SAME_UPPER` and `SAME_LOWER` pad by
    nothing. ONNX Runtime pads by a negative amount, which shifts the windows.
    """
    kernel = kernel_of(x, weights, kernel_shape)
    filters, depth = filter_groups(x, weights, group)
    windows = sliding_windows(
        x, kernel, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad
    )
    source = padded(x, windows, 0)

    def element(n: Expr, f: Expr, *at: Expr) -> Expr:
        first = f // (filters // group) * depth

        def term(*k: Expr) -> Expr:
            *taps, c = k
            return source[n, first + c, *source_positions(windows, at, taps)] * weights[f, c, *taps]

        return sym.reduce("add", [*kernel, depth], term)

    y = compute((x.shape[0], filters, *[w.positions for w in windows]), element)
    return add_bias(y, bias)
