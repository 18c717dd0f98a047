"""The arithmetic of sliding windows, which convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, require
from onnxite.symbolic import Dim, Expr, Scalar, as_dim, ceil_div

_SHORT_PADDING = 4096  # up to this, a window of fixed length is worth its idle steps
_SHORT_WINDOW = 32  # likewise


class Window(NamedTuple):
    """How a window slides along one axis."""

    size: Dim  # of the input, without padding
    kernel: Dim
    stride: int
    dilation: int
    before: Dim
    after: Dim
    positions: Dim  # the size of the output

    def source(self, position: Expr, tap: Dim) -> Expr:
        """Where a tap falls, counted from the start of the padding."""
        return position * self.stride + tap * self.dilation

    def taps_within(self, position: Expr, start: Dim, stop: Dim) -> tuple[Expr, Expr]:
        """The first tap in `start:stop`, counted from the start of the padding; and how many."""
        origin = position * self.stride
        first = sym.maximum(ceil_div(start - origin, self.dilation), 0)
        last = sym.minimum(ceil_div(stop - origin, self.dilation), self.kernel)
        return first, sym.maximum(last - first, 0)

    def taps_to_visit(self, position: Expr) -> tuple[Dim, Dim]:
        """The first, and how many: all of them, unless many lie outside the input."""
        if sym.estimate(self.before + self.after) > _SHORT_PADDING:
            return self.taps_within(position, self.before, self.before + self.size)
        reach = ceil_div(self.before + self.size, self.dilation)  # of the first window
        is_short = sym.estimate(self.kernel) <= _SHORT_WINDOW and not isinstance(reach, int)
        return 0, self.kernel if is_short else as_dim(sym.minimum(self.kernel, reach))


def window_attributes(
    x: Tensor,
    kernel: Sequence[Dim],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """The strides, dilations and explicit pads, checked and with their defaults."""
    rank = x.rank - 2
    require(rank >= 1 and len(kernel) == rank, f"a {len(kernel)}-D window does not fit", x)
    require(sym.all_of(taps > 0 for taps in kernel), "the window is empty")
    modes = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    known = auto_pad in modes or not auto_pad  # some exporters leave it empty
    require(known, f"auto_pad is {auto_pad!r}, not one of {', '.join(modes)}")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    fits = (len(strides), len(dilations), len(pads)) == (rank, rank, 2 * rank)
    require(fits, "strides, dilations or pads have the wrong length", x)
    require(min(*strides, *dilations) > 0, "strides and dilations must be positive")
    require(min(pads) >= 0, "pads must not be negative")
    # Beyond this, the arithmetic of positions could overflow.
    require(max(*strides, *dilations, *pads) < 2**31, "a stride, dilation or pad is too large")
    return strides, dilations, pads


def require_cells(x: Tensor) -> None:
    """Require something to pool in each image, if there are any."""
    filled = sym.all_of(size > 0 for size in x.shape[2:])
    require(filled | sym.equal(x.shape[0], 0), "a spatial axis is empty", x)


def _truncated_positions(size: Dim, needed: Dim, stride: int) -> Dim:
    """`(size - needed) / stride + 1`, where the division rounds toward zero as in C.

    So a window that overhangs by less than a stride still has one position. Each formula is the
    simplest that is right for every `size` from 1, since all later shapes are built on it.
    """
    fitting = (size - needed) // stride + 1
    if stride == 1 or sym.apply("le", needed, 1) is sym.TRUE:
        return fitting
    if sym.apply("le", needed, stride) is sym.TRUE:
        return sym.maximum(fitting, 1)
    return sym.maximum(fitting, sym.minimum(ceil_div(size - needed, stride) + 1, 1))


def sliding_windows(
    x: Tensor,
    kernel: Sequence[Dim],
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    may_overhang: bool = False,
) -> list[Window]:
    """A window for each axis of `x` after batch and channel, from ONNX's attributes.

    A window that is larger than the padded input is an error, unless it `may_overhang`.
    """
    strides, dilations, pads = window_attributes(x, kernel, strides, dilations, pads, auto_pad)
    if may_overhang:
        require_cells(x)
    windows = []
    for i, (size, taps) in enumerate(zip(x.shape[2:], kernel, strict=True)):
        stride, span = strides[i], (taps - 1) * dilations[i] + 1
        before: Dim = pads[i]
        after: Dim = pads[len(kernel) + i]
        if auto_pad.startswith("SAME"):
            positions = ceil_div(size, stride)
            total = sym.maximum((positions - 1) * stride + span - size, 0)
            before = as_dim((total + (auto_pad == "SAME_LOWER")) // 2)
            after = as_dim(total - before)
        elif ceil_mode and auto_pad != "VALID":
            # A window that would start in the end padding is dropped.
            positions = ceil_div(size + before + after - span, stride) + 1
            positions = sym.minimum(positions, ceil_div(size + before, stride))
        elif may_overhang:
            positions = _truncated_positions(size, span - before - after, stride)
        else:
            positions = (size + before + after - span) // stride + 1
        fewest = 0 if may_overhang else 1
        require(positions >= fewest, "the window is larger than the padded input", x)
        windows.append(Window(size, taps, stride, dilations[i], before, after, as_dim(positions)))
    return windows


def padded(x: Tensor, windows: Sequence[Window], fill: Scalar) -> Tensor:
    """Just what the windows reach: `x`, with `fill` around it."""
    reach = [
        sym.maximum((w.positions - 1) * w.stride + (w.kernel - 1) * w.dilation + 1, 0)
        for w in windows
    ]

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        source = [i - w.before for i, w in zip(at, windows, strict=True)]
        inside = sym.all_of(sym.within(i, w.size) for i, w in zip(source, windows, strict=True))
        return sym.branch(inside, x[n, c, *source], fill)

    if all(
        w.before == 0 and w.after == 0 and sym.apply("le", n, w.size) is sym.TRUE
        for w, n in zip(windows, reach, strict=True)
    ):
        return x
    return compute((*x.shape[:2], *reach), element)


def source_positions(
    windows: Sequence[Window], at: Sequence[Expr], taps: Sequence[Expr]
) -> list[Expr]:
    return [w.source(i, k) for w, i, k in zip(windows, at, taps, strict=True)]
