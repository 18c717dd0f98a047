"""Evaluating what depends on constants alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.deferred import Contents, joined, steps_of
from onnxite.graph.evaluator import deferred
from onnxite.graph.limits import Allowance
from onnxite.graph.primitives import is_constant
from onnxite.graph.tensor import stored
from onnxite.symbolic import Expr, rewriter, walk
from onnxite.target.costs import Costs, FoldingCosts

_MOST_STEPS = 8  # of a deferred constant: each request takes them all again


def count_weights(graph: Graph) -> Graph:
    """Note the size of the model's own constants, which bounds what passes may make of them."""
    read = {x for node in graph.body.walk() for x in node.inputs()}
    return replace(
        graph, weight_bytes=sum(x.constant.nbytes for x in read if x.constant is not None)
    )


def _bytes(tensor: Tensor) -> int:
    """Small integers count by their bits, as in a model's file."""
    dtype = tensor.dtype
    return tensor.likely_size * (dtype.bits if dtype.is_integer else 8 * dtype.itemsize) // 8


def _worth_folding(node: nodes.Compute, views: bool, costs: FoldingCosts) -> bool:
    if not is_constant(node) or (isinstance(node.body, Read) and not views):
        return False
    budget = sum(map(_bytes, node.inputs())) * (costs.most_growth if views else 1)
    return _bytes(node.output) <= max(budget, costs.always_worth_storing)


def _stored(contents: Contents, x: Tensor) -> Tensor:
    is_shallow = steps_of(contents) <= _MOST_STEPS
    return stored(contents if is_shallow else np.asarray(contents), x.dtype, x.name)


def fold_constants(
    graph: Graph, costs: Costs, keep: Callable[[nodes.Compute], bool] = lambda _: False
) -> Graph:
    """Before fusion. Besides the nodes to `keep`, it leaves results that grow, and rearrangements:
    their users may read the small original, as a product does with half-precision weights.
    """
    return _folded(graph, costs.folding, keep, views=False)


def fold_views(graph: Graph, costs: Costs) -> Graph:
    """After fusion, for what no user has taken in."""
    return _folded(graph, costs.folding, lambda _: False, views=True)


def _folded(
    graph: Graph, costs: FoldingCosts, keep: Callable[[nodes.Compute], bool], *, views: bool
) -> Graph:
    folded: dict[Tensor, Tensor] = {}
    allowance = Allowance(graph.weight_bytes)
    joins = [node for node in graph.body.walk() if isinstance(node, nodes.Concat)]
    parts = {x for node in joins for x in node.operands}  # no user can read through a `Concat`

    def redirect(node: Expr) -> Expr | None:
        if isinstance(node, Read) and node.tensor in folded:
            return folded[node.tensor][node.args]
        return None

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
                and _worth_folding(node, views or node.output in parts, costs)
                and not keep(node)
                and allowance.spend(node)
            ):
                folded[node.output] = _stored(deferred(node), node.output)
            elif (
                isinstance(node, nodes.Concat)
                and len(arrays) == len(node.operands)
                and allowance.spend(node)
            ):
                (x,) = node.outputs
                folded[x] = _stored(joined(arrays, node.axis), x)
            else:
                kept.append(node)
        return nodes.Region(tuple(kept), current(region.results))

    return replace(graph, body=fold(graph.body))
