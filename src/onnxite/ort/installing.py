"""Make the name `onnxruntime` give Onnxite, in this process and in those that it spawns."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from multiprocessing import spawn
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxite.ort import real
from onnxite.ort.defaults import DEFAULTS

_FACE = "onnxite.ort"
_BINDINGS = "_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection"
_TOOLS = {
    f"{real.NAME}.{name}"
    for name in ("backend", "datasets", "quantization", "tools", "transformers")
}


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        version = sys.modules[_FACE].__version__
        metadata = f"Metadata-Version: 2.1\nName: {real.NAME}\nVersion: {version}\n"
        return {"METADATA": metadata, "top_level.txt": real.NAME}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Finder:
    """Finds ONNX Runtime's tools where it is installed, and a distribution where it is not."""

    @staticmethod
    def find_spec(
        name: str, path: Any = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _TOOLS and (folders := real.folders()):
            return PathFinder.find_spec(name, folders)
        return None

    @staticmethod
    def find_distributions(context: Any) -> Iterator[importlib.metadata.Distribution]:
        is_asked = (context.name or real.NAME).lower() == real.NAME
        if is_asked and real.NAME in sys.modules and not real.folders():
            yield _Distribution()


class _Call:
    """Makes a call when it is unpickled."""

    def __init__(self, function: Callable[..., None], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


_usual_preparation = spawn.get_preparation_data


def _preparation(name: str) -> dict[str, Any]:
    """A new interpreter unpickles this before it imports the program's main module."""
    data = _usual_preparation(name)
    paths = _Call(spawn.prepare, {"sys_path": data["sys_path"]})
    return data | {__name__: (paths, _Call(take_over, vars(DEFAULTS)))}


def take_over(defaults: dict[str, Any]) -> None:
    face = sys.modules[_FACE]
    if sys.modules.get(real.NAME) not in (None, face):
        warnings.warn(
            "ONNX Runtime is imported already, and what imported it will go on using it",
            stacklevel=3,
        )
        real.package()  # its extension can be loaded only once
        real.take_modules()
    vars(DEFAULTS).update(defaults)
    capi: Sequence[str] = ["capi", *[f"capi.{name}" for name in _BINDINGS]]
    sys.modules.update(dict.fromkeys([real.NAME, *[f"{real.NAME}.{x}" for x in capi]], face))
    vars(face).update(dict.fromkeys(["capi", *_BINDINGS], face))
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    spawn.get_preparation_data = _preparation
