"""From a graph to a program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from onnxite.driver.background import in_background
from onnxite.driver.lock import compiling
from onnxite.platforms import default_float_mode

with default_float_mode():  # Python rounds a module's constants as it imports it
    from onnxite import codegen
    from onnxite.cpu import native
    from onnxite.cpu.back_end import CpuBackEnd
    from onnxite.driver.options import Options
    from onnxite.driver.pipeline import PASSES, optimize
    from onnxite.errors import InputError
    from onnxite.graph import Graph
    from onnxite.loops import Module
    from onnxite.loops.printer import format_module
    from onnxite.lowering.checked import checked
    from onnxite.lowering.entry import in_own_float_mode, lower
    from onnxite.lowering.outlining import outlined
    from onnxite.runtime.program import Program
    from onnxite.target import TARGETS, Target

_PASS_NAMES = [step.name for step in PASSES]
STAGES = ("graph", *_PASS_NAMES, "optimized", "loops", "llvm", "asm")


def to_object(module: Module, target: Target, *, quick: bool = False) -> bytes:
    return compiling.run(
        lambda: codegen.to_object(codegen.to_llvm(module, target), target, quick=quick)
    )


@cache
def _shared_objects(arch: str, platform: str) -> tuple[bytes, bytes]:
    """The runtime and the bridge serve every model in a process, so they ask least of the CPU."""
    target = min((t for t in TARGETS.values() if t.arch == arch), key=lambda t: len(t.features))
    target = replace(target, platform=platform)
    modules = native.runtime_module(target), native.bridge_module()
    runtime, bridge = (to_object(module, target) for module in modules)
    return runtime, bridge


def build(
    graph: Graph, options: Options, report: Callable[[str], None] = lambda _: None
) -> Program:
    """`report` hears of each step as it starts."""
    return compiling.run(lambda: _build(graph, options, report))


def _build(graph: Graph, options: Options, report: Callable[[str], None]) -> Program:
    target = options.target
    report("optimizing the graph")
    graph = optimize(graph, options)
    report("scheduling kernels")
    module, plan, constants = lower(graph, CpuBackEnd(target))
    plan = replace(plan, precision=options.tuning.precision, widened=options.tuning.widened)
    report("generating machine code")
    module = checked(module) if options.checked else module
    with in_background(constants.block) as weights:  # LLVM and NumPy's copies release the GIL
        code = to_object(in_own_float_mode(outlined(module)), target, quick=options.checked)
        shared = _shared_objects(target.arch, target.platform)
    features = tuple(sorted(target.features))
    return Program(plan, target.arch, features, code, *shared, weights[0], platform=target.platform)


def stage_text(graph: Graph, options: Options, stage: str) -> str:
    """The graph as it stands after one of `STAGES`."""
    return compiling.run(lambda: _stage_text(graph, options, stage))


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
    module = lower(graph, CpuBackEnd(options.target)).module
    if stage == "loops":
        return format_module(module)
    text = codegen.to_llvm(in_own_float_mode(outlined(module)), options.target)
    return text if stage == "llvm" else codegen.to_assembly(text, options.target)
