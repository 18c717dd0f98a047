"""Decoding images."""

from __future__ import annotations

import io

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import UnsupportedError
from onnxite.host import host_op

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")  # ONNX's, and no others


@host_op("onnx.image_decoder")
def decode(encoded: Array, *, pixels: str) -> Array:
    """[height, width, channels], which is empty if the bytes are no image."""
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError("decoding images needs: pip install pillow") from None
    channels = 1 if pixels == "Grayscale" else 3
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            decoded = np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return np.empty((0, 0, channels), np.uint8)
    return decoded[..., ::-1] if pixels == "BGR" else decoded
