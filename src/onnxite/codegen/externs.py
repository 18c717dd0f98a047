"""LLVM for calls of C functions: words go in as the prototype's types, and a word comes back."""

from __future__ import annotations

from onnxite.codegen.writer import Value, Writer, literal
from onnxite.loops.externs import INT, INT64, POINTER, SIZE, VOID, CType, Prototype

_TYPES = {VOID: "void", INT: "i32", INT64: "i64", SIZE: "i64", POINTER: "ptr"}


def _from_word(w: Writer, word: Value, ctype: CType) -> Value:
    assert word.type == "i64", f"a C function is passed words, not {word}"
    if ctype is POINTER:
        return w.convert("inttoptr", word, "ptr")
    return word if _TYPES[ctype] == "i64" else w.convert("trunc", word, _TYPES[ctype])


def _to_word(w: Writer, x: Value) -> Value:
    if x.element == "i64":
        return x
    return w.convert("ptrtoint" if x.element == "ptr" else "sext", x, "i64")


def call(w: Writer, callee: str | Value, prototype: Prototype, words: list[Value]) -> Value:
    """`callee` is a name or a pointer. A function with no result gives 0."""
    ctypes = list(prototype.parameters)
    result, parameters = _TYPES[prototype.result], [_TYPES[ctype] for ctype in ctypes]
    if prototype.variadic:
        ctypes += [prototype.variadic] * (len(words) - len(ctypes))
        parameters.append("...")
    assert len(words) == len(ctypes), f"{callee} takes {len(ctypes)} arguments, not {len(words)}"
    args = [_from_word(w, word, ctype) for word, ctype in zip(words, ctypes, strict=True)]
    function = w.declare(callee, result, parameters) if isinstance(callee, str) else callee.text
    spelled = f"{result} ({', '.join(parameters)})" if prototype.variadic else result
    instruction = f"call {spelled} {function}({', '.join(map(str, args))})"
    if prototype.result is VOID:
        w.do(instruction)
        return literal(0, "i64")
    return _to_word(w, w.emit(instruction, result))
