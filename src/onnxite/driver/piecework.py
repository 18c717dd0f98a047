"""Compiling one piece of a program, in a worker or not."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

from onnxite.driver.pieces import Piece, request
from onnxite.driver.workers import serve
from onnxite.platforms import GUESTS, default_float_mode

with default_float_mode():  # Python rounds a module's constants as it imports it
    from onnxite import codegen
    from onnxite.cpu import native
    from onnxite.cpu.back_end import CpuBackEnd
    from onnxite.loops import Module
    from onnxite.lowering.checked import checked
    from onnxite.lowering.kernel import Kernel
    from onnxite.lowering.launches import hide_names
    from onnxite.symbolic import Var
    from onnxite.target import Target

_back_end = cache(CpuBackEnd)


def _object(
    module: Module, target: Target, is_checked: bool = False, effort: codegen.Effort = "usual"
) -> bytes:
    text = codegen.to_llvm(checked(module) if is_checked else module, target)
    return codegen.to_object(text, target, "least" if is_checked else effort)


def _kernel(
    _: Any, kernel: Kernel[Any], symbols: tuple[Var, ...], name: str, is_checked: bool
) -> Piece:
    """Its first argument has only made the kernel's variables, in the order of their ages."""
    hide_names(symbols)
    code = _back_end(kernel.target).code_of(kernel, name, symbols)
    needs = {x.name: request("routine", x, kernel.target, is_checked) for x in code.routines}
    facts = pickle.dumps((code.note, symbols, code.flops, code.density))
    return Piece(_object(Module([*code.functions]), kernel.target.strict, is_checked), needs, facts)


def _routine(routine: Any, target: Target, is_checked: bool) -> Piece:
    module = Module([_back_end(target).function_of(routine)])
    if target.has_relaxed_fma and not codegen.suits_relaxed(codegen.to_llvm(module, target)):
        target = target.strict
    return Piece(_object(module, target, is_checked, "full"), {}, b"")


def _text(text: str, target: Target, effort: codegen.Effort) -> Piece:
    return Piece(codegen.to_object(text, target, effort), {}, b"")


def _runtime(target: Target) -> Piece:
    return Piece(_object(native.runtime_module(target), target), {}, b"")


def _bridge(target: Target) -> Piece:
    if target.platform in GUESTS:  # no Python calls it there
        return Piece(b"", {}, b"")
    return Piece(_object(native.bridge_module(target), target), {}, b"")


_KINDS: dict[str, Callable[..., Piece]] = {
    function.__name__[1:]: function for function in (_kernel, _routine, _text, _runtime, _bridge)
}


def compiled(text: bytes) -> bytes:
    """The answer to a request."""
    kind, arguments = pickle.loads(text)
    return pickle.dumps(tuple(_KINDS[kind](*arguments)))


def work(parents_import: int) -> None:
    """What a worker does."""
    codegen.load_llvm()
    serve(compiled, parents_import)
