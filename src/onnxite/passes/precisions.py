"""Giving each layer its precision; or, for a study, the means to observe or to switch them."""

from __future__ import annotations

from dataclasses import replace

from onnxite.dtypes import Precision, int32
from onnxite.graph import Graph, Tensor, nodes
from onnxite.graph.boundary import describe
from onnxite.passes.back_end import BackEnd
from onnxite.passes.cleanup import remove_unused
from onnxite.passes.embeddings import Embeddings
from onnxite.passes.layers import Layer, find_layers, last_layers
from onnxite.passes.static_layers import with_static_layers
from onnxite.passes.static_scales import Site, Sites, codes_of
from onnxite.passes.sums import points
from onnxite.symbolic import equal
from onnxite.tuning import SWITCHES, Scales, Tuning, wider_than


class _Assigner:
    def __init__(self, graph: Graph, back_end: BackEnd, tuning: Tuning) -> None:
        self._graph, self._back_end, self._tuning = graph, back_end, tuning
        self._layers = find_layers(graph, back_end)
        self._precisions: dict[str, Precision] = {}
        self._sites = Sites(graph, self._layers if tuning.needs_sites else {}, back_end)
        last = last_layers(graph, self._layers) if tuning.precision == "int4" else set()
        self._narrowest: dict[str, Precision] = {
            layer.name: "int8" if layer.name in last else tuning.precision
            for layer in self._layers.values()
        }
        self._lookups: dict[nodes.Node, nodes.Compute] = {}
        self._embeddings = Embeddings({points(x.total.axes) for x in self._layers.values()})
        if tuning.precision == "int4":
            for node in graph.body.walk():
                if narrow := self._embeddings.narrowed(node):
                    self._lookups[node] = narrow
                    self._narrowest.setdefault(self._name(node), "int8")

    def _name(self, node: nodes.Node) -> str:
        layer = self._layers.get(node)
        return layer.name if layer else node.origins[0] if node.origins else "Lookup"

    def _precision(self, node: nodes.Node) -> Precision:
        name = self._name(node)
        return self._tuning.widened.get(name, self._narrowest[name])

    def _scales(self, layer: Layer | None) -> tuple[Site, Scales] | None:
        if layer is None or layer not in self._sites.uses:
            return None
        site = self._sites.uses[layer].site
        scales = self._tuning.scales.get(self._sites.keys[site])
        fits = scales is not None and len(scales.steps) == site.tensor.shape[site.channels]
        return (site, scales) if scales is not None and fits else None

    def _marked(self, node: nodes.Node, precision: Precision, name: str) -> nodes.Node:
        """A back end narrows a product by its origin."""
        if node in self._lookups:
            return node if precision == "f32" else self._lookups[node]
        self._precisions[name] = precision
        return replace(node, origins=(name,))

    def assigned(self) -> Graph:
        def visit(region: nodes.Region) -> nodes.Region:
            body = []
            for node in region.nodes:
                if node in self._layers or node in self._lookups:
                    node = self._marked(node, self._precision(node), self._name(node))
                body.append(node)
            return nodes.Region(tuple(body), region.results)

        graph = self._graph
        if self._tuning.scales:
            narrow = (x for x in self._sites.uses if self._precision(x.node) != "f32")
            scales = {x: found[1] for x in narrow if (found := self._scales(x))}
            graph = with_static_layers(graph, self._layers, self._sites, scales)
        graph = replace(graph, rounded_tables=self._embeddings.tables)
        return replace(graph.with_regions(visit), precisions=self._precisions)

    def observed(self) -> Graph:
        """Its outputs are the sites, named by their keys."""
        graph, sites = self._graph, self._sites.keys
        infos = tuple(describe(key, site.tensor) for site, key in sites.items())
        body = nodes.Region(graph.body.nodes, tuple(site.tensor for site in sites))
        return replace(graph, body=body, signature=replace(graph.signature, outputs=infos))

    def _at(self, node: nodes.Node, precision: Precision) -> list[nodes.Node]:
        layer = self._layers.get(node)
        if layer and precision != "f32" and (found := self._scales(layer)):
            coding = codes_of(*found)
            if static := self._sites.on_codes(layer, coding.output, found[1]):
                return [coding, *static]
        return [self._marked(node, precision, f"{self._name(node)} in {precision}")]

    def switched(self) -> Graph:
        """A further input says, for each name in the metadata, how many steps wider it runs."""
        graph, numbers = self._graph, {name: i for i, name in enumerate(self._narrowest)}
        switches = Tensor(int32, [len(numbers)], SWITCHES)

        def visit(node: nodes.Node) -> nodes.Node:
            if node not in self._layers and node not in self._lookups:
                return node
            name = self._name(node)
            *narrow, _ = self._narrowest[name], *wider_than(self._narrowest[name])
            arm = self._at(node, "f32")
            for steps, precision in reversed([*enumerate(narrow)]):
                is_chosen = equal(switches[numbers[name]], steps)
                arm = [nodes.either(is_chosen, self._at(node, precision), arm)]
            return arm[0]

        inputs = (*graph.signature.inputs, describe(SWITCHES, switches))
        return replace(
            graph.with_nodes(visit),
            inputs=(*graph.inputs, switches),
            signature=replace(graph.signature, inputs=inputs, metadata=self._narrowest),
            precisions=self._precisions,
        )


def assign_precisions(graph: Graph, back_end: BackEnd, tuning: Tuning) -> Graph:
    assigner = _Assigner(graph, back_end, tuning)
    ways = {None: assigner.assigned, "sites": assigner.observed, "switches": assigner.switched}
    return remove_unused(ways[tuning.study]())
