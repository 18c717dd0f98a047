"""ONNX Runtime itself, which may be installed though its name now gives Onnxite."""

from __future__ import annotations

import importlib
import os
import sys
from functools import cache
from importlib.machinery import PathFinder
from types import ModuleType

from onnxite.errors import UnsupportedError

NAME = "onnxruntime"


def folders() -> list[str]:
    """Where its modules are, if it is installed."""
    spec = PathFinder.find_spec(NAME)
    return list(spec.submodule_search_locations or ()) if spec and spec.origin else []


def take_modules() -> dict[str, ModuleType]:
    """Those under its name, which are then no longer imported."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == NAME}


@cache
def package() -> ModuleType:
    """It is imported apart, and what the name gives stays as it was."""
    if not folders():
        raise UnsupportedError("ONNX Runtime is missing: pip install onnxruntime")
    if getattr(sys.modules.get(NAME), "__name__", "") == NAME:
        return sys.modules[NAME]
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    standing_in = take_modules()
    try:
        return importlib.import_module(NAME)
    finally:
        take_modules()
        sys.modules.update(standing_in)
