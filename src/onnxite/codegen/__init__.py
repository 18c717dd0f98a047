"""Loops to LLVM to object code."""

from onnxite.codegen.machine import to_assembly, to_object
from onnxite.codegen.statements import to_llvm

__all__ = ["to_assembly", "to_llvm", "to_object"]
