"""Putting a graph's calibrated layers on codes, so that no floats pass between them."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.passes.finiteness import Watch
from onnxite.passes.layers import Layer
from onnxite.passes.static_scales import Site, Sites, codes_of, decoded
from onnxite.symbolic import Expr, Reduce, is_op, rewriter
from onnxite.tuning import Scales


def _takes_codes(node: nodes.Node) -> bool:
    """Whether it is a residual's sum, or a window or its padding, which pass a small error on."""
    if not isinstance(node, nodes.Compute):
        return False
    return isinstance(node.body, Reduce) or is_op(node.body, "add") or is_op(node.body, "branch")


def _stored_as_floats(
    graph: Graph, layers: Container[nodes.Node], sites: Sites, static: Container[Layer]
) -> set[Tensor]:
    found = {*graph.inputs, *graph.outputs}
    found.update(use.site.tensor for layer, use in sites.uses.items() if layer not in static)
    on_codes = {layer.node for layer in sites.uses if layer in static}
    top = set(graph.body.nodes)
    for node in graph.body.walk():
        if node not in on_codes and (node in layers or node not in top or not _takes_codes(node)):
            found.update(node.inputs())
    return found


def with_static_layers(
    graph: Graph, layers: Mapping[nodes.Node, Layer], sites: Sites, scales: Mapping[Layer, Scales]
) -> Graph:
    """An image that need not be stored as floats gives its codes to all its later readers."""
    floats, watch = _stored_as_floats(graph, layers, sites, scales), Watch(graph)
    codes: dict[Site, Tensor] = {}
    images: dict[Tensor, Tensor] = {}

    def redirect(read: Expr) -> Expr | None:
        if isinstance(read, Read) and read.tensor in images:
            return images[read.tensor][read.args]
        return None

    def coding(site: Site, layer: Layer) -> list[nodes.Node]:
        made = [*watch.checks(site.tensor, layer.name), rounding := codes_of(site, scales[layer])]
        codes[site] = rounding.output
        if site.channels < site.tensor.rank - 1 and site.tensor not in floats:
            made.append(image := decoded(site, rounding.output, scales[layer]))
            images[site.tensor] = image.output
        return made

    body: list[nodes.Node] = []
    for node in graph.body.nodes:
        made, layer = [node], layers.get(node)
        if layer in scales and layer is not None:
            site = sites.uses[layer].site
            before = [] if site in codes else coding(site, layer)
            made = [*before, *(sites.on_codes(layer, codes[site], scales[layer]) or made)]
        elif not images.keys().isdisjoint(node.inputs()):
            made = [node.map(rewriter(redirect))]
        for new in made:
            watch.note(new)
        body += made
    return replace(graph, body=nodes.Region(tuple(body), graph.outputs))
