"""From a graph to a program."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from onnxite import platforms
from onnxite.driver.background import in_background
from onnxite.driver.lock import compiling
from onnxite.driver.pieces import Pieces, request
from onnxite.driver.shared_code import SharedCode
from onnxite.platforms import default_float_mode

with default_float_mode():  # Python rounds a module's constants as it imports it
    from onnxite import codegen
    from onnxite.cpu.back_end import CpuBackEnd
    from onnxite.driver import piecework
    from onnxite.driver.options import Options
    from onnxite.driver.pipeline import PASSES, optimize
    from onnxite.dtypes import Array
    from onnxite.errors import InputError
    from onnxite.graph import Graph
    from onnxite.loops import Module
    from onnxite.loops.printer import format_module
    from onnxite.lowering.checked import checked
    from onnxite.lowering.entry import in_own_float_mode, lower
    from onnxite.lowering.kernel import Kernel
    from onnxite.lowering.launches import KernelFacts
    from onnxite.lowering.outlining import outlined
    from onnxite.runtime.abi import ENTRY
    from onnxite.runtime.program import Follower, Program, allocate_weights
    from onnxite.symbolic import Var
    from onnxite.target import Target

_PASS_NAMES = [step.name for step in PASSES]
STAGES = ("graph", *_PASS_NAMES, "optimized", "loops", "llvm", "asm")


def to_object(module: Module, target: Target) -> bytes:
    return compiling.run(lambda: codegen.to_object(codegen.to_llvm(module, target), target))


def build(
    graph: Graph,
    options: Options,
    report: Callable[[str], None] = lambda _: None,
    pieces: Pieces | None = None,
    follower: Follower | None = None,
) -> Program:
    """`report` hears of each step as it starts. `pieces` may have started on the shared code."""
    with nullcontext(pieces) if pieces else Pieces() as own:
        return compiling.run(lambda: _build(graph, options, report, own, follower))


def _build(
    graph: Graph,
    options: Options,
    report: Callable[[str], None],
    pieces: Pieces,
    follower: Follower | None,
) -> Program:
    target, shared = options.target, SharedCode(options.target, pieces)

    def order(kernel: Kernel[Any], symbols: tuple[Var, ...]) -> None:
        ages = sorted(kernel.canonical.parts, key=lambda part: part.serial)
        pieces.add(
            kernel.name,
            partial(request, "kernel", ages, kernel, symbols, kernel.name, options.checked),
        )

    report("optimizing the graph")
    graph = optimize(graph, options)
    report("generating machine code")
    lowered = lower(graph, CpuBackEnd(target), order)
    del graph
    module = checked(lowered.module, {*lowered.kernels}) if options.checked else lowered.module
    module = outlined(module)
    # A long entry is nearly all calls, which gain nothing by LLVM's effort.
    is_quick = options.checked or len(module.functions) > 1
    text = codegen.to_llvm(in_own_float_mode(module), target.strict)
    entry = f"entry_{hashlib.sha256(text.encode()).hexdigest()}"
    pieces.add(
        entry, partial(request, "text", text, target.strict, "least" if is_quick else "usual")
    )
    weights = allocate_weights(lowered.weights.size)
    with in_background(partial(_populate, weights)):
        lowered.weights.fill(weights, follower)  # while the workers compile
    done = pieces.finish(piecework.compiled)
    routines = sorted({name for kernel in lowered.kernels for name in done[kernel].needs})
    objects = [done[name].code for name in (entry, *lowered.kernels, *routines)]
    code = platforms.for_code(target.platform).linking().joined(objects, [ENTRY])
    plan = lowered.plan(
        {name: KernelFacts(*pickle.loads(done[name].facts)) for name in lowered.kernels}
    )
    plan = replace(plan, precision=options.tuning.precision, widened=options.tuning.widened)
    parts = tuple(sorted(target.features)), code, *shared.objects(done), weights
    return Program(plan, target.arch, *parts, platform=target.platform)


def _populate(block: Array) -> None:
    """The first touch of a page may cost more than filling it."""
    if here := platforms.find():
        here.memory.populate(block.ctypes.data, block.size)


def stage_text(graph: Graph, options: Options, stage: str) -> str:
    """The graph as it stands after one of `STAGES`."""
    return compiling.run(lambda: _stage_text(graph, options, stage))


def _as_one_module(graph: Graph, target: Target) -> Module:
    back_end, whole = CpuBackEnd(target), {}

    def order(kernel: Kernel[Any], symbols: tuple[Var, ...]) -> None:
        code = back_end.code_of(kernel, kernel.name, symbols)
        routines = (back_end.function_of(x) for x in code.routines if x.name not in whole)
        for function in (*routines, *code.functions):
            whole[function.name] = replace(function, exported=False)

    entry = lower(graph, back_end, order).module
    return replace(entry, functions=[*whole.values(), *entry.functions])


def _stage_text(graph: Graph, options: Options, stage: str) -> str:
    if stage not in STAGES:
        raise InputError(f"unknown stage {stage!r}; choose from {', '.join(STAGES)}")
    if stage == "graph":
        return str(graph)
    if stage in _PASS_NAMES:
        return str(optimize(graph, options, last=stage))
    graph = optimize(graph, options)
    if stage == "optimized":
        return str(graph)
    module = _as_one_module(graph, options.target)
    if stage == "loops":
        return format_module(module)
    text = codegen.to_llvm(in_own_float_mode(outlined(module)), options.target)
    return text if stage == "llvm" else codegen.to_assembly(text, options.target)
