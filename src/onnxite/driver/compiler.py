"""The whole pipeline, from a graph to a program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from onnxite.driver.background import in_background
from onnxite.driver.lock import compiling
from onnxite.platforms import default_float_mode

with default_float_mode():  # Python rounds a module's constants as it imports it
    from onnxite import codegen, passes
    from onnxite.cpu import native
    from onnxite.driver.options import Options
    from onnxite.graph import Graph
    from onnxite.graph.verifier import verify
    from onnxite.loops import Module
    from onnxite.loops.printer import format_module
    from onnxite.lowering.checked import checked
    from onnxite.lowering.entry import Entry, in_own_float_mode
    from onnxite.lowering.outlining import outlined
    from onnxite.passes.cleanup import isolate_results
    from onnxite.runtime.program import Program
    from onnxite.target import TARGETS, Target


def _optimized(graph: Graph, options: Options) -> Graph:
    if options.optimize:
        graph = passes.optimize(graph, options.target, fast_conv=options.fast_conv)
    else:
        graph = isolate_results(graph)
    verify(graph)
    return graph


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
    graph = _optimized(graph, options)
    report("scheduling kernels")
    entry = Entry(graph, target)
    report("generating machine code")
    module = checked(entry.module) if options.checked else entry.module
    with in_background(entry.weights.block) as weights:  # LLVM and NumPy's copies release the GIL
        code = to_object(in_own_float_mode(outlined(module)), target, quick=options.checked)
        shared = _shared_objects(target.arch, target.platform)
    features = tuple(sorted(target.features))
    return Program(
        entry.plan, target.arch, features, code, *shared, weights[0], platform=target.platform
    )


def stage_text(graph: Graph, options: Options, stage: str) -> str:
    """The graph as it stands after a stage: graph, optimized, loops, llvm or asm."""
    return compiling.run(lambda: _stage_text(graph, options, stage))


def _stage_text(graph: Graph, options: Options, stage: str) -> str:
    if stage == "graph":
        return str(graph)
    graph = _optimized(graph, options)
    if stage == "optimized":
        return str(graph)
    module = Entry(graph, options.target).module
    if stage == "loops":
        return format_module(module)
    text = codegen.to_llvm(in_own_float_mode(outlined(module)), options.target)
    return text if stage == "llvm" else codegen.to_assembly(text, options.target)
