"""Sequences, optionals and arrays of varying rank, as the plain arrays that native code takes.

An optional is a bool scalar, then its value. A sequence is its elements' data end to end, then a
table with a row for each element. An array of varying rank is a sequence of one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import InputError
from onnxite.runtime.arguments import as_input
from onnxite.runtime.signature import TensorInfo

OFFSET, SIZE, RANK, DIMS = range(4)  # the table's columns; the dimensions fill the rest
MAX_UNDECLARED_RANK = 6  # of the arrays in a container that does not declare their rank


def _is_packed(info: TensorInfo) -> bool:
    return info.sequence or info.shape is None


def first_ports(infos: Sequence[TensorInfo]) -> dict[str, int]:
    """Where the ports of each begin."""
    starts = accumulate((1 + info.optional + _is_packed(info) for info in infos), initial=0)
    return {info.name: start for info, start in zip(infos, starts, strict=False)}


def _element(info: TensorInfo, value: Any) -> Array:
    array = as_input(info, value)
    if info.shape is None and array.ndim > MAX_UNDECLARED_RANK:
        raise InputError(
            f"input {info.name!r}: rank {array.ndim} is above {MAX_UNDECLARED_RANK}, "
            "the limit where the model declares none"
        )
    return array


def _pack(info: TensorInfo, values: Any) -> list[Array]:
    if not isinstance(values, list | tuple):
        raise InputError(
            f"input {info.name!r}: expected {info.type} as a list, got {type(values).__name__}"
        )
    arrays = [_element(info, value) for value in values]
    width = MAX_UNDECLARED_RANK if info.shape is None else len(info.shape)
    table, offset = np.zeros((len(arrays), DIMS + width), np.int64), 0
    for row, array in zip(table, arrays, strict=True):
        row[: DIMS + array.ndim] = offset, array.size, array.ndim, *array.shape
        offset += array.size
    return [np.concatenate([np.empty(0, info.dtype), *[x.ravel() for x in arrays]]), table]


def _blank(info: TensorInfo) -> Any:
    """What stands in for an absent value."""
    if info.sequence:
        return []
    dims = [dim if isinstance(dim, int) else 0 for dim in info.shape or ()]
    return np.full(dims, "", object) if info.dtype.hasobject else np.zeros(dims, info.dtype)


def flatten(infos: Sequence[TensorInfo], values: Sequence[Any]) -> list[Any]:
    """An argument for each of the program's input ports. Plain values pass through unchecked."""
    flat: list[Any] = []
    for info, value in zip(infos, values, strict=True):
        absent = info.optional and value is None
        if info.optional:
            flat.append(np.array(not absent))
        given = _blank(info) if absent else value
        flat += _pack(info, given if info.sequence else [given]) if _is_packed(info) else [given]
    return flat


def _take(info: TensorInfo, arrays: Iterator[Array]) -> Any:
    present = not info.optional or next(arrays)
    data = next(arrays)
    if not _is_packed(info):
        is_map = info.element == "object" and info.shape == ()  # or a list of maps
        return None if not present else data[()] if is_map else data
    rows = next(arrays).tolist()
    if not present:
        return None
    items = [
        data[row[OFFSET] : row[OFFSET] + row[SIZE]].reshape(row[DIMS : DIMS + row[RANK]])
        for row in rows
    ]
    return items if info.sequence else items[0]


def unflatten(infos: Sequence[TensorInfo], arrays: Sequence[Array]) -> list[Any]:
    """A value for each info, from the arrays of the program's output ports."""
    rest = iter(arrays)
    return [_take(info, rest) for info in infos]
