"""Graph to graph: fold, fuse, choose layouts, and pack the operands of products."""

from __future__ import annotations

from onnxite.cpu.chains.forming import form_chains
from onnxite.cpu.layout import lay_out
from onnxite.cpu.products.integers import keep_integer
from onnxite.cpu.winograd.choosing import use_winograd
from onnxite.graph import Graph
from onnxite.passes.cleanup import fold_constants, isolate_results, remove_unused, weigh
from onnxite.passes.fusion import fuse
from onnxite.passes.logarithms import sharpen_logarithms
from onnxite.passes.siblings import merge_siblings
from onnxite.target import Target


def optimize(graph: Graph, target: Target, *, fast_conv: bool = True) -> Graph:
    graph = sharpen_logarithms(weigh(graph))
    graph = fold_constants(keep_integer(remove_unused(graph), target), views=False)
    graph = fuse(isolate_results(graph), target)
    graph = isolate_results(fold_constants(graph, views=True))
    graph = remove_unused(lay_out(merge_siblings(graph, target), target))
    return form_chains(use_winograd(graph, target) if fast_conv else graph, target)
