"""Tensors whose data is in files beside the model, or was left in the model's own."""

from __future__ import annotations

import math
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from onnxite.dtypes import Array, DType, as_dtype
from onnxite.errors import ModelError
from onnxite.frontend.decoding import decoded
from onnxite.frontend.file_arrays import FileArray, Place, version_of
from onnxite.frontend.onnx_core import pb
from onnxite.graph.deferred import Box, Contents, Deferred, sizes_of, unless_small
from onnxite.outline import leaves_folder

# A checked tensor has its file's real path and version under this key, which no author can guess.
_CHECKED = f"checked-{os.urandom(16).hex()}"
_INLINED_BYTES = 1024  # shapes and axes, which ONNX's own converters must be able to read
_MOST_LINKS = 40  # as Linux follows


def _in_attributes(attributes: Iterable[pb.AttributeProto]) -> Iterator[pb.TensorProto]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        if attribute.HasField("g"):
            yield from _in_graph(attribute.g)
        for graph in attribute.graphs:
            yield from _in_graph(graph)


def _in_graph(graph: pb.GraphProto) -> Iterator[pb.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        yield from _in_attributes(node.attribute)


def _external_tensors(model: pb.ModelProto) -> list[pb.TensorProto]:
    tensors = list(_in_graph(model.graph))
    for function in model.functions:
        tensors += _in_attributes(function.attribute_proto)
        tensors += (t for node in function.node for t in _in_attributes(node.attribute))
    return [tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL]


def _entries(tensor: pb.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _homes(path: str) -> set[str]:
    """The real folders of a file's name, and of each link on the way to its content."""
    homes = {folder := os.path.realpath(os.path.dirname(path))}
    for _ in range(_MOST_LINKS):
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
        homes.add(folder := os.path.realpath(os.path.dirname(path)))
    return homes


def _is_hub_blob(path: str, homes: set[str]) -> bool:
    """Whether it is in the store that the model's repository shares with others in its cache."""
    blob = re.fullmatch(r"(.*/)blobs/([0-9a-f]{2})/\2[0-9a-f]+", PurePath(path).as_posix())
    repository = blob and rf"{re.escape(blob[1])}[a-z]+--[^/]+/(blobs|snapshots)(/|$)"
    return any(repository and re.match(repository, PurePath(home).as_posix()) for home in homes)


def _resolve(location: str, model_path: str) -> str:
    """A link may lead only to where the model really is, as in a Hugging Face cache.

    There a snapshot's file links to REPOSITORY/blobs/ETAG, which may link on to blobs/XX/HASH.
    """
    outside = ModelError(f"its data file {location!r} is outside the model's folder")
    if leaves_folder(location):  # merely to look at such a path may reach another machine
        raise outside
    folder, homes = os.path.realpath(os.path.dirname(model_path)), _homes(model_path)
    path = os.path.realpath(os.path.join(folder, location))
    is_beside = os.path.dirname(path) in homes or _is_hub_blob(path, homes)
    if not (is_beside or PurePath(path).is_relative_to(folder)):
        raise outside
    return path


def _extent(tensor: pb.TensorProto) -> tuple[int, int]:
    """The offset and the length of its data."""
    entries, dtype = _entries(tensor), as_dtype(tensor.data_type)
    if dtype.kind == "handle" or any(dim < 0 for dim in tensor.dims):
        raise ModelError(f"{dtype}{list(tensor.dims)} cannot be external data")
    bits = 8 if dtype.kind == "bool" else dtype.bits
    needed = (math.prod(tensor.dims) * bits + 7) // 8
    offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or needed
    if offset < 0 or length != needed:
        raise ModelError(
            f"{dtype}{list(tensor.dims)} takes {needed:,} bytes, "
            f"but its data is {length:,} at offset {offset:,}"
        )
    return offset, length


def _locate(tensor: pb.TensorProto, model_path: str | None) -> None:
    location = _entries(tensor).get("location", "")
    if model_path is None:
        raise ModelError(f"its data is in the file {location!r}, so give the model by its path")
    try:
        path = _resolve(location, model_path)
        if stat.S_ISREG((found := os.stat(path)).st_mode):
            with open(path, "rb") as file:  # on Windows, a name may give other numbers than a file
                found = os.fstat(file.fileno())
        offset, length = _extent(tensor)
    except FileNotFoundError:
        raise ModelError(f"its data file {location!r} is missing from beside the model") from None
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"its data file {location!r} cannot be read: {error}") from None
    if not stat.S_ISREG(found.st_mode):
        raise ModelError(f"its data file {location!r} is not a regular file")
    if found.st_size < offset + length:
        raise ModelError(
            f"its data file {location!r} has {found.st_size:,} of {offset + length:,} bytes: "
            "it is truncated, or is a Git LFS pointer"
        )
    _mark(tensor, path, found)


def _mark(tensor: pb.TensorProto, path: str, found: os.stat_result) -> None:
    tensor.external_data.add(key=_CHECKED, value=f"{os.fsencode(path).hex()} {version_of(found)}")


def left_in_file(path: str, found: os.stat_result, offset: int, length: int) -> bytes:
    """The fields of a tensor that say where its data lies in the model's own file."""
    tensor = pb.TensorProto(data_location=pb.TensorProto.EXTERNAL)
    tensor.external_data.add(key="offset", value=str(offset))
    tensor.external_data.add(key="length", value=str(length))
    _mark(tensor, path, found)
    return bytes(tensor.SerializeToString())


def fits_its_data(tensor: pb.TensorProto) -> bool:
    try:
        _extent(tensor)
    except ModelError:
        return False
    return True


def locate_external_data(model: pb.ModelProto, model_path: str | None) -> None:
    """Check that each tensor's data is there, and note where. A model with no path is unchanged."""
    for tensor in _external_tensors(model):
        if _CHECKED in _entries(tensor):
            continue
        try:
            _locate(tensor, model_path)
        except ModelError as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from None
        if _extent(tensor)[1] <= _INLINED_BYTES:
            _inline(tensor)


def _place(tensor: pb.TensorProto) -> Place:
    if (mark := _entries(tensor).get(_CHECKED)) is None:
        raise ModelError(f"tensor {tensor.name!r} has external data, so give the model by its path")
    path, version = mark.split()
    return Place(tensor.name, bytes.fromhex(path), version, _extent(tensor)[0])


def _bytes(tensor: pb.TensorProto) -> Array:
    content = np.empty((1, _extent(tensor)[1]), np.uint8)
    _place(tensor).fill(content, [0])
    return content


def _inline(tensor: pb.TensorProto) -> None:
    tensor.raw_data = _bytes(tensor).tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def inline_external_data(model: pb.ModelProto) -> None:
    """Make a model from `read_model` whole, as other runtimes need it."""
    for tensor in _external_tensors(model):
        _inline(tensor)


def data_files(model: pb.ModelProto) -> set[str]:
    """As the model names them, unchecked."""
    return {_entries(tensor).get("location", "") for tensor in _external_tensors(model)}


def _unpacked(content: Array, dtype: DType, shape: Sequence[int]) -> Array:
    fields: dict[str, Any] = {"data_type": dtype.onnx, "dims": shape}
    return decoded(pb.TensorProto(raw_data=content.tobytes(), **fields))


def _several_to_a_byte(tensor: pb.TensorProto, dtype: DType) -> Contents:
    shape, each = tuple(tensor.dims), 8 // dtype.bits
    if 8 % dtype.bits or not shape or shape[-1] % each:  # its rows do not start with a byte
        return _unpacked(_bytes(tensor), dtype, shape)
    packed = FileArray(_place(tensor), (*shape[:-1], shape[-1] // each), np.uint8)

    def make(box: Box) -> Array:
        first, stop = box[-1].start // each, -(-box[-1].stop // each)
        sizes = (*sizes_of(box[:-1]), (stop - first) * each)
        part = _unpacked(packed[(*box[:-1], slice(first, stop))], dtype, sizes)
        return part[..., box[-1].start - first * each : box[-1].stop - first * each]

    return unless_small(Deferred(shape, dtype.numpy, make, [packed]))


def read_external(tensor: pb.TensorProto) -> Contents:
    """Of an external tensor of a model from `read_model`. A large one stays in its file."""
    dtype = as_dtype(tensor.data_type)
    if dtype.bits % 8 and dtype.kind != "bool":
        return _several_to_a_byte(tensor, dtype)
    return unless_small(FileArray(_place(tensor), tuple(tensor.dims), dtype.numpy))
