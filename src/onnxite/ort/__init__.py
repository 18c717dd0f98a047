"""ONNX Runtime's Python interface, on Onnxite: `import onnxite.ort as ort`."""

from __future__ import annotations

import sys
import warnings

from onnxite.ort.devices import OrtDevice
from onnxite.ort.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from onnxite.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from onnxite.ort.session import CPU, InferenceSession, ModelMetadata, NodeArg
from onnxite.ort.sparse import SparseTensor
from onnxite.ort.values import IOBinding, OrtValue

__version__ = "1.32.0"  # the release whose interface this is
__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "ModelMetadata",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtDevice",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "SparseTensor",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

_BINDINGS = ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection")


def install() -> None:
    """Make `import onnxruntime`, and the modules of `onnxruntime.capi`, give this module."""
    face = sys.modules[__name__]
    if sys.modules.get("onnxruntime") not in (None, face):
        warnings.warn(
            "ONNX Runtime is imported already, and what imported it will go on using it",
            stacklevel=2,
        )
    for name in ("onnxruntime", "onnxruntime.capi", *[f"onnxruntime.capi.{n}" for n in _BINDINGS]):
        sys.modules[name] = face
    for name in ("capi", *_BINDINGS):
        setattr(face, name, face)


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def set_default_logger_severity(severity: int, /) -> None:
    """Onnxite writes no log."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Onnxite writes no log."""


def enable_telemetry_events() -> None:
    """Onnxite has no telemetry to turn on."""


def disable_telemetry_events() -> None:
    """Onnxite has no telemetry to turn off."""


def preload_dlls(*args: object, **kwargs: object) -> None:
    """There are no GPU libraries to load."""
