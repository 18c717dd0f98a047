"""A model's layers: its products with weights, which a precision may narrow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from onnxite.dtypes import float32
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.passes.back_end import BackEnd
from onnxite.passes.sums import is_fixed, is_product
from onnxite.symbolic import Expr, Reduce, find, walk


@dataclass(frozen=True, eq=False)
class Layer:
    name: str  # the model's node, which may hold several
    key: str  # its own, and the same in each compile of the model
    node: nodes.Compute
    total: Reduce
    activations: Expr
    weights: Expr


def _sources(value: Expr) -> Iterator[Tensor]:
    """The tensors whose elements it is made of. Those that only choose among them do not count."""
    parts = walk(value, into=lambda part: not isinstance(part, Read))
    return (part.tensor for part in parts if isinstance(part, Read))


def find_layers(graph: Graph, back_end: BackEnd) -> dict[nodes.Node, Layer]:
    """Before fusion, and in program order."""
    fixed: set[Tensor] = set()  # derived from constants
    chosen: set[Tensor] = set()  # likewise, but that data may choose among them
    layers: dict[nodes.Node, Layer] = {}
    seen = Counter[str]()

    def is_chosen(value: Expr) -> bool:
        return value.reads and all(x.constant is not None or x in chosen for x in _sources(value))

    for node in graph.body.walk():
        if not isinstance(node, nodes.Compute):
            continue
        sums = find(Reduce, node.body)
        if node.body.reads and is_fixed(node.body, fixed):
            fixed.add(node.output)
            chosen.add(node.output)
        elif not sums and is_chosen(node.body):
            chosen.add(node.output)
        elif len(sums) == 1 and is_product(total := sums[0]) and total.dtype is float32:
            activations, weights = sorted(
                total.body.args, key=lambda side: (is_fixed(side, fixed), is_chosen(side))
            )
            if is_fixed(weights, fixed):
                is_layer = back_end.fast_product(node.axes, node.body, fixed) is not None
            else:
                is_layer = is_chosen(weights)
            if is_layer:
                name = node.origins[0] if node.origins else f"Product {len(layers)}"
                layers[node] = Layer(
                    name, f"{seen[name]} {name}", node, total, activations, weights
                )
                seen[name] += 1
    return layers


def last_layers(graph: Graph, layers: dict[nodes.Node, Layer]) -> set[str]:
    """The names of those that no other layer follows."""
    followed: set[Tensor] = set()
    feeding: set[nodes.Node] = set()

    def visit(region: nodes.Region) -> None:
        for node in reversed(region.nodes):
            if not followed.isdisjoint(node.outputs):
                feeding.add(node)
            for inner in node.regions:
                if node in feeding or isinstance(node, nodes.Loop):
                    followed.update(inner.results)
                visit(inner)
            if (
                node in feeding
                or node in layers
                or any(n in layers for r in node.regions for n in r.walk())
            ):
                followed.update(node.inputs())

    visit(graph.body)
    return {layer.name for node, layer in layers.items() if node not in feeding}
