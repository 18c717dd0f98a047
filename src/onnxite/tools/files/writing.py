"""A model's outputs in a file."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxite.errors import InputError
from onnxite.runtime.artifact import write_atomically
from onnxite.tools import tensors

_FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r", "\n"


def for_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, (np.ndarray, np.generic)):
        return for_json(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): for_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _json(values: Mapping[str, Any]) -> bytes:
    return json.dumps(for_json(values)).encode() + b"\n"


def _columns(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and all(isinstance(row, Mapping) for row in value):
        keys = dict.fromkeys(key for row in value for key in row)
        yield from ((f"{name}_{key}", [row.get(key) for row in value]) for key in keys)
        return
    if not isinstance(value, np.ndarray) or value.ndim > 2:
        raise InputError(f"output {name!r} is no table, so a CSV cannot hold it: use .json or .npz")
    if value.ndim < 2 or value.shape[1] == 1:
        yield name, value.reshape(-1)
    else:
        yield from ((f"{name}_{i}", column) for i, column in enumerate(value.T))


def _cell(value: Any) -> Any:
    """A spreadsheet would take some text for a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _csv(values: Mapping[str, Any]) -> bytes:
    columns = [column for name, value in values.items() for column in _columns(name, value)]
    if len({len(cells) for _, cells in columns}) > 1:
        raise InputError("the outputs differ in their number of rows: use .json or .npz")
    writer = csv.writer(text := io.StringIO())
    for row in zip(*([name, *cells] for name, cells in columns), strict=True):
        writer.writerow(None if x is None else str(_cell(x)) for x in row)
    return text.getvalue().encode(errors="backslashreplace")


_ENCODERS: dict[str, Callable[[Mapping[str, Any]], bytes]] = {
    ".csv": _csv,
    ".json": _json,
    ".npz": tensors.npz_bytes,
}
_ONE_TENSOR = {".npy": tensors.npy_bytes, ".pb": tensors.proto_bytes}


def check_destination(path: Path, count: int) -> None:
    """Refuse, before any work is done, a file that could not take `count` tensors."""
    if path.suffix.lower() not in (suffixes := [*_ENCODERS, *_ONE_TENSOR]):
        raise InputError(f"cannot write {str(path)!r}: its name must end in {', '.join(suffixes)}")
    if count != 1 and path.suffix.lower() in _ONE_TENSOR:
        raise InputError(f"{str(path)!r} can hold one tensor, and there are {count}: use .npz")


def write(path: Path, values: Mapping[str, Any]) -> None:
    check_destination(path, len(values))
    if single := _ONE_TENSOR.get(path.suffix.lower()):
        write_atomically(path, [single(*next(iter(values.items())))])
    else:
        write_atomically(path, [_ENCODERS[path.suffix.lower()](values)])
