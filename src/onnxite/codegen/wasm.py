"""LLVM for what WebAssembly does in its own way."""

from __future__ import annotations

from onnxite.codegen.writer import Value, Writer, literal, suffix

# It has one floating-point mode, and no hints.
IGNORED = frozenset({"pause", "prefetch", "float_mode.enter", "float_mode.restore"})
BULK = frozenset({"memcpy", "memmove", "memset"})  # instructions, where C has functions
_MULTIPLY_ADD = "llvm.wasm.relaxed.madd"


def bulk(w: Writer, name: str, to: Value, what: Value, size: Value) -> Value:
    """One of `BULK`, on words."""
    is_fill = name == "memset"
    args = [
        w.convert("inttoptr", to, "ptr"),
        w.convert("trunc", what, "i8") if is_fill else w.convert("inttoptr", what, "ptr"),
        w.convert("trunc", size, "i32"),
        literal(0, "i1"),
    ]
    w.call(f"llvm.{name}.p0{'' if is_fill else '.p0'}.i32", args, "void")
    return to


def relaxed_multiply_add(w: Writer, args: list[Value]) -> Value:
    """On whole vectors. It is fused or not, as the engine likes."""
    _, element, lanes = args[0]
    return w.call(f"{_MULTIPLY_ADD}.{suffix(element, lanes)}", args, element, lanes)


def suits_relaxed(text: str) -> bool:
    """Whether this code, written for relaxed SIMD, gains by it and is safe with it.

    LLVM 22 would make a comparison and a select into a relaxed minimum, which may lose a NaN.
    """
    return _MULTIPLY_ADD in text and "fcmp" not in text
