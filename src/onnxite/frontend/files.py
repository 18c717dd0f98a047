"""Reading a model from wherever the user has it."""

from __future__ import annotations

import os
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from onnxite.errors import InputError, ModelError

Source: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def read_model(source: Source) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        return source
    if not isinstance(source, (str, os.PathLike, bytes)):
        raise InputError(f"expected a path, bytes or a ModelProto, got {type(source).__name__}")
    label = "the model" if isinstance(source, bytes) else repr(os.fspath(source))
    try:
        model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
    except OSError as error:
        raise ModelError(f"cannot read {label}: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(f"{label} is not an ONNX model, or is damaged") from error
    if not model.HasField("graph"):
        raise ModelError(f"{label} holds no graph")
    return model
