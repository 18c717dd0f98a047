"""Resize and Upsample. Interpolation is separable, so it takes one axis at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from onnxite import symbolic as sym
from onnxite.dtypes import DType, float32, float64, string
from onnxite.graph import Tensor, bind, compute, constant, elementwise, require
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.axes import Axes, replaced
from onnxite.ops.support.operands import Integers, elements, integers, truncated_index
from onnxite.ops.vision.interpolation import as_float, cubic, from_float, linear
from onnxite.symbolic import Const, Dim, Expr, as_dim, as_index

_HALF_PIXEL = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_CROP = "tf_crop_and_resize"
_TRANSFORMS = (*_HALF_PIXEL, _CROP, "asymmetric", "align_corners", "tf_half_pixel_for_nn")
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")
_TIE = 1e-6  # this near to halfway is halfway, as in ONNX Runtime: scales such as 1.3 are inexact
_EXACT_DENOMINATOR = 256  # float32 computes with fractions of this exactly, so integers agree


@dataclass(frozen=True)
class _Mapping:
    """How the positions along one axis of the result map to those of the input."""

    old: Dim
    new: Dim
    scale: Expr  # float32
    transform: str
    roi: tuple[Expr, Expr]

    @property
    def unchanged(self) -> Expr:
        if self.transform == _CROP:
            whole = sym.equal(self.roi[0], 0) & sym.equal(self.roi[1], 1)
            return whole & sym.equal(self.old, self.new)
        return sym.equal(self.scale, 1) & sym.equal(self.old, self.new)

    def source(self, i: Expr, dtype: DType) -> Expr:
        x, old, new, scale = (sym.cast(v, dtype) for v in (i, self.old, self.new, self.scale))
        several = as_index(self.new) > 1
        if self.transform == "asymmetric":
            return x / scale
        if self.transform == "tf_half_pixel_for_nn":
            return (x + 0.5) / scale
        if self.transform == "align_corners":
            return sym.select(several, x * (old - 1) / (new - 1), 0)
        if self.transform == _CROP:
            start, end = (sym.cast(edge, dtype) for edge in self.roi)
            along = start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)
            return sym.select(several, along, 0.5 * (start + end) * (old - 1))
        centre = (x + 0.5) / scale - 0.5
        if self.transform == "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + centre
        return sym.select(several, centre, 0) if self.transform == "pytorch_half_pixel" else centre

    def inside(self, i: Expr) -> Expr:
        if self.transform != _CROP:
            return sym.TRUE
        source = self.source(i, float32)
        return (source >= 0) & (source <= sym.cast(self.old - 1, float32))

    def exact_source(self, i: Expr) -> tuple[Expr, int] | None:
        """The source position as a numerator and a denominator, where the scale is simple."""
        ratio = _simple_fraction(self.scale)
        if ratio is None:
            return None
        up, down = ratio.numerator, ratio.denominator
        if self.transform == "asymmetric":
            return i * down, up
        if self.transform == "tf_half_pixel_for_nn":
            return (2 * i + 1) * down, 2 * up
        if self.transform == "half_pixel" or (self.transform in _HALF_PIXEL and down == 1):
            return (2 * i + 1) * down - up, 2 * up
        return None

    def nearest(self, rounding: str) -> Callable[[Expr], Expr]:
        """The input position to copy for each position of the result."""

        def by_integers(i: Expr) -> Expr:
            exact = self.exact_source(i)
            assert exact is not None
            top, bottom = exact
            halves = {"floor": 0, "ceil": 2 * bottom - 1, "round_prefer_ceil": bottom}
            halves["simple"] = halves["ceil" if self.scale < 1 else "floor"]
            nearest = (2 * top + halves.get(rounding, bottom - 1)) // (2 * bottom)
            repeats = _whole_ratio(self.new, self.old)
            return (
                nearest
                if repeats and nearest == i // repeats
                else sym.clamp(nearest, 0, self.old - 1)
            )

        def by_floats(i: Expr) -> Expr:
            source = self.source(i, float32)
            below = sym.apply("floor", source)
            rest = source - below
            up = {"floor": sym.FALSE, "ceil": rest > 0, "round_prefer_ceil": rest >= 0.5 - _TIE}
            up["simple"] = up["ceil"] & (self.scale < 1)
            nearest = truncated_index(
                below + sym.cast(up.get(rounding, rest > 0.5 + _TIE), float32)
            )
            return sym.clamp(nearest, 0, self.old - 1)

        if self.unchanged is sym.TRUE:
            return lambda i: i
        if self.exact_source(as_index(0)) is not None:
            return by_integers
        table = compute([self.new], by_floats)
        return lambda i: as_index(table[i])


def _simple_fraction(scale: Expr) -> Fraction | None:
    if not isinstance(scale, Const) or not 0 < scale.value < 2**16:
        return None
    ratio = Fraction(scale.value)
    return ratio if _EXACT_DENOMINATOR % ratio.denominator == 0 else None


def _whole_ratio(a: Dim, b: Dim) -> int | None:
    quotient = as_dim(as_index(a) // b)
    return quotient if isinstance(quotient, int) and as_dim(quotient * b) == a else None


def _scale_between(old: Dim, new: Dim) -> Expr:
    if up := _whole_ratio(new, old):
        return sym.const(up, float32)
    if down := _whole_ratio(old, new):
        return sym.const(1 / down, float32)
    return sym.select(sym.equal(old, new), 1.0, sym.cast(new, float32) / sym.cast(old, float32))


def _scaled_size(old: Dim, scale: Expr, half: float = 0.0) -> Dim:
    if not half and (ratio := _simple_fraction(scale)):
        return as_dim(old * ratio.numerator // ratio.denominator)
    size = truncated_index(sym.cast(old, float32) * scale + half)
    return bind(sym.select(sym.equal(scale, 1), old, size), likely=old)


def _from_sizes(
    x: Tensor, sizes: Integers, axes: Axes, policy: str
) -> tuple[list[Dim], list[Expr]]:
    """The result's shape, and the scale of each axis."""
    require(policy in ("stretch", "not_larger", "not_smaller"), f"policy {policy!r} is unknown")
    wanted = [bind(size, x) for size in integers(sizes)]
    listed = [bool(flag) for flag in axes.spread([True] * len(wanted), False, "sizes")]
    given = zip(listed, axes.spread(wanted, 0, "sizes"), x.shape, strict=True)
    shape = [as_dim(new) if flag else old for flag, new, old in given]
    scales = list(map(_scale_between, x.shape, shape))
    if policy == "stretch" or not wanted:
        return shape, scales
    choose = sym.minimum if policy == "not_larger" else sym.maximum
    common = functools.reduce(choose, [s for s, flag in zip(scales, listed, strict=True) if flag])
    scales = [common if flag else sym.const(1, float32) for flag in listed]
    return [_scaled_size(old, s, 0.5) for old, s in zip(x.shape, scales, strict=True)], scales


def _interpolate(
    x: Tensor, axis: int, mapping: _Mapping, weight_at: Callable[[Expr], Expr], radius: int,
    antialias: bool, exclude_outside: bool,
) -> Tensor:  # fmt: skip
    """Resample one axis through tables of positions and weights, each [tap, position]."""
    old, new, dtype = mapping.old, mapping.new, x.dtype
    squeeze = sym.cast(sym.minimum(mapping.scale, 1) if antialias else 1.0, dtype)
    widest = truncated_index(sym.apply("ceil", radius / squeeze))
    reach = (
        bind(sym.select(sym.equal(new, 0), 1, widest), likely=2 * radius) if antialias else radius
    )
    taps = 2 * reach

    def position(tap: Expr, i: Expr) -> Expr:
        return truncated_index(sym.apply("floor", mapping.source(i, dtype))) + 1 - reach + tap

    def weight(tap: Expr, i: Expr) -> Expr:
        source = mapping.source(i, dtype)
        distance = sym.cast(tap + 1 - reach, dtype) - (source - sym.apply("floor", source))
        counts = sym.within(position(tap, i), old) if exclude_outside else sym.TRUE
        return sym.select(counts, weight_at(distance * squeeze), 0)

    positions = compute((taps, new), lambda tap, i: sym.clamp(position(tap, i), 0, old - 1))
    weights = compute((taps, new), weight)
    if antialias or exclude_outside:
        totals = compute([new], lambda i: sym.reduce("add", [taps], lambda tap: weights[tap, i]))
        weights = elementwise(lambda w, t: w / sym.select(sym.equal(t, 0), 1, t), weights, totals)

    def element(*at: Expr) -> Expr:
        i = at[axis]
        term = lambda tap: weights[tap, i] * x[replaced(at, axis, as_index(positions[tap, i]))]
        if isinstance(taps, int) and taps <= 4:
            total = sym.fold("add", [*map(term, range(taps))])
        else:
            total = sym.reduce("add", [taps], term)
        # An axis that turns out unchanged is copied: a weight of 0 would spread NaN along it.
        return sym.branch(mapping.unchanged, x[at], total)

    return compute(replaced(x.shape, axis, new), element)


def _is_given(operand: Tensor | None) -> bool:
    return operand is not None and operand.size != 0


@onnx_op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    antialias: bool = False,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    """Open in the spec: sizes and nearest positions are computed in float32, and `roi` does not
    change the size that `scales` gives, as in ONNX Runtime.
    Interpolated integers are rounded to nearest and saturate, as in ONNX's reference.
    """
    transform, chosen = coordinate_transformation_mode, Axes(axes, x.rank)
    require(mode in ("nearest", "linear", "cubic"), f"mode {mode!r} is unknown")
    require(transform in _TRANSFORMS, f"coordinate_transformation_mode {transform!r} is unknown")
    require(nearest_mode in _ROUNDINGS, f"nearest_mode {nearest_mode!r} is unknown")
    require(_is_given(scales) != _is_given(sizes), "expected either scales or sizes")
    if sizes is not None and _is_given(sizes):
        shape, factors = _from_sizes(x, sizes, chosen, keep_aspect_ratio_policy)
    else:
        assert scales is not None
        factors = chosen.spread([sym.cast(s, float32) for s in elements(scales)], 1.0, "scales")
        require(sym.all_of(s > 0 for s in factors), "a scale is not positive")
        shape = list(map(_scaled_size, x.shape, factors))
    starts, ends = ([sym.as_expr(edge, float64)] * x.rank for edge in (0, 1))
    if transform == _CROP and roi is not None and _is_given(roi):
        edges = [sym.cast(edge, float64) for edge in elements(roi)]
        starts = chosen.spread(edges[: len(edges) // 2], sym.const(0, float64), "half of roi")
        ends = chosen.spread(edges[len(edges) // 2 :], sym.const(1, float64), "half of roi")
    mappings = [
        _Mapping(old, new, scale, transform, (start, end))
        for old, new, scale, start, end in zip(x.shape, shape, factors, starts, ends, strict=True)
    ]
    for m in mappings:
        if _whole_ratio(m.new, m.old) is None:
            require((as_index(m.old) > 0) | sym.equal(m.new, 0), "an empty axis cannot grow", x)

    if mode == "nearest":
        sources = [m.nearest(nearest_mode) for m in mappings]
        y = compute(shape, lambda *at: x[[of(i) for of, i in zip(sources, at, strict=True)]])
    else:
        weight_at = linear if mode == "linear" else functools.partial(cubic, a=cubic_coeff_a)
        y = as_float(x)
        for axis in _cheapest_order(mappings):
            radius = 1 if mode == "linear" else 2
            y = _interpolate(y, axis, mappings[axis], weight_at, radius, antialias, exclude_outside)
        y = from_float(y, x.dtype)
    if transform != _CROP:
        return y
    outside = sym.const(0 if x.dtype is string else extrapolation_value, x.dtype)

    def inside(at: Sequence[Expr]) -> Expr:
        return sym.all_of(map(_Mapping.inside, mappings, at))

    return compute(y.shape, lambda *at: sym.select(inside(at), y[at], outside))


def _cheapest_order(mappings: Sequence[_Mapping]) -> list[int]:
    """The axes that change. The last needs gathers, so it goes where the tensor is smallest."""
    changed = [axis for axis, m in enumerate(mappings) if m.unchanged is not sym.TRUE]

    def shrinks(axis: int) -> bool:
        """An image of any size that is brought to a fixed one may be huge, so it counts."""
        old, new = mappings[axis].old, mappings[axis].new
        is_fitted = axis > 0 and isinstance(new, int) and not isinstance(old, int)
        return is_fitted or sym.estimate(new) < sym.estimate(old)

    return sorted(changed, key=lambda axis: (0, axis) if shrinks(axis) else (1, -axis))


@onnx_op("Upsample", since=7)
@onnx_op("Resize", since=10)
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    """Open in the spec: before opset 11 coordinates are `asymmetric`, and `nearest` rounds down
    along an axis that grows and up along one that shrinks.
    """
    factors = scales if isinstance(scales, Tensor) else constant(scales, float32)
    mode = "linear" if mode == "bilinear" else mode
    return resize(
        x,
        None,
        factors,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="simple",
    )
