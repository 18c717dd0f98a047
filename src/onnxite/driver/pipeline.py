"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from onnxite.cpu.attention.caches import store_caches
from onnxite.cpu.attention.finding import find_attention
from onnxite.cpu.back_end import CpuBackEnd
from onnxite.cpu.chains.forming import form_chains
from onnxite.cpu.chains.nans import settle_nans
from onnxite.cpu.layout import lay_out
from onnxite.cpu.long_sums import cut_long_sums
from onnxite.cpu.narrow.choosing import narrow_products
from onnxite.cpu.products.choosing import find_products
from onnxite.cpu.products.integers import keep_integer
from onnxite.cpu.products.packing import pack_products
from onnxite.cpu.products.splitting import split_deep_products
from onnxite.cpu.winograd.choosing import use_winograd
from onnxite.driver.options import Options
from onnxite.graph import Graph
from onnxite.graph.verifier import verify
from onnxite.passes.cleanup import isolate_results, remove_unused
from onnxite.passes.folding import count_weights, fold_constants, fold_views
from onnxite.passes.fusion import fuse
from onnxite.passes.last_rows import keep_last_rows
from onnxite.passes.logarithms import sharpen_logarithms
from onnxite.passes.precisions import assign_precisions
from onnxite.passes.requantizing import shorten_requantizing
from onnxite.passes.siblings import merge_siblings
from onnxite.passes.states.keeping import keep_states

VERIFY_EACH_PASS = False  # the tests set it; otherwise a checked build alone does so


Run: TypeAlias = Callable[[Graph, CpuBackEnd, Options], Graph]


class Pass(NamedTuple):
    name: str
    run: Run
    applies: Callable[[Options], bool] = lambda options: options.optimize


def _alone(run: Callable[[Graph], Graph]) -> Run:
    return lambda graph, *_: run(graph)


def _for_cpu(run: Callable[[Graph, CpuBackEnd], Graph]) -> Run:
    return lambda graph, cpu, _: run(graph, cpu)


PASSES = (
    Pass("count-weights", _alone(count_weights)),
    Pass("logarithms", _alone(sharpen_logarithms)),
    Pass("prune", _alone(remove_unused)),
    Pass(
        "precisions",
        lambda graph, cpu, options: assign_precisions(graph, cpu, options.tuning),
        applies=lambda options: options.tuning.precision != "f32",
    ),
    Pass("integers", _for_cpu(keep_integer)),
    Pass(
        "last-rows",
        lambda graph, _, options: keep_last_rows(graph, options.last_rows),
        applies=lambda options: bool(options.last_rows),
    ),
    Pass(
        "states",
        lambda graph, _, options: keep_states(graph, options.state, lent=options.lends_state),
        applies=lambda options: bool(options.state),
    ),
    Pass("fold", lambda graph, cpu, _: fold_constants(graph, cpu.costs)),
    Pass("fuse", _for_cpu(fuse)),
    Pass("fold-views", lambda graph, cpu, _: fold_views(graph, cpu.costs)),
    Pass("requantize", _alone(shorten_requantizing)),
    Pass("isolate", _alone(isolate_results), applies=lambda _: True),
    Pass("siblings", _for_cpu(merge_siblings)),
    Pass("products", _for_cpu(find_products)),
    Pass("layout", _for_cpu(lay_out)),
    Pass("pack", _for_cpu(pack_products)),
    Pass("prune-folded", _alone(remove_unused)),
    Pass(
        "winograd",
        _for_cpu(use_winograd),
        applies=lambda options: options.optimize and options.fast_conv,
    ),
    Pass("attention", _for_cpu(find_attention)),
    Pass(
        "caches",
        lambda graph, _, options: store_caches(graph, options.state_precision),
        applies=lambda options: options.optimize and not options.lends_state,
    ),
    Pass("narrow", _for_cpu(narrow_products)),
    Pass("deep-products", _for_cpu(split_deep_products)),
    Pass("long-sums", _for_cpu(cut_long_sums)),
    Pass("chains", _for_cpu(form_chains)),
    Pass("nans", _alone(settle_nans)),
)


def optimize(graph: Graph, options: Options, last: str | None = None) -> Graph:
    """The graph after all the passes, or after the one named `last`."""
    back_end = CpuBackEnd(options.target)
    for step in PASSES:
        if step.applies(options):
            graph = step.run(graph, back_end, options)
        if VERIFY_EACH_PASS or options.checked or step is PASSES[-1]:
            verify(graph, f"after the pass {step.name!r}")
        if step.name == last:
            break
    return graph
