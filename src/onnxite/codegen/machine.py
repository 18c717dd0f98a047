"""LLVM assembly to machine code."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

from onnxite import platforms
from onnxite.target import Target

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
    triple = platforms.named(target.platform).triple.format(arch=target.arch)
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu, features=",".join(features), opt=level, reloc="pic", codemodel="small"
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


def to_object(text: str, target: Target, *, quick: bool = False) -> bytes:
    """A relocatable object. A `quick` one is soon made, and slow to run."""
    if quick:  # LLVM's fast selector would fold such a load into a blend, which reads 16 bytes
        text = _SCALAR_FLOAT_LOAD.sub("load volatile", text)
    with _optimized(text, target) as module:
        return bytes(_machine(target, 0 if quick else 2).emit_object(module))


def to_assembly(text: str, target: Target) -> str:
    with _optimized(text, target) as module:
        return str(_machine(target).emit_assembly(module))
