"""Dropping what is unused, and giving each result a tensor of its own."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from onnxite.graph import Graph, Tensor, nodes
from onnxite.graph.primitives import define
from onnxite.symbolic import TRUE, Dim


def _updates(node: nodes.Node) -> bool:
    return any(isinstance(inner, nodes.Update) for inner in nodes.Region((node,), ()).walk())


def sizes_only(shape: Sequence[Dim]) -> nodes.Compute:
    """An empty tensor, from which a branch can still learn these sizes."""
    return define([0, *shape], lambda *_: False)


def _with_results(node: nodes.If, needed: Container[Tensor]) -> nodes.If:
    """Of a result that nothing reads, only the sizes that no other result tells are kept."""
    told = {dim for x in node.outputs if x in needed for dim in x.shape}
    outputs, arms = list[Tensor](), [([*r.nodes], list[Tensor]()) for r in node.regions]
    for position, x in enumerate(node.outputs):
        if x not in needed and told.issuperset(n for n in x.shape if n in node.symbols):
            continue
        is_whole = x in needed or 0 in x.shape
        outputs.append(x if is_whole else sizes_only(x.shape).output)
        for (body, results), region in zip(arms, node.regions, strict=True):
            results.append(region.results[position])
            if not is_whole:
                body.append(sizes_only(results[-1].shape))
                (results[-1],) = body[-1].outputs
    regions = tuple(nodes.Region(tuple(body), tuple(results)) for body, results in arms)
    return replace(node, outputs=tuple(outputs), regions=regions)


def _pruned(region: nodes.Region, needed: set[Tensor], has_states: bool) -> nodes.Region:
    needed.update(region.results)
    kept = []
    for node in reversed(region.nodes):
        if isinstance(node, nodes.Check) and node.condition is TRUE:
            continue
        is_idle = node.outputs and not node.binds and needed.isdisjoint(node.outputs)
        if is_idle and not (has_states and _updates(node)):
            continue
        if isinstance(node, nodes.If):
            node = _with_results(node, needed)
        if node.regions:
            regions = tuple(_pruned(r, needed, has_states) for r in node.regions)
            node = replace(node, regions=regions)
        needed.update(node.inputs())
        kept.append(node)
    return nodes.Region(tuple(reversed(kept)), region.results)


def remove_unused(graph: Graph) -> Graph:
    """Drop what no output or check needs. Symbols stay bound, since shapes may hold them."""
    return replace(graph, body=_pruned(graph.body, set(), bool(graph.states)))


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
