"""Reading a model from wherever the user has it, and saying what a file is when it is no model."""

from __future__ import annotations

import codecs
import os
import re
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from google.protobuf.message import DecodeError

from onnxite.errors import InputError, UnreadableError
from onnxite.frontend.external import data_files, left_in_file, locate_external_data
from onnxite.frontend.onnx_core import pb
from onnxite.outline import outline

OnnxSource: TypeAlias = "str | os.PathLike[str] | bytes | pb.ModelProto"

_PROTOBUF_LIMIT = 2 << 30
_OPENING = 1024  # bytes that are enough to tell what a file is
_EXPORT = "export it to ONNX first"
_BINARY_IMPOSTORS = {
    rb"\x89OXT": "a compiled artifact: open it with onnxite.load",
    rb"PK\x03\x04.*data\.pkl": f"a PyTorch checkpoint: {_EXPORT}",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a PyTorch checkpoint: {_EXPORT}",
    rb'.{4}\0{4}\{\s*"': "a safetensors file, which holds weights and no graph",
    rb"GGUF": f"a GGUF file: {_EXPORT}",
    rb".{4}TFL3": f"a TensorFlow Lite model: {_EXPORT}",
    rb".{4}ORTM": "in ONNX Runtime's own format: use the .onnx file that it was made from",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model: {_EXPORT}",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": "an archive: unpack it first",
}
_TEXT_IMPOSTORS = {
    r"version https://git-lfs": "a Git LFS pointer: fetch the real file with `git lfs pull`",
    r"<(!doctype|html|head|body|\?xml|!--)": "a web page: download the raw file that it shows",
}


def _refusal(label: str, what: str) -> UnreadableError:
    return UnreadableError(f"{label} is not an ONNX model: it is {what}")


def _as_text(content: bytes) -> str | None:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_wide and re.search(rb"[\0-\x08\x0e-\x19\x1b-\x1f]", content[:_OPENING]):
        return None
    try:
        return re.sub(r"\r\n?", "\n", content.decode("utf-16" if is_wide else "utf-8-sig"))
    except UnicodeDecodeError:
        return None


def _parse_text(text: str, label: str) -> pb.ModelProto:
    """The format goes by the content, since names of files vary."""
    from google.protobuf import json_format, text_format
    from onnx import parser  # slow to import, like those, and few models are text

    start = re.sub(r"(?m)^\s*#.*", "", text).lstrip()[:_OPENING]
    if not start:
        raise UnreadableError(f"{label} is empty")
    for pattern, what in _TEXT_IMPOSTORS.items():
        if re.match(pattern, start, re.IGNORECASE):
            raise _refusal(label, what)
    field = re.match(r"(\w+)\s*[:{<]", start)
    model = pb.ModelProto()
    try:
        if start.startswith("{"):
            form = "JSON"
            json_format.Parse(text, model)
        elif field and field[1] in model.DESCRIPTOR.fields_by_name:
            form = "protobuf's text format"
            text_format.Parse(text, model)
        else:
            form = "ONNX's text syntax"
            model = parser.parse_model(text)
        return model
    except Exception as error:  # three parsers, with no common base for what they raise
        cause = error.args[0] if error.args else error
        detail = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
        raise UnreadableError(f"{label} is not an ONNX model in {form}: {detail[:400]}") from None


def _parse(content: bytes, label: str) -> pb.ModelProto:
    if (text := _as_text(content)) is not None:
        return _parse_text(text, label)
    model: pb.ModelProto | None = None
    with suppress(DecodeError):
        model = pb.ModelProto.FromString(content)
    if model is not None and model.HasField("graph"):
        return model
    for pattern, what in _BINARY_IMPOSTORS.items():
        if re.match(pattern, content[:_OPENING], re.DOTALL):
            raise _refusal(label, what)
    if model is not None:
        return model
    if content.startswith(b"\x08"):  # the IR version, with which every model starts
        raise UnreadableError(f"{label} is truncated or damaged, at {len(content):,} bytes")
    raise UnreadableError(f"{label} is not an ONNX model, or is damaged")


def named_data_files(content: bytes) -> set[str]:
    """The files in which a serialized model says that it keeps external data, unchecked."""
    return data_files(_parse(content, "the model"))


def _read(path: str, label: str) -> pb.ModelProto:
    if os.path.isdir(path):
        found = sorted(name for name in os.listdir(path) if name.endswith(".onnx"))
        hint = f"name a model in it, such as {found[0]!r}" if found else "it has no .onnx file"
        raise UnreadableError(f"{label} is a folder: {hint}")
    with open(path, "rb") as file:
        if (status := os.fstat(file.fileno())).st_size < _PROTOBUF_LIMIT:
            if content := outline(file, partial(left_in_file, os.path.realpath(path), status)):
                with suppress(UnreadableError):  # what is wrong is told of the whole file
                    return _parse(content, label)
            return _parse(file.read(), label)
    raise UnreadableError(
        f"{label} is not an ONNX model: one over 2 GB keeps its weights in other files"
    )


def read_model(source: OnnxSource) -> pb.ModelProto:
    """External data is found and checked. It stays in its files until `external.read_external`, as
    do the large tensors in a large file.
    """
    path, label = None, "the model"
    if isinstance(source, pb.ModelProto):
        model = source
    elif isinstance(source, (bytes, bytearray, memoryview)):
        model = _parse(bytes(source), label)
    elif isinstance(source, (str, os.PathLike)):
        path = os.fsdecode(source)
        label = repr(path)
        try:
            model = _read(path, label)
        except UnreadableError:
            raise
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise UnreadableError(f"cannot read {label[:400]}: {cause}") from error
    else:
        raise InputError(f"expected a path, bytes or a ModelProto, got {type(source).__name__}")
    if not model.HasField("graph"):
        raise UnreadableError(f"{label} holds no graph: it is truncated, or is not an ONNX model")
    if model.ir_version >= 3 and not model.opset_import:
        raise UnreadableError(f"{label} names no opset: it is truncated, or was written wrongly")
    locate_external_data(model, path)
    return model
