"""The domain `com.microsoft.nchwc`, which ONNX Runtime's optimizer writes for convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxite import symbolic as sym
from onnxite.dtypes import float32
from onnxite.errors import UnsupportedError
from onnxite.graph import Tensor, compute, constant, require
from onnxite.graph.tensor import stored
from onnxite.ops.microsoft import BLOCKED_DOMAIN
from onnxite.ops.microsoft.blocked_layout import blocked, count_blocks, plain
from onnxite.ops.microsoft.fused import fused_conv
from onnxite.ops.movement.reshaping import transpose, view
from onnxite.ops.registry import onnx_op
from onnxite.ops.vision.pooling import (
    global_average_pool,
    global_max_pool,
    max_pool,
    mean_of_windows,
)
from onnxite.ops.vision.resize import resize


def _require_images(x: Tensor) -> None:
    require(x.rank == 4 and x.dtype is float32, "expected float32 of rank 4", x)


def _plain_filters(weights: Tensor, block: int, depth_block: int) -> Tensor:
    filters, depth, *window = weights.shape
    outer = count_blocks(filters, block, weights), count_blocks(depth, depth_block, weights)
    split = view(weights, [*outer, *window, depth_block, block])
    order = [0, 5, 1, 4, 2, 3]
    if split.constant is not None:  # Winograd's method wants the filters as they are stored
        return view(stored(split.constant.transpose(order)), weights.shape)
    return view(transpose(split, order), weights.shape)


@onnx_op("ReorderInput", domain=BLOCKED_DOMAIN)
def reorder_input(x: Tensor, *, channels_last: bool = False, channel_block: int) -> Tensor:
    """Open in the spec: a block has 8 channels or 16, as on the machine that saved the model.
    Where the model's channel counts and weights do not show which, it is ONNX Runtime's on the
    target: 8 on x86-64 without AVX-512, and otherwise 16.
    """
    _require_images(x)
    source = transpose(x, [0, 3, 1, 2]) if channels_last else x
    batch, channels, *sides = source.shape
    padded = compute(
        [batch, sym.ceil_div(channels, channel_block) * channel_block, *sides],
        lambda n, c, *at: sym.branch(c < channels, source[n, c, *at], 0),
    )
    return blocked(padded, channel_block)


@onnx_op("ReorderOutput", domain=BLOCKED_DOMAIN)
def reorder_output(
    x: Tensor, *, channels: int = 0, channels_last: bool = False, channel_block: int
) -> Tensor:
    source = plain(x, channel_block)
    fits = channels > 0 and sym.within(sym.as_index(x.shape[1] - channels), channel_block)
    require(fits, f"{channels} channels in blocks of {channel_block} do not fit", x)
    y = compute([x.shape[0], channels, *x.shape[2:]], lambda *at: source[at])
    return transpose(y, [0, 2, 3, 1]) if channels_last else y


@onnx_op("Conv", domain=BLOCKED_DOMAIN)
def blocked_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    group: int = 1,
    channel_block: int,
    **attributes: Any,
) -> Tensor:
    """Open in the spec: filters of fewer channels than a block are stored as OIHWBo, and read a
    plain input unless they are depthwise. Others are stored as OIHWBiBo.
    """
    _require_images(x)
    _require_images(weights)
    filters, depth = weights.shape[:2]
    if not isinstance(filters, int) or not isinstance(depth, int):
        raise UnsupportedError(f"the channels of {weights} must be known at compile time")
    require(group > 0, "group must be positive")
    is_deep, is_depthwise = depth >= channel_block, (filters, depth) == (group, 1)
    if not is_depthwise:
        count_blocks(filters // group, channel_block, weights)
    y = fused_conv(
        plain(x, channel_block) if is_deep or is_depthwise else x,
        _plain_filters(weights, channel_block, channel_block if is_deep else 1),
        bias,
        None if residual is None else plain(residual, channel_block),
        group=group,
        **attributes,
    )
    return blocked(y, channel_block)


@onnx_op("MaxPool", domain=BLOCKED_DOMAIN)
def blocked_max_pool(
    x: Tensor, *, storage_order: int = 0, channel_block: int, **window: Any
) -> Tensor:
    return blocked(max_pool(plain(x, channel_block), **window), channel_block)


@onnx_op("AveragePool", domain=BLOCKED_DOMAIN)
def blocked_average_pool(x: Tensor, *, channel_block: int, **window: Any) -> Tensor:
    """Open in the spec: `count_include_pad` also counts what hangs past the padding."""
    y = mean_of_windows(plain(x, channel_block), overhang_is_padding=True, **window)
    return blocked(y, channel_block)


@onnx_op("GlobalMaxPool", domain=BLOCKED_DOMAIN)
def blocked_global_max_pool(x: Tensor, *, channel_block: int) -> Tensor:
    return blocked(global_max_pool(plain(x, channel_block)), channel_block)


@onnx_op("GlobalAveragePool", domain=BLOCKED_DOMAIN)
def blocked_global_average_pool(x: Tensor, *, channel_block: int) -> Tensor:
    return blocked(global_average_pool(plain(x, channel_block)), channel_block)


@onnx_op("Upsample", domain=BLOCKED_DOMAIN)
def blocked_upsample(
    x: Tensor,
    *,
    scales: Sequence[int],
    mode: str = "nearest",
    coordinate_transformation_mode: str = "asymmetric",
    channel_block: int,
) -> Tensor:
    fits = len(scales) == 4 and scales[0] == scales[1] == 1 and min(scales) > 0
    require(fits, f"scales is {scales}, not 1, 1 and two positive numbers")
    transform = coordinate_transformation_mode
    is_linear = mode == "linear" and transform in ("align_corners", "half_pixel")
    is_known = is_linear or (mode in ("nearest", "linear") and transform == "asymmetric")
    require(is_known, f"mode {mode!r} does not go with {transform!r} coordinates")
    source = plain(x, channel_block)
    batch, channels, height, width = x.shape
    shape = [batch, channels, height * scales[2], width * scales[3]]
    if mode == "nearest":
        y = compute(shape, lambda n, c, i, j: source[n, c, i // scales[2], j // scales[3]])
    else:
        factors = constant(scales, float32)
        y = resize(source, None, factors, mode=mode, coordinate_transformation_mode=transform)
    return blocked(y, channel_block)
