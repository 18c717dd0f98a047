"""Onnxite compiles ONNX models to native code."""

import importlib
from types import ModuleType

from onnxite.api import compile, load
from onnxite.custom import custom_op, numpy_op
from onnxite.driver.tracing import trace
from onnxite.errors import (
    InputError,
    ModelError,
    OnnxiteError,
    RunError,
    ShapeError,
    UnsupportedError,
)
from onnxite.model import Model
from onnxite.runtime.signature import TensorInfo

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Model",
    "ModelError",
    "OnnxiteError",
    "RunError",
    "ShapeError",
    "TensorInfo",
    "UnsupportedError",
    "compile",
    "custom_op",
    "load",
    "numpy_op",
    "trace",
]


def __getattr__(name: str) -> ModuleType:
    """The public modules are imported on first use: two of them bring in the compiler."""
    if name in ("backend", "ops", "ort"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
