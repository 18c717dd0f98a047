"""Tensors in files: NumPy's .npy and .npz, ONNX's .pb, and folders of the ONNX test layout."""

from __future__ import annotations

import io
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxite.errors import InputError

Values = dict[str, Any]
FORMATS = (".npy", ".npz", ".pb")


def _read_proto(content: bytes) -> tuple[str, Any]:
    import onnx

    tensor = onnx.load_tensor_from_string(content)
    if tensor.data_type == tensor.UNDEFINED or tensor.data_location == tensor.EXTERNAL:
        raise ValueError("it is no TensorProto that holds its own data")
    return tensor.name, onnx.numpy_helper.to_array(tensor)


def read_file(path: Path) -> list[tuple[str, Any]]:
    """The tensors in a file, each with its name, which is empty where the file has none."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}") from error
    try:
        if not content.startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            if path.suffix.lower() != ".pb":
                raise ValueError(f"expected one of {', '.join(FORMATS)}")
            return [_read_proto(content)]
        loaded = np.load(io.BytesIO(content))
        return [("", loaded)] if isinstance(loaded, np.ndarray) else list(loaded.items())
    except Exception as error:  # NumPy, zipfile and protobuf each fail in several ways
        raise InputError(f"{str(path)!r} is no tensor file, or is damaged: {error}") from error


def read_data_set(folder: Path, prefix: str, names: Sequence[str]) -> Values:
    """The files `PREFIX_N.pb`, by their own names where those are in `names`, else by number."""
    values = {}
    for file in sorted(folder.glob(f"{prefix}_*.pb")):
        ((name, value),) = read_file(file)
        number = re.fullmatch(rf"{prefix}_(\d+)", file.stem)
        if name not in names and not (number and int(number[1]) < len(names)):
            raise InputError(f"{str(file)!r} matches none of the {prefix}s {list(names)}")
        values[names[int(number[1])] if number and name not in names else name] = value
    return values


def joined(values: Values, more: Values) -> Values:
    if twice := more.keys() & values.keys():
        raise InputError(f"input {min(twice)!r} is given twice")
    return values | more


def read_inputs(
    specs: Sequence[str],
    names: Sequence[str],
    other: Callable[[Path, str], Values | None] = lambda *_: None,
) -> Values:
    """Each spec is NAME=FILE, a file whose tensors carry their names, or a data set's folder.

    `other` is first offered each file, with any name.
    """
    values: Values = {}
    for spec in specs:
        name = max((n for n in names if spec.startswith(f"{n}=")), key=len, default="")
        path = Path(spec[len(name) + 1 :] if name else spec).expanduser()
        if not name and "=" in spec and not path.exists():
            raise InputError(f"{spec.partition('=')[0]!r} is none of the inputs {list(names)}")
        if path.is_dir():
            found = read_data_set(path, "input", names)
            if not found:
                raise InputError(f"the folder {str(path)!r} holds no input_N.pb")
        else:
            found = other(path, name) or for_inputs(dict(read_file(path)), name, names, path)
        values = joined(values, found)
    return values


def each_run(specs: Sequence[str]) -> list[str]:
    """The specs, with each folder of files or of data sets as those."""

    def is_data_set(path: Path) -> bool:
        return any(path.glob("input_*.pb"))

    runs = []
    for spec in specs:
        folder = Path(os.path.expanduser(spec))
        if not os.path.isdir(folder) or is_data_set(folder):
            runs.append(spec)
            continue
        visible = sorted(folder.glob("[!.]*"))
        found = [str(x) for x in visible if x.suffix.lower() in FORMATS or is_data_set(x)]
        if not found:
            raise InputError(f"the folder {spec!r} holds no data set, and no {', '.join(FORMATS)}")
        runs += found
    return runs


def files_of(specs: Sequence[str]) -> Iterator[Path]:
    """All that `read_inputs` could read. Until the inputs are known, any `=` may end a name."""
    for spec in specs:
        for start in re.finditer("^|=", spec):
            path = Path(os.path.expanduser(spec[start.end() :]))
            yield from path.glob("input_*.pb") if os.path.isdir(path) else [path]


def for_inputs(found: Values, name: str, names: Sequence[str], path: Path) -> Values:
    if name in found and name:
        return {name: found[name]}
    if not name and found and found.keys() <= set(names):
        return found
    if len(found) == 1 and (name or len(names) == 1):
        return {name or names[0]: next(iter(found.values()))}
    held = f"holds {list(found)}" if any(found) else "names no tensor"
    raise InputError(f"{str(path)!r} {held}, and the inputs are {list(names)}: give NAME=FILE")


def npy_bytes(name: str, value: Any) -> bytes:
    """Types that NumPy itself lacks are widened, so that any reader can load the file."""
    is_text = isinstance(value, np.ndarray) and all(isinstance(x, str) for x in value.flat)
    if not isinstance(value, np.ndarray) or (value.dtype.hasobject and not is_text):
        raise InputError(f"output {name!r} is not a tensor, so it cannot be saved so: use .json")
    if value.dtype.hasobject:
        value = value.astype(str)
    elif value.dtype.isbuiltin == 2:
        value = value.astype(np.float32 if "float" in value.dtype.name else np.int8)
    stream = io.BytesIO()
    np.save(stream, value, allow_pickle=False)
    return stream.getvalue()


def proto_bytes(name: str, value: Any) -> bytes:
    from onnx import numpy_helper

    if not isinstance(value, np.ndarray):
        raise InputError(f"{name!r} is not a tensor, so it cannot be saved")
    return bytes(numpy_helper.from_array(value, name).SerializeToString())


def npz_bytes(values: Mapping[str, Any]) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:  # `np.savez` would refuse the name "file"
        for name, value in values.items():
            archive.writestr(f"{name}.npy", npy_bytes(name, value))
    return stream.getvalue()
