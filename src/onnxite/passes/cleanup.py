"""Passes that need no knowledge of the target."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.evaluator import evaluate_compute
from onnxite.graph.limits import Allowance
from onnxite.graph.primitives import define, is_constant
from onnxite.graph.tensor import stored
from onnxite.symbolic import TRUE, Expr, rewriter, walk

_ALWAYS_WORTH_STORING = 1 << 16  # bytes
_MOST_GROWTH = 16  # in bytes stored, where the other choice is to compute them on every run


def remove_unused(graph: Graph) -> Graph:
    """Drop what no output or check needs. Symbols stay bound, since shapes may hold them."""
    needed: set[Tensor] = set()

    def prune(region: nodes.Region) -> nodes.Region:
        needed.update(region.results)
        kept = []
        for node in reversed(region.nodes):
            if isinstance(node, nodes.Check) and node.condition is TRUE:
                continue
            if node.outputs and not node.binds and needed.isdisjoint(node.outputs):
                continue
            if node.regions:
                node = replace(node, regions=tuple(map(prune, node.regions)))
            needed.update(node.inputs())
            kept.append(node)
        return nodes.Region(tuple(reversed(kept)), region.results)

    return replace(graph, body=prune(graph.body))


def weigh(graph: Graph) -> Graph:
    """Note the size of the model's own constants, which bounds what passes may make of them."""
    read = {x for node in graph.body.walk() for x in node.inputs()}
    return replace(
        graph, weight_bytes=sum(x.constant.nbytes for x in read if x.constant is not None)
    )


def _bytes(tensor: Tensor) -> int:
    """Small integers count as packed, which is how products hold them."""
    dtype = tensor.dtype
    return tensor.likely_size * (dtype.bits if dtype.is_integer else 8 * dtype.itemsize) // 8


def _worth_folding(node: nodes.Compute, views: bool) -> bool:
    if not is_constant(node) or (isinstance(node.body, Read) and not views):
        return False
    budget = sum(map(_bytes, node.inputs())) * (_MOST_GROWTH if views else 1)
    return _bytes(node.output) <= max(budget, _ALWAYS_WORTH_STORING)


def fold_constants(
    graph: Graph, *, views: bool, keep: Callable[[nodes.Compute], bool] = lambda _: False
) -> Graph:
    """Evaluate what depends on constants alone, except the nodes to `keep`.

    Before fusion (`views` false), results that grow, and mere rearrangements, are left: their
    users may read the small original, as a product does with half-precision weights.
    """
    folded: dict[Tensor, Tensor] = {}
    allowance = Allowance(graph.weight_bytes)
    joins = [node for node in graph.body.walk() if isinstance(node, nodes.Concat)]
    parts = {x for node in joins for x in node.operands}  # no user can read through a `Concat`

    def redirect(node: Expr) -> Expr | None:
        is_folded = isinstance(node, Read) and node.tensor in folded
        return folded[node.tensor][node.args] if isinstance(node, Read) and is_folded else None

    def current(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(folded.get(x, x) for x in tensors)

    def fold(region: nodes.Region) -> nodes.Region:
        kept = []
        for node in region.nodes:
            if any(isinstance(e, Read) and e.tensor in folded for e in walk(*node.expressions)):
                node = node.map(rewriter(redirect))
            if node.operands or node.regions:
                regions = tuple(map(fold, node.regions))
                node = replace(node, operands=current(node.operands), regions=regions)
            arrays = [x.constant for x in node.operands if x.constant is not None]
            if (
                isinstance(node, nodes.Compute)
                and _worth_folding(node, views or node.output in parts)
                and not keep(node)
                and allowance.spend(node)
            ):
                x = node.output
                folded[x] = stored(evaluate_compute(node, {}), x.dtype, x.name)
            elif (
                isinstance(node, nodes.Concat)
                and len(arrays) == len(node.operands)
                and allowance.spend(node)
            ):
                (x,) = node.outputs
                folded[x] = stored(np.concatenate(arrays, node.axis), x.dtype, x.name)
            else:
                kept.append(node)
        return nodes.Region(tuple(kept), current(region.results))

    return replace(graph, body=fold(graph.body))


def copy_of(x: Tensor) -> nodes.Compute:
    return define(x.shape, lambda *at: x[at], x.name)


def isolate_results(graph: Graph) -> Graph:
    """Make each result of a region a tensor of its own, made there, which lowering relies on."""

    def isolate(region: nodes.Region, states: tuple[Tensor, ...] = ()) -> nodes.Region:
        body = []
        for node in region.nodes:
            if node.regions:
                inner = node.states if isinstance(node, nodes.Loop) else ()
                node = replace(node, regions=tuple(isolate(r, inner) for r in node.regions))
            body.append(node)
        unclaimed = {x for node in body for x in node.outputs}
        results = []
        for position, x in enumerate(region.results):
            if x in unclaimed:
                unclaimed.remove(x)
            elif x not in states[position : position + 1]:  # a state that is kept needs no copy
                body.append(copy_of(x))
                x = body[-1].outputs[0]
            results.append(x)
        return nodes.Region(tuple(body), tuple(results))

    return replace(graph, body=isolate(graph.body))
