"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnxite.cpu.attention.finding import find_attention
from onnxite.cpu.back_end import CpuBackEnd
from onnxite.cpu.chains.forming import form_chains
from onnxite.cpu.chains.nans import settle_nans
from onnxite.cpu.layout import lay_out
from onnxite.cpu.long_sums import cut_long_sums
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
from onnxite.passes.logarithms import sharpen_logarithms
from onnxite.passes.siblings import merge_siblings

VERIFY_EACH_PASS = False  # the tests set it; otherwise a checked build alone does so


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph, CpuBackEnd], Graph]
    applies: Callable[[Options], bool] = lambda options: options.optimize


def _alone(run: Callable[[Graph], Graph]) -> Callable[[Graph, CpuBackEnd], Graph]:
    return lambda graph, _: run(graph)


PASSES = (
    Pass("count-weights", _alone(count_weights)),
    Pass("logarithms", _alone(sharpen_logarithms)),
    Pass("prune", _alone(remove_unused)),
    Pass("integers", keep_integer),
    Pass("fold", lambda graph, cpu: fold_constants(graph, cpu.costs)),
    Pass("fuse", fuse),
    Pass("fold-views", lambda graph, cpu: fold_views(graph, cpu.costs)),
    Pass("isolate", _alone(isolate_results), applies=lambda _: True),
    Pass("siblings", merge_siblings),
    Pass("products", find_products),
    Pass("layout", lay_out),
    Pass("pack", pack_products),
    Pass("prune-folded", _alone(remove_unused)),
    Pass("winograd", use_winograd, applies=lambda options: options.optimize and options.fast_conv),
    Pass("attention", _alone(find_attention)),
    Pass("deep-products", split_deep_products),
    Pass("long-sums", cut_long_sums),
    Pass("chains", form_chains),
    Pass("nans", _alone(settle_nans)),
)


def optimize(graph: Graph, options: Options, last: str | None = None) -> Graph:
    """The graph after all the passes, or after the one named `last`."""
    back_end = CpuBackEnd(options.target)
    for step in PASSES:
        if step.applies(options):
            graph = step.run(graph, back_end)
        if VERIFY_EACH_PASS or options.checked or step is PASSES[-1]:
            verify(graph, f"after the pass {step.name!r}")
        if step.name == last:
            break
    return graph
