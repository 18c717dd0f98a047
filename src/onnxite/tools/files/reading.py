"""The values that files mean for a model's inputs."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxite.errors import InputError, OnnxiteError
from onnxite.runtime import tables
from onnxite.runtime.arguments import as_input
from onnxite.runtime.signature import TensorInfo
from onnxite.tools import tensors
from onnxite.tools.files import images, sheets, sounds, texts
from onnxite.tools.files.context import Context, library
from onnxite.tools.tensors import Values


def _wanted(name: str, context: Context) -> list[TensorInfo]:
    if not (found := context.inputs_named(name)):
        raise InputError(f"{name!r} takes no table" if name else "the model has no inputs")
    return found


def _from_table(table: tables.Table, said: str, path: Path, name: str, context: Context) -> Values:
    values = tables.feeds(table, _wanted(name, context))
    context.tell_read(path, said, values)
    return values


def _csv(path: Path, name: str, context: Context) -> Values:
    return _from_table(*sheets.read(path, _wanted(name, context)), path, name, context)


def _parquet(path: Path, name: str, context: Context) -> Values:
    with path.open("rb") as file:
        stored = library("pyarrow.parquet").ParquetFile(file).read()
    table = tables.as_table(stored)
    assert table is not None
    return _from_table(table, f"{stored.num_rows} row(s)", path, name, context)


def _of_records(records: Sequence[Mapping[str, Any]]) -> tables.Table:
    names = list(dict.fromkeys(key for record in records for key in record))

    def column(position: int) -> tables.Column:
        cells = [record.get(names[position]) for record in records]
        return tables.Column(np.fromiter(cells, object), np.array([x is None for x in cells]))

    return tables.Table(names, column)


def _json(path: Path, name: str, context: Context) -> Values:
    """Records, one tensor, or tensors by name."""
    content = json.loads(path.read_bytes())
    infos = {info.name: info for info in context.inputs}
    is_records = isinstance(content, list) and all(isinstance(x, dict) for x in content)
    if content and is_records and all(x.element != "object" for x in _wanted(name, context)):
        return _from_table(_of_records(content), f"{len(content)} record(s)", path, name, context)
    found = content if isinstance(content, dict) else {"": content}
    values = tensors.for_inputs(found, name, list(infos), path)
    values |= {key: as_input(infos[key], x) for key, x in values.items() if infos[key].is_plain}
    context.tell_read(path, "", values)
    return values


def _safetensors(path: Path, name: str, context: Context) -> Values:
    library("ml_dtypes")  # which teaches NumPy the name bfloat16
    found = library("safetensors.numpy").load_file(path)
    return tensors.for_inputs(found, name, [info.name for info in context.inputs], path)


_READERS: dict[str, Callable[[Path, str, Context], Values]] = {
    **dict.fromkeys(images.SUFFIXES, images.read),
    **dict.fromkeys(sounds.SUFFIXES, sounds.read),
    **dict.fromkeys((".csv", ".tsv"), _csv),
    ".json": _json,
    ".parquet": _parquet,
    ".safetensors": _safetensors,
}


def _ordinary(context: Context, pictures: list[Path], path: Path, name: str) -> Values | None:
    if (reader := _READERS.get(path.suffix.lower())) is None:
        return None
    pictures += [path] * (reader is images.read)
    try:
        return reader(path, name, context)
    except InputError as error:
        raise InputError(f"{str(path)!r}: {error}") from None
    except (OnnxiteError, MemoryError):
        raise
    except Exception as error:  # each library fails in several ways, and so may a configuration
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise InputError(f"cannot read {str(path)!r}: {cause}") from error


def _cast(info: TensorInfo, value: Any, tell: Callable[[str], None]) -> Any:
    """Floats may round. No other value may change."""
    if not isinstance(value, np.ndarray) or value.dtype == info.dtype:
        return value
    are_floats = "float" in value.dtype.name and "float" in info.element
    if not (are_floats or (value.dtype.kind in "iu" and info.dtype.kind in "iu")):
        return value
    with np.errstate(all="ignore"):
        result = value.astype(info.dtype)
    if (np.isfinite(result) != np.isfinite(value) if are_floats else result != value).any():
        raise InputError(f"input {info.name!r}: its values do not fit in {info.dtype}")
    tell(f"{info.name}: cast from {value.dtype} to {info.dtype}")
    return result


def read(
    specs: Sequence[str], sentences: Sequence[str], optional: Sequence[TensorInfo], context: Context
) -> Values:
    """`optional` are the inputs that have a default."""
    infos, pictures = {info.name: info for info in (*context.inputs, *optional)}, list[Path]()
    values = tensors.read_inputs(specs, list(infos), partial(_ordinary, context, pictures))
    if (context.mean or context.std) and not pictures:
        raise InputError("--mean and --std are for a picture, and none is given")
    if sentences:
        values = tensors.joined(values, texts.read(sentences, context))
    return {name: _cast(infos[name], value, context.tell) for name, value in values.items()}
