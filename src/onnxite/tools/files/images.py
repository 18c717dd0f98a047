"""A picture, resized and scaled as the model's folder or the options say."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import InputError
from onnxite.runtime.signature import TensorInfo
from onnxite.tools.files.context import PREPROCESSOR, Context, library, settings

SUFFIXES = ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP"
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BILINEAR = 2  # as Pillow and the configurations number it
_LEAST_UNCROPPED = 384  # from this size up, `crop_pct` means to squash the picture

_SQUARING = "beit", "deit"  # for which one number is both sides, though a crop follows
# The processors of transformers whose pixels these steps have been seen to give.
_CHECKED = {
    *_SQUARING, "bit", "clip", "convnext", "detr", "dpt", "efficientnet", "levit", "mobilenetv1",
    "mobilenetv2", "mobilevit", "poolformer", "segformer", "siglip", "vit",
}  # fmt: skip

Size = tuple[int, int]  # the width first


def _is_channels_last(shape: Sequence[int | str]) -> bool:
    return shape[-3] not in _MODES and shape[-1] in _MODES


def _suits(info: TensorInfo) -> bool:
    shape = info.shape or ()
    if len(shape) not in (3, 4) or not ("float" in info.element or info.element == "uint8"):
        return False
    return isinstance(shape[-3], str) or shape[-3] in _MODES or _is_channels_last(shape)


def _family(config: Mapping[str, Any]) -> str:
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    return re.sub("imageprocessor.*|featureextractor", "", kind.lower())


def _both(size: Any) -> Size:
    return (size["width"], size["height"]) if isinstance(size, Mapping) else (size, size)


def _covering(own: Size, shortest: int, longest: int | None = None) -> Size:
    if longest and max(own) * shortest > min(own) * longest:
        shortest = round(longest * min(own) / max(own))
    return own[0] * shortest // min(own), own[1] * shortest // min(own)


def _configured(own: Size, config: Mapping[str, Any]) -> tuple[Size, Size | None]:
    """The size to scale to, and that of the middle to keep."""
    size = config.get("size") if config.get("do_resize", True) else None
    crop = _both(config["crop_size"]) if config.get("do_center_crop") else None
    if (
        isinstance(size, int)
        and (crop or config.get("crop_pct"))
        and _family(config) not in _SQUARING
    ):
        size = {"shortest_edge": size}
    if not isinstance(size, Mapping) or "shortest_edge" not in size:
        return own if size is None else _both(size), crop
    edge = size["shortest_edge"]
    if _family(config) == "levit":
        edge = int(256 / 224 * edge)
    if not config.get("crop_pct"):
        return _covering(own, edge, size.get("longest_edge")), crop
    if edge >= _LEAST_UNCROPPED:
        return (edge, edge), None
    return _covering(own, int(edge / config["crop_pct"])), (edge, edge)


def _fitted(image: Any, wanted: Sequence[int | str], config: Mapping[str, Any]) -> tuple[Any, str]:
    """The input's own sizes count for more than the configuration's."""
    size, crop = _configured(image.size, config)
    final = tuple(n if isinstance(n, int) else m for n, m in zip(wanted, crop or size, strict=True))
    if final != (crop or size):
        size, crop = (final[0], final[1]), None
    steps = ["{}x{}".format(*image.size)]
    if size != image.size:
        image = image.resize(size, config.get("resample", _BILINEAR))
        steps.append("resized to {}x{}".format(*size))
    if crop and crop != size:
        left, top = (size[0] - crop[0]) // 2, (size[1] - crop[1]) // 2
        image = image.crop((left, top, left + crop[0], top + crop[1]))
        steps.append("cropped to {}x{}".format(*crop))
    return image, ", ".join(steps)


def _scaled(pixels: Array, context: Context, config: Mapping[str, Any]) -> tuple[Array, str]:
    is_normalized = config.get("do_normalize", "image_mean" in config)
    mean = context.mean or (config.get("image_mean", 0) if is_normalized else 0)
    std = context.std or (config.get("image_std", 1) if is_normalized else 1)
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    if config.get("rescale_offset") and not context.mean:  # it takes 1 off first
        mean = np.add(mean, 1).tolist()
    if config.get("include_top") and not context.std:  # it divides twice
        std = np.multiply(std, config["image_std"]).tolist()
    if max([*(context.mean or ()), *(context.std or ()), 0]) > 1:  # they are in levels of 255
        factor = 1
    if {np.size(mean), np.size(std)} - {1, pixels.shape[-1]} or not np.all(std):
        raise InputError(f"mean and std need 1 or {pixels.shape[-1]} numbers, and no std may be 0")
    said = f"values from 0 to {255 * factor:g}"
    if np.any(mean) or np.any(np.not_equal(std, 1)):
        said += f", less {mean}, over {std}"
    return (pixels * factor - np.asarray(mean)) / np.asarray(std), said


def _opened(path: Path, channels: int) -> Any:
    with library("PIL.Image").open(path, formats=_FORMATS) as stored:
        image = library("PIL.ImageOps").exif_transpose(stored)
    if image.mode.startswith("I;16"):  # `convert` would clip it
        image = image.point(lambda level: level / 257)
    return image.convert(_MODES[channels])


def read(path: Path, name: str, context: Context) -> dict[str, Any]:
    info = context.input_for(name, _suits, "a picture")
    shape, config = info.shape or (), settings(context.model, PREPROCESSOR)
    is_last = _is_channels_last(shape)
    height, width, channels = shape[-3:] if is_last else (*shape[-2:], shape[-3])
    image = _opened(path, channels if isinstance(channels, int) else 3)
    image, sizing = _fitted(image, (width, height), config)
    pixels, order = np.atleast_3d(image), image.mode
    if config.get("do_flip_channel_order", config.get("do_flip_channels")):
        pixels, order = pixels[..., ::-1], order[::-1]
    scaling = "bytes as they are"
    if info.element != "uint8":
        pixels, scaling = _scaled(pixels, context, config)
    elif context.mean or context.std:
        raise InputError(f"--mean and --std are for floats, and {info!r} takes bytes")
    array = (pixels if is_last else pixels.transpose(2, 0, 1))[(None,) * (len(shape) - 3)]
    by = f" (by {PREPROCESSOR})" * bool(config)
    if (family := _family(config)) and family not in _CHECKED:
        by += f"; any steps of {family}'s own are NOT done"
    context.tell_read(path, f"{sizing}, {order}, {scaling}{by}", {info.name: array})
    return {info.name: array.astype(info.dtype)}
