"""C functions are called with the types that their headers give."""

import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from onnxite import codegen, platforms
from onnxite.cpu.native.bridge import CPYTHON
from onnxite.driver import compiler
from onnxite.loops import Module
from onnxite.loops.externs import INT, STANDARD_C, Prototype
from onnxite.lowering.records import define
from onnxite.target import host


def test_a_pointer_is_passed_as_a_pointer():
    def copy(b, to, source, size):
        b.call("memcpy", to, source, size)

    assert "declare ptr @memcpy(ptr, ptr, i64)" in codegen.to_llvm(Module([define(copy)]), host())


def test_a_negative_int_comes_back_as_a_negative_word():
    def close(b, descriptor):
        b.return_if(True, b.call("close", descriptor))

    module = Module([define(close, "f", exported=True)], externs={"close": Prototype(INT, (INT,))})
    image = platforms.current().loader.load(compiler.to_object(module, host()))
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(image.addresses["f"])(-7) == -1


# `fits<RESULT, PARAMETERS...>(f)` says whether `f` has those kinds of types.
JUDGE = """
#include <Python.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <type_traits>
enum { VOID, INT = 4, INT64 = 8, SIZE = sizeof(void *), POINTER = -1 };
template <class T> constexpr int kind = std::is_pointer_v<T> ? POINTER : (int)sizeof(T);
template <> constexpr int kind<void> = VOID;
template <int...> struct List;
template <int... K, class R, class... P> constexpr bool fits(R (*)(P...)) {
    return std::is_same_v<List<K...>, List<kind<R>, kind<P>...>>;
}
template <int... K, class R, class... P> constexpr bool fitsVariadic(R (*)(P..., ...)) {
    return std::is_same_v<List<K...>, List<kind<R>, kind<P>...>>;
}
"""


def test_prototypes_agree_with_the_systems_headers():
    headers = Path(sysconfig.get_path("include"))
    if not shutil.which("c++") or not (headers / "Python.h").exists():
        pytest.skip("needs a C++ compiler and Python's headers")
    prototypes = {**STANDARD_C, **CPYTHON, **platforms.current().system_calls(host().arch).externs}
    del prototypes["__register_atfork"]  # no header declares it
    lines = [JUDGE]
    for name, x in prototypes.items():
        kinds = ", ".join(ctype.name for ctype in (x.result, *x.parameters))
        lines.append(f"static_assert({'fitsVariadic' if x.variadic else 'fits'}<{kinds}>({name}));")
    command = "c++", "-std=c++17", "-fsyntax-only", f"-I{headers}", "-x", "c++", "-"
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
