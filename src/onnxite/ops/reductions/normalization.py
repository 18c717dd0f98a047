"""Softmax and the normalizations."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import DType, as_dtype, float32, float64
from onnxite.graph import Tensor, compute, elementwise, operate, require, require_broadcasts
from onnxite.ops.movement.reshaping import view, viewed
from onnxite.ops.reductions.reduction import average, reduce
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.axes import clamped_integer
from onnxite.ops.support.operands import converted, normalize_axis, require_shape, widened
from onnxite.symbolic import Expr

_SHORT_REACH = 64  # LRN cuts a longer window down to the channels that there are


def _trailing_axes(x: Tensor, first: int) -> list[int]:
    return list(range(normalize_axis(first, x.rank), x.rank))


def _log_softmax(x: Tensor, axes: list[int]) -> Tensor:
    shifted = x - reduce(x, "max", axes)
    # The largest term is 1. Summed apart from it, the others are not lost to rounding.
    ones = elementwise(lambda v: sym.cast(sym.equal(v, 0), v.dtype), shifted)
    others = elementwise(lambda v: sym.select(sym.equal(v, 0), 0, sym.apply("exp", v)), shifted)
    return shifted - operate("log1p", reduce(others, "add", axes) + (reduce(ones, "add", axes) - 1))


def _softmax(x: Tensor, axes: list[int]) -> Tensor:
    exponentials = operate("exp", x - reduce(x, "max", axes))
    return exponentials * (1 / reduce(exponentials, "add", axes))


@onnx_op("Softmax", since=13)
@widened
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return _softmax(x, [normalize_axis(axis, x.rank)])


@onnx_op("Softmax")
@widened
def _softmax_of_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
    return _softmax(x, _trailing_axes(x, axis))


@onnx_op("LogSoftmax", since=13)
@widened
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return _log_softmax(x, [normalize_axis(axis, x.rank)])


@onnx_op("LogSoftmax")
@widened
def _log_softmax_of_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
    return _log_softmax(x, _trailing_axes(x, axis))


def _stash(stash_type: int) -> DType:
    stash = as_dtype(stash_type) if stash_type else float32
    require(stash.is_float, f"stash_type is {stash}, not a floating-point type")
    return stash


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """`x` in the type that statistics are taken in: what was asked for, but never a narrow one."""
    return converted(x, float64 if float64 in (x.dtype, _stash(stash_type)) else float32)


def _inverse_root(x: Tensor, epsilon: float) -> Tensor:
    return 1 / operate("sqrt", x + epsilon)


def _standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1, its mean, and the inverse of its standard deviation."""
    mean = average(x, axes)
    centred = x - mean
    inverse = _inverse_root(average(centred * centred, axes), epsilon)
    return centred * inverse, mean, inverse


def _scale_and_shift(x: Tensor, scale: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    require_broadcasts(scale, x.shape, x)
    y = x * converted(scale, x.dtype)
    if bias is not None:
        require_broadcasts(bias, x.shape, x)
        y = y + converted(bias, x.dtype)
    return converted(y, dtype)


@onnx_op("LayerNormalization")  # ONNX Runtime's optimizer writes it in older opsets too
def layer_norm_with_statistics(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int = 17,
    declared_types: Sequence[int] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean, and the inverse of the standard deviation.

    Open in the spec: `stash_type` is the least precision; float64 is never narrowed. If it is 0,
    the statistics have the type that the model declares, or else float32. Before opset 17, the
    result has the type of the scale.
    """
    stash_type = stash_type or max(declared_types[1:], default=0)
    y, mean, inverse = _standardize(_stashed(x, stash_type), _trailing_axes(x, axis), epsilon)
    mean, inverse = (converted(value, _stash(stash_type)) for value in (mean, inverse))
    return _scale_and_shift(y, scale, bias, (scale if opset < 17 else x).dtype), mean, inverse


def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    """Standardize over `axis` and all later axes, then scale and shift."""
    return layer_norm_with_statistics(x, scale, bias, axis=axis, epsilon=epsilon)[0]


@onnx_op("RMSNormalization", since=23)
@onnx_op("SimplifiedLayerNormalization")  # ONNX Runtime's name, in the default domain
def rms_norm(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    declared_types: Sequence[int] = (),
) -> tuple[Tensor, Tensor]:
    """The result, and the inverse of the root mean square."""
    stash_type = stash_type or max(declared_types[1:], default=0)
    wide = _stashed(x, stash_type)
    inverse = _inverse_root(average(wide * wide, _trailing_axes(x, axis)), epsilon)
    y = _scale_and_shift(wide * inverse, scale, None, scale.dtype)
    return y, converted(inverse, _stash(stash_type))


def _per_channel(values: Tensor, x: Tensor, axes: int = 1) -> Tensor:
    """Values for the `axes` axes of `x` after the batch, shaped to broadcast against it."""
    wanted = x.shape[1 : 1 + axes]
    fits = values.rank == len(wanted) and sym.all_of(map(sym.equal, values.shape, wanted))
    require(fits, "expected one value for each channel", values, x)
    return compute((*wanted, *[1] * (x.rank - 1 - axes)), lambda *at: values[at[:axes]])


@onnx_op("BatchNormalization", since=7)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
    spatial: bool = True,
    opset: int = 15,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    """The result; in training also the running mean and variance, and then the batch's own.

    Open in the spec: before opset 14, the last output is the inverse standard deviation.
    """
    require(x.rank >= 1, "expected a batch axis", x)
    wide = converted(x if x.rank > 1 else view(x, (*x.shape, 1)), x.dtype.wide)
    kept = 1 if spatial else wide.rank - 1

    def aligned(values: Tensor) -> Tensor:
        return _per_channel(converted(values, wide.dtype), wide, kept)

    if not (training_mode or (opset < 14 and outputs > 1)):
        factor = aligned(scale) * _inverse_root(aligned(variance), epsilon)
        y = wide * factor + (aligned(bias) - aligned(mean) * factor)
        return (converted(view(y, x.shape), x.dtype),)

    axes = [0, *range(1 + kept, wide.rank)]
    y, own_mean, inverse = _standardize(wide, axes, epsilon)
    own_variance = average((wide - own_mean) * (wide - own_mean), axes)
    statistics = (
        aligned(mean) * momentum + own_mean * (1 - momentum),
        aligned(variance) * momentum + own_variance * (1 - momentum),
        own_mean,
        inverse,
    )
    y = view(_scale_and_shift(y, aligned(scale), aligned(bias), x.dtype), x.shape)
    return y, *[converted(view(values, mean.shape), mean.dtype) for values in statistics]


def _standardized_groups(x: Tensor, groups: int, epsilon: float) -> Tensor:
    """Each channel's moments come first, which suits any order of the channels in memory."""
    spatial, shape = range(2, x.rank), (x.shape[0], groups, x.shape[1] // groups)
    means = average(x, spatial)
    centred = x - means
    own, spreads = view(means, shape), view(average(centred * centred, spatial), shape)
    mean = average(own, [2])
    inverse = _inverse_root(average(spreads + (own - mean) * (own - mean), [2]), epsilon)
    return (x - _for_each_channel(mean, x)) * _for_each_channel(inverse, x)


def _for_each_channel(values: Tensor, x: Tensor) -> Tensor:
    """From [batch, group, 1], to broadcast against x."""
    each, ones = x.shape[1] // values.shape[1], [1] * (x.rank - 2)
    element = lambda n, c, *_: values[n if values.shape[0] != 1 else 0, c // each, 0]
    return compute([values.shape[0], x.shape[1], *ones], element)


@onnx_op("InstanceNormalization", since=6)
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require(x.rank >= 2, "expected batch and channel axes", x)
    image, groups = viewed(x), x.shape[1]
    is_group_norm = (  # as PyTorch exports it
        image is not x
        and x.rank == 3 <= image.rank
        and image.shape[0] == x.shape[0]
        and isinstance(groups, int)
        and groups > 0
        and image.shape[1] % groups == 0
    )
    if not is_group_norm:
        y, _, _ = _standardize(converted(x, x.dtype.wide), range(2, x.rank), epsilon)
        return _scale_and_shift(y, _per_channel(scale, x), _per_channel(bias, x), x.dtype)
    assert isinstance(groups, int)
    y = _standardized_groups(converted(image, x.dtype.wide), groups, epsilon)
    gain, shift = (
        _for_each_channel(view(_per_channel(z, x), (1, groups, 1)), y) for z in (scale, bias)
    )
    return view(_scale_and_shift(y, gain, shift, x.dtype), x.shape)


@onnx_op("GroupNormalization", since=18)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int = 21,
) -> Tensor:
    """Scale and bias have a value for each channel; before opset 21, for each group."""
    fits = x.rank >= 2 and num_groups > 0 and sym.equal(x.shape[1] % num_groups, 0)
    require(fits, f"the channels do not fit {num_groups} group(s)", x)
    y = _standardized_groups(_stashed(x, stash_type), num_groups, epsilon)
    if opset >= 21:
        return _scale_and_shift(y, _per_channel(scale, y), _per_channel(bias, y), x.dtype)
    for values in (scale, bias):
        require_shape(values, "a scale or bias for each group", num_groups)
    gain, shift = (_for_each_channel(view(z, (1, num_groups, 1)), y) for z in (scale, bias))
    return _scale_and_shift(y, gain, shift, x.dtype)


@onnx_op("MeanVarianceNormalization", since=9)
@widened
def mean_variance_norm(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    chosen = sorted({normalize_axis(axis, x.rank) for axis in axes or range(x.rank)})
    centred = x - average(x, chosen)
    return centred / (operate("sqrt", average(centred * centred, chosen)) + epsilon)


@onnx_op("MeanVarianceNormalization")
@widened
def _early_mean_variance_norm(
    x: Tensor, *, across_channels: bool = False, normalize_variance: bool = True
) -> Tensor:
    require(x.rank == 4, "expected a batch of images", x)
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    return mean_variance_norm(x, axes=axes) if normalize_variance else x - average(x, axes)


@onnx_op("LpNormalization")
@widened
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    """A slice of zeros stays zeros."""
    require(p in (1, 2), f"p is {p}, not 1 or 2")
    axes = [normalize_axis(axis, x.rank)]

    def unless_zero(value: Expr) -> Expr:
        return sym.select(sym.equal(value, 0), 1, value)

    # Dividing by the largest magnitude first keeps the powers from overflowing or vanishing.
    finite = lambda value: sym.select(value < math.inf, unless_zero(value), 1)
    y = x / elementwise(finite, reduce(operate("abs", x), "max", axes))
    powers = reduce(operate("abs", y) if p == 1 else y * y, "add", axes)
    return y / elementwise(unless_zero, powers if p == 1 else operate("sqrt", powers))


@onnx_op("LRN")
@widened
def lrn(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(x.rank >= 2 and size > 0, "expected a channel axis and a positive size", x)

    before, after = (
        reach if reach <= _SHORT_REACH else sym.minimum(clamped_integer(reach), x.shape[1])
        for reach in ((size - 1) // 2, size // 2)
    )

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        def square(k: Expr) -> Expr:
            channel = c + k - before
            value = sym.branch(sym.within(channel, x.shape[1]), x[n, channel, *at], 0)
            return value * value

        base = sym.reduce("add", [before + 1 + after], square) * (alpha / size) + bias
        if beta == 0.75:  # by far the commonest, and two roots cost less than a power
            root = sym.apply("sqrt", base)
            return x[n, c, *at] / (root * sym.apply("sqrt", root))
        return x[n, c, *at] / sym.apply("pow", base, beta)

    return compute(x.shape, element)
