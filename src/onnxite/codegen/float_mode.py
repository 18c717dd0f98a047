"""LLVM for a thread's floating-point mode: MXCSR on x86-64, and FPCR on AArch64.

LLVM moves arithmetic freely across a change of mode, so it must lie in another function.
"""

from __future__ import annotations

from typing import NamedTuple

from onnxite.codegen.writer import Value, Writer, literal


class _Register(NamedTuple):
    default: int  # round to nearest, keep denormals, trap on nothing
    flush: int  # the bits that make denormal operands and results zero
    flags: int  # the bits that only record what has happened


_REGISTERS = {"x86_64": _Register(0x1F80, 0x8040, 0x3F), "aarch64": _Register(0, 1 << 24, 0)}


def _read(w: Writer) -> Value:
    if w.target.arch == "aarch64":
        return w.call("llvm.aarch64.get.fpcr", [], "i64")
    cell = Value(w.alloca("i32"), "ptr")
    w.call("llvm.x86.sse.stmxcsr", [cell], "void")
    return w.convert("zext", w.emit(f"load i32, {cell}", "i32"), "i64")


def _write(w: Writer, mode: Value) -> None:
    if w.target.arch == "aarch64":
        w.call("llvm.aarch64.set.fpcr", [mode], "void")
        return
    cell = Value(w.alloca("i32"), "ptr")
    w.do(f"store {w.convert('trunc', mode, 'i32')}, {cell}")
    w.call("llvm.x86.sse.ldmxcsr", [cell], "void")


def swap(w: Writer, mode: Value) -> Value:
    """The mode before. A write stalls the core, so there is none unless the two differ."""
    before, controls = _read(w), literal(~_REGISTERS[w.target.arch].flags, "i64")
    changes = w.binary("and", w.binary("xor", before, mode), controls)
    differs = w.binary("icmp ne", changes, literal(0, "i64"))
    change, after = w.fresh("L"), w.fresh("L")
    w.do(f"br {differs}, label %{change}, label %{after}")
    w.label(change)
    _write(w, mode)
    w.do(f"br label %{after}")
    w.label(after)
    return before


def enter(w: Writer, flush: Value) -> Value:
    """Swap to the default mode, in which denormals are flushed if `flush` is not 0."""
    register = _REGISTERS[w.target.arch]
    modes = (literal(register.default | bits, "i64") for bits in (register.flush, 0))
    return swap(w, w.select(w.binary("icmp ne", flush, literal(0, "i64")), *modes))
