"""Onnxite compiles ONNX models to native code."""

import importlib
from typing import TYPE_CHECKING, Any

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
from onnxite.stream import Stream

if TYPE_CHECKING:
    from onnxite.language import LanguageModel, language_model

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "LanguageModel",
    "Model",
    "ModelError",
    "OnnxiteError",
    "RunError",
    "ShapeError",
    "Stream",
    "TensorInfo",
    "UnsupportedError",
    "compile",
    "custom_op",
    "language_model",
    "load",
    "numpy_op",
    "trace",
]


def __getattr__(name: str) -> Any:
    """These are imported on first use, so that a program that only runs a model starts sooner."""
    if name in ("backend", "ops", "ort"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("LanguageModel", "language_model"):
        return getattr(importlib.import_module(f"{__name__}.language"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
