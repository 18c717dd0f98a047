"""Onnxite's own way to open ONNX Runtime and to measure an error, loaded without the package.

A peer's worker must not be charged for Onnxite's memory, and the zoo's environment lacks Onnxite.
"""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

_TOOLS = Path(__file__).parents[1] / "src" / "onnxite" / "tools"


def _alone(name: str) -> ModuleType:
    spec = spec_from_file_location(name, _TOOLS / f"{name}.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


difference = _alone("compare").difference
open_session = _alone("peer_session").open_session
