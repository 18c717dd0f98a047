"""Between tensors and maps. A map, or a list of maps, is the element of a 0-d object array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxite.dtypes import Array, as_dtype, string
from onnxite.errors import RunError
from onnxite.host import host_op


def _the_map(x: Array) -> Mapping[Any, Any]:
    held = x[()]
    if isinstance(held, list) and len(held) == 1:
        (held,) = held
    if not isinstance(held, Mapping):
        raise RunError(f"expected a dict, got {type(held).__name__}")
    return held


@host_op("onnx.ml.zip_map")
def zip_map(scores: Array, *, keys: Sequence[int | str]) -> Array:
    result = np.empty((), object)
    result[()] = [dict(zip(keys, row, strict=True)) for row in np.atleast_2d(scores).tolist()]
    return result


@host_op("onnx.ml.map_values")
def map_values(x: Array, *, keys: Sequence[int | str], to: str) -> Array:
    """One row, with 0 or an empty string for a key that the map lacks."""
    held, dtype = _the_map(x), as_dtype(to)
    return np.array([[held.get(key, "" if dtype is string else 0) for key in keys]], dtype.numpy)


@host_op("onnx.ml.cast_map")
def cast_map(x: Array, *, to: str, width: int | None) -> Array:
    """The values in the order of their keys, or with `width`, each at its key."""
    held, dtype = _the_map(x), as_dtype(to)
    if width is not None and min(held, default=0) < 0:
        raise RunError(f"the key {min(held)} is negative")

    def convert(value: Any) -> Any:
        if dtype is string:
            return value if isinstance(value, str) else f"{value:f}"
        return float(value) if dtype.is_float else int(value)

    keys, blank = sorted(held) if width is None else range(width), "0.f" if dtype is string else 0
    return np.array([[convert(held[key]) if key in held else blank for key in keys]], dtype.numpy)
