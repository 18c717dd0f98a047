"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxite import symbolic as sym
from onnxite.graph import Tensor, bind, compute, require
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.axes import Axes, clamped_integer
from onnxite.ops.support.operands import Integers, Number, integers, scalar
from onnxite.symbolic import Dim, Expr, as_index


def mirrored(position: Expr, size: Dim) -> Expr:
    """Any position, reflected about the first and last elements until it lies between them."""
    last = as_index(size) - 1
    turned = position % (2 * last)
    return sym.minimum(turned, 2 * last - turned)


_FOLDS: dict[str, Callable[[Expr, Dim], Expr]] = {
    "edge": lambda position, size: sym.clamp(position, 0, size - 1),
    "reflect": mirrored,
    "wrap": lambda position, size: position % size,
}


def _shifted(x: Tensor, shape: Sequence[Dim], before: Sequence[Expr], fill: Expr) -> Tensor:
    def element(*at: Expr) -> Expr:
        source = [i - gap for i, gap in zip(at, before, strict=True)]
        return sym.branch(sym.all_of(map(sym.within, source, x.shape)), x[source], fill)

    return compute(shape, element)


@onnx_op("Pad", since=2)
def pad(
    x: Tensor,
    pads: Integers,
    value: Number | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    """`pads` lists what to add before each axis, then what to add after. A negative pad removes.

    Open in the spec: negative pads are applied first, so `edge`, `reflect` and `wrap` see only
    what is left.
    """
    require(mode == "constant" or mode in _FOLDS, f"mode {mode!r} is unknown")
    amounts, chosen = [clamped_integer(amount) for amount in integers(pads)], Axes(axes, x.rank)
    half = len(amounts) // 2
    before = [as_index(n) for n in chosen.spread(amounts[:half], 0, "the first half of pads")]
    after = [as_index(n) for n in chosen.spread(amounts[half:], 0, "the second half of pads")]
    shape = [bind(n + a + b, x, likely=n) for n, a, b in zip(x.shape, before, after, strict=True)]
    if mode == "constant":
        omitted = value is None or (isinstance(value, Tensor) and value.size == 0)
        return _shifted(x, shape, before, scalar(0 if value is None or omitted else value, x.dtype))

    firsts = [sym.maximum(-gap, 0) for gap in before]
    kept = [
        n - first + sym.minimum(b, 0) for n, first, b in zip(x.shape, firsts, after, strict=True)
    ]
    is_empty = sym.any_of(sym.equal(n, 0) for n in shape)
    require(is_empty | sym.all_of(n > 0 for n in kept), f"mode {mode!r} has nothing to repeat", x)

    def source(axis: int) -> Callable[[Expr], Expr]:
        gap, first = before[axis], firsts[axis]
        if gap.hi <= 0 and after[axis].hi <= 0:
            return lambda i: i - gap
        fold = lambda i: first + _FOLDS[mode](i - gap - first, kept[axis])
        table = compute([shape[axis]], fold)  # so that no element pays for a division
        return lambda i: table[i]

    sources = [source(axis) for axis in range(x.rank)]
    return compute(shape, lambda *at: x[[of(i) for of, i in zip(sources, at, strict=True)]])


@onnx_op("CenterCropPad", since=18)
def center_crop_pad(x: Tensor, shape: Integers, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen, wanted = Axes(axes, x.rank), [bind(dim, x) for dim in integers(shape)]
    listed = chosen.spread([True] * len(wanted), False, "shape")
    sizes = chosen.spread(wanted, 0, "shape")
    dims = [
        as_index(new if flag else old)
        for flag, new, old in zip(listed, sizes, x.shape, strict=True)
    ]
    before = [
        sym.maximum(new - old, 0) // 2 - sym.maximum(old - new, 0) // 2
        for new, old in zip(dims, x.shape, strict=True)
    ]
    return _shifted(x, dims, before, sym.const(0, x.dtype))
