"""Numbers to text and back."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxite.dtypes import Array, as_dtype
from onnxite.errors import RunError
from onnxite.host import host_op

_SPECIAL = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


@host_op("onnx.to_string")
def to_string(x: Array) -> Array:
    """Of float64 or 64-bit integers."""
    texts = map(("{:.8g}" if x.dtype.kind == "f" else "{}").format, x.ravel().tolist())
    return np.array([_SPECIAL.get(text, text) for text in texts], object).reshape(x.shape)


def _integer(text: Any) -> int:
    try:
        value = int(text)
    except ValueError:
        value = int(float(text))
    return value % 2**64


@host_op("onnx.from_string")
def from_string(x: Array, *, to: str) -> Array:
    """To float64 or 64-bit integers, which wrap."""
    dtype = as_dtype(to)
    parse = float if dtype.is_float else _integer
    values = np.empty(x.size, np.float64 if dtype.is_float else np.uint64)
    for position, text in enumerate(x.flat):
        try:
            values[position] = parse(text)
        except (ValueError, OverflowError):
            wanted = "a number" if dtype.is_float else "an integer"
            raise RunError(f"{text!r} is not {wanted}") from None
    return values.view(dtype.numpy).reshape(x.shape)
