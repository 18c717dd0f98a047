"""ONNX Runtime's Python interface, on Onnxite: `import onnxite.ort as ort`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxite.driver.settings import RunSettings
from onnxite.ort import real
from onnxite.ort.defaults import DEFAULTS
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
from onnxite.target import resolve_all
from onnxite.tuning import precision_named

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
    "SessionIOBinding",
    "SessionOptions",
    "SparseTensor",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

SessionIOBinding = IOBinding


def install(
    *,
    threads: int | None = None,
    precision: str = "f32",
    artifacts: str | os.PathLike[str] | None = None,
    target: str | Sequence[str] = "host",
    compare: bool = False,
) -> None:
    """Make `import onnxruntime` give this module, here and in `multiprocessing`'s workers.

    `threads` and `precision` are for sessions whose options name none. A session starts from the
    folder `artifacts` if that has its model, and else compiles it for `target` and puts it there.
    With `compare`, each call also runs on ONNX Runtime, and the program ends with a table.
    """
    from onnxite.ort import comparing
    from onnxite.ort.installing import take_over

    resolve_all(target)
    chosen = {
        "threads": RunSettings.of(threads, None).threads,
        "precision": precision_named(precision),
        "artifacts": None if artifacts is None else Path(artifacts).absolute(),
    }
    notes = (DEFAULTS.comparisons or comparing.begin()) if compare else None
    take_over(chosen | {"target": target, "comparisons": notes})


def __getattr__(name: str) -> Any:
    """ONNX Runtime's tools for quantizing call a few functions of its extension."""
    if name.startswith("quantize_") and real.folders():
        return getattr(real.package().capi._pybind_state, name)
    raise AttributeError(f"Onnxite's face of ONNX Runtime has no {name!r}")


def set_seed(seed: int, /) -> None:
    """Later sessions draw the same numbers each time the program runs."""
    DEFAULTS.seed = int(seed)


def get_build_info() -> str:
    return f"Onnxite, with the interface of ONNX Runtime {__version__}"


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
