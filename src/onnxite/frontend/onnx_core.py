"""ONNX's protobuf classes, `pb`, and its schemas, `defs`, without the rest of its package.

`import onnx` imports `ml_dtypes`, which takes longer than many a compile. The user may still import
it, before or afterwards, and then has the very same classes and schemas.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

_MESSAGES, _EXTENSION = "onnx.onnx_ml_pb2", "onnx.onnx_cpp2py_export"


def _executed(spec: ModuleSpec) -> ModuleType:
    assert spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _SharedExtension:
    """A finder and loader that hands `import onnx` our copy, as the extension loads only once.

    An entry in `sys.modules` would not do, as it would never become an attribute of the package.
    """

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._lock = spec, threading.Lock()
        self._module: ModuleType | None = None

    def module(self) -> ModuleType:
        with self._lock:
            self._module = self._module or _executed(self._spec)
            return self._module

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _EXTENSION else None
        if spec is None or spec.origin != self._spec.origin:
            return None
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.module()

    def exec_module(self, module: ModuleType) -> None:
        """It has run already."""


def _load() -> tuple[ModuleType, ModuleType]:
    package = None if "onnx" in sys.modules else find_spec("onnx")
    folders = list((package and package.submodule_search_locations) or ())
    messages, extension = (PathFinder.find_spec(name, folders) for name in (_MESSAGES, _EXTENSION))
    if messages and extension:  # a frozen program may keep them where only its own finder looks
        shared = _SharedExtension(extension)
        sys.meta_path.insert(0, shared)
        if "onnx" not in sys.modules:  # else another thread may have got past the finders first
            # Protobuf makes one class for each message, however often their module runs.
            return _executed(messages), shared.module().defs
    importlib.import_module("onnx")
    return importlib.import_module(_MESSAGES), importlib.import_module(_EXTENSION).defs


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
    from onnx.onnx_cpp2py_export import defs
else:
    pb, defs = _load()

__all__ = ["defs", "pb"]
