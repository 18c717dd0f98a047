"""Transposed convolution, as ordinary convolutions whose results interleave.

Tap `k` of input `i` lands on `i * stride + k * dilation`. So only every `period`-th tap reaches a
given output, and the outputs that share those taps are a *phase*. No zero is ever inserted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, require
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.limits import limit_cases
from onnxite.ops.support.operands import widened
from onnxite.ops.vision.convolution import add_bias, kernel_of
from onnxite.ops.vision.windows import Window, padded, source_positions, window_attributes
from onnxite.symbolic import Dim, Expr, as_dim


@dataclass(frozen=True)
class _Phases:
    """Consecutive phases that have equally many taps."""

    first: int
    count: Dim
    taps: Dim


@dataclass(frozen=True)
class _Axis:
    size: Dim  # of the input
    kernel: Dim
    stride: int
    dilation: int
    cropped: Dim  # from the start of the full result
    length: Dim  # of the output

    @property
    def spacing(self) -> int:
        """The distance between outputs that any tap can reach."""
        return math.gcd(self.stride, self.dilation)

    @property
    def period(self) -> int:
        return self.stride // self.spacing

    @property
    def step(self) -> int:
        """How far apart the inputs of a phase's taps lie."""
        return self.dilation // self.spacing

    @property
    def origin(self) -> Dim:
        """The first position, within a phase, that the output needs."""
        return self.cropped // self.stride - (self.period - 1) * self.step // self.period

    def groups(self) -> list[_Phases]:
        """Padding the shorter phases with zero weights would waste work and spread infinities."""
        if not isinstance(self.kernel, int):
            limit_cases(self.period, "phases")
            taps = [sym.ceil_div(self.kernel - i, self.period) for i in range(self.period)]
            return [_Phases(i, 1, n) for i, n in enumerate(taps)]
        short, longer = divmod(self.kernel, self.period)
        both = _Phases(0, longer, short + 1), _Phases(longer, self.period - longer, short)
        return [group for group in both if group.count and group.taps]

    def window(self, phases: _Phases) -> Window:
        positions = as_dim(sym.ceil_div(self.cropped + self.length, self.stride) - self.origin)
        before = as_dim((phases.taps - 1) * self.step - self.origin)
        return Window(self.size, phases.taps, 1, self.step, before, 0, positions)

    def locate(self, index: Expr) -> tuple[Expr, Expr, Expr]:
        """An output's position within its phase, that phase, and whether taps can reach it."""
        full = index + self.cropped
        phase = full // self.spacing * pow(self.step, -1, self.period) % self.period
        position = full // self.stride - phase * self.step // self.period - self.origin
        return position, phase, sym.equal(full % self.spacing, 0)


def _convolve_phases(
    x: Tensor, weights: Tensor, group: int, axes: Sequence[_Axis], phases: Sequence[_Phases]
) -> Tensor:
    """[batch, filter, position..., phase...]"""
    windows = [axis.window(some) for axis, some in zip(axes, phases, strict=True)]
    source = padded(x, windows, 0)
    depth, width = weights.shape[0] // group, weights.shape[1]

    def element(n: Expr, f: Expr, *rest: Expr) -> Expr:
        at, phase = rest[: len(axes)], rest[len(axes) :]

        def term(*k: Expr) -> Expr:
            taps, c = k[:-1], f // width * depth + k[-1]
            flipped = [
                (some.taps - 1 - tap) * axis.period + some.first + p
                for axis, some, tap, p in zip(axes, phases, taps, phase, strict=True)
            ]
            return (
                source[n, c, *source_positions(windows, at, taps)] * weights[c, f % width, *flipped]
            )

        return sym.reduce("add", [*[some.taps for some in phases], depth], term)

    positions, counts = [w.positions for w in windows], [some.count for some in phases]
    return compute((x.shape[0], width * group, *positions, *counts), element)


def _interleave(
    parts: dict[tuple[_Phases, ...], Tensor], axes: Sequence[_Axis], bias: Tensor | None
) -> Tensor:
    def element(n: Expr, f: Expr, *at: Expr) -> Expr:
        positions, phase, reached = zip(*map(_Axis.locate, axes, at), strict=True)
        value: sym.Scalar = 0 if bias is None else bias[f]
        for phases, part in parts.items():
            own = [p - some.first for p, some in zip(phase, phases, strict=True)]
            inside = [sym.within(p, some.count) for p, some in zip(own, phases, strict=True)]
            value = sym.branch(sym.all_of([*reached, *inside]), part[n, f, *positions, *own], value)
        return sym.as_expr(value)

    leading = next(iter(parts.values())).shape[:2]
    return compute((*leading, *[axis.length for axis in axes]), element)


@onnx_op("ConvTranspose")
@widened
def conv_transpose(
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
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
) -> Tensor:
    """x is [batch, channels, ...]; weights is [channels, filters / group, ...].

    Open in the spec: an output longer than the taps reach is extended at its end.
    """
    kernel, rank = kernel_of(x, weights, kernel_shape), x.rank - 2
    fits = group > 0 and sym.equal(x.shape[1], weights.shape[0]) & sym.equal(x.shape[1] % group, 0)
    require(fits, f"the channels do not fit {group} group(s)", x, weights)
    strides, dilations, pads = window_attributes(x, kernel, strides, dilations, pads, auto_pad)
    extra = output_padding or [0] * rank
    require(len(extra) == rank and min(extra) >= 0, f"output_padding is {extra}", x)
    require(len(output_shape or ()) in (0, rank, x.rank), f"output_shape is {output_shape}", x)
    axes = []
    for i, size in enumerate(x.shape[2:]):
        full = (size - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1 + extra[i]
        cropped: Dim = pads[i]
        length = full - pads[i] - pads[rank + i]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[i - rank] if output_shape else size * strides[i]
            cropped = as_dim((sym.maximum(full - length, 0) + (auto_pad != "SAME_UPPER")) // 2)
        require(length > 0, "nothing of the result is left after its padding", x)
        axes.append(_Axis(size, kernel[i], strides[i], dilations[i], cropped, as_dim(length)))
    groups = [axis.groups() for axis in axes]
    limit_cases(math.prod(map(len, groups)), "phases")
    parts = {
        phases: add_bias(_convolve_phases(x, weights, group, axes, phases), bias)
        for phases in itertools.product(*groups)
    }
    return _interleave(parts, axes, bias)
