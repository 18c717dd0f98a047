"""Onnxite compiles ONNX models to native code."""

from onnxite.api import compile, trace
from onnxite.errors import (
    InputError,
    ModelError,
    OnnxiteError,
    RunError,
    ShapeError,
    UnsupportedError,
)
from onnxite.model import Model

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Model",
    "ModelError",
    "OnnxiteError",
    "RunError",
    "ShapeError",
    "UnsupportedError",
    "compile",
    "trace",
]
