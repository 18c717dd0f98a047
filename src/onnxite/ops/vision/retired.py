"""Operators on images that ONNX has withdrawn, which ONNX Runtime still runs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, constant, require
from onnxite.ops.registry import onnx_op


@onnx_op("ImageScaler")
def image_scaler(x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Tensor:
    require(x.rank == 4, "expected a batch of images", x)
    if not bias:
        return x * scale
    require(sym.equal(x.shape[1], len(bias)), "expected a bias for each channel", x)
    return x * scale + constant([[[value]] for value in bias], x.dtype)


@onnx_op("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`border` is left, top, right and bottom. A `scale` is the result's height and width."""
    require(x.rank == 4, "expected a batch of images", x)
    require(len(border) == 4 and len(scale) in (0, 2), "expected 4 borders, and 0 or 2 sizes")
    require(min((*border, *scale)) >= 0, "a border or a size is negative")
    (left, top, right, bottom), (height, width) = border, x.shape[2:]
    rows, columns = scale or (height - top - bottom, width - left - right)
    for start, size, whole in ((top, rows, height), (left, columns, width)):
        require((sym.as_index(size) >= 0) & (start + size <= whole), "the crop does not fit", x)
    return compute([*x.shape[:2], rows, columns], lambda n, c, i, j: x[n, c, top + i, left + j])
