"""LLVM assembly to machine code."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, TypeAlias

from onnxite import platforms
from onnxite.target import Target

# The least is soon made, and slow to run. The full effort is for the hottest loops.
Effort: TypeAlias = Literal["least", "usual", "full"]

# Strength reduction, and the moving of operands next to their uses. They take half of LLVM's time,
# and gain little where addresses are split already.
_COSTLY = "lsr", "cgp"
_SCALAR_FLOAT_LOAD = re.compile(r"load(?= (float|double), ptr \S+, align 1)")


@cache
def load_llvm() -> Any:
    """A compile that finds all of its pieces in the cache never does."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@cache
def _machine(target: Target, level: int = 2) -> Any:
    llvm = load_llvm()
    features = [f"+{name}" for name in sorted(target.features)]
    triple = platforms.for_code(target.platform).triple.format(arch=target.arch)
    reloc = "static" if target.is_wasm else "pic"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=",".join(features), opt=level, reloc=reloc, codemodel="small"
    )


def _optimized(text: str, target: Target) -> Any:
    """Schedules emit explicit vectors and hoist invariants, so little is left for LLVM's passes."""
    llvm, machine = load_llvm(), _machine(target)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()  # a fault that reached the back end would end the process
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder:
        passes.run(module, builder)
    return module


@contextmanager
def _without(passes: Sequence[str]) -> Iterator[None]:
    """LLVM has such switches only for the whole process, where another library may use it too."""
    try:
        for name in passes:
            load_llvm().set_option("onnxite", f"-disable-{name}=true")
        yield
    finally:
        for name in passes:
            load_llvm().set_option("onnxite", f"-disable-{name}=false")


def to_object(text: str, target: Target, effort: Effort = "full") -> bytes:
    """A relocatable object."""
    if effort == "least":  # the fast selector would fold such a load into a blend, of 16 bytes
        text = _SCALAR_FLOAT_LOAD.sub("load volatile", text)
    with _optimized(text, target) as module, _without(_COSTLY if effort == "usual" else ()):
        return bytes(_machine(target, 0 if effort == "least" else 2).emit_object(module))


def to_assembly(text: str, target: Target) -> str:
    with _optimized(text, target) as module:
        return str(_machine(target).emit_assembly(module))
