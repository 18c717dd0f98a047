"""LLVM for the matrix registers: Intel's AMX."""

from __future__ import annotations

from onnxite.codegen.writer import Value, Writer, literal
from onnxite.loops.ir import MATRIX_BYTES, MATRIX_REGISTERS, MATRIX_ROWS

# Palette 1, in which every register has the most rows and bytes.
_CONFIGURATION = (
    bytes([1]).ljust(16, b"\0")
    + (MATRIX_BYTES.to_bytes(2, "little") * MATRIX_REGISTERS).ljust(32, b"\0")
    + bytes([MATRIX_ROWS] * MATRIX_REGISTERS).ljust(16, b"\0")
)
_NAMES = {
    "leave": "tilerelease",
    "zero": "tilezero",
    "load": "tileloadd64",
    "store": "tilestored64",
    "dot_u8_i8": "tdpbusd",
    "dot_bf16": "tdpbf16ps",
}


def instruction(w: Writer, name: str, args: list[Value]) -> Value:
    """`name` is that of an intrinsic, after its `matrix.`."""
    if name == "enter":
        kind = f"<{len(_CONFIGURATION)} x i8>"
        cell = Value(w.alloca(kind), "ptr")
        w.do(f"store {kind} <{', '.join(f'i8 {byte}' for byte in _CONFIGURATION)}>, {cell}")
        return w.call("llvm.x86.ldtilecfg", [cell], "void")
    registers, memory = (args[:1], args[1:]) if name in ("load", "store") else (args, [])
    operands = [literal(register.text, "i8") for register in registers]
    if memory:
        operands += [w.convert("inttoptr", memory[0], "ptr"), memory[1]]
    return w.call(f"llvm.x86.{_NAMES[name]}", operands, "void")
