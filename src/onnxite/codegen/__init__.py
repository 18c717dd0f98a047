"""Loops to LLVM to object code."""

from onnxite.codegen.machine import Effort, load_llvm, to_assembly, to_object
from onnxite.codegen.statements import to_llvm
from onnxite.codegen.wasm import suits_relaxed

__all__ = ["Effort", "load_llvm", "suits_relaxed", "to_assembly", "to_llvm", "to_object"]
