"""Outputs of which only the last row is wanted, as of a language model's logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxite.errors import InputError
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.primitives import define
from onnxite.passes.cleanup import remove_unused
from onnxite.runtime.containers import first_ports
from onnxite.symbolic import Expr, Reduce, as_index, find, rewriter


class _Cutter:
    """The cut moves up through maps, and into the first sum, which then has one row to compute."""

    def __init__(self, graph: Graph, region: nodes.Region) -> None:
        self._graph, self._readers = graph, graph.reader_counts()
        self._makers = {x: node for node in region.nodes for x in node.outputs}
        self._branches: dict[nodes.Node, nodes.Node] = {}
        self._region, self._added = region, list[nodes.Node]()

    def cut(self, positions: Sequence[int], axis: int) -> nodes.Region:
        results = list(self._region.results)
        for position in positions:
            results[position] = self._last(results[position], axis % results[position].rank)
        body = (self._branches.get(node, node) for node in self._region.nodes)
        return nodes.Region((*body, *self._added), tuple(results))

    def _has_further_use(self, x: Tensor, axis: int, maker: nodes.If) -> bool:
        """Whether a later node needs the size that the branch learns from `x`."""
        later = nodes.Region(self._region.nodes[self._region.nodes.index(maker) + 1 :], ())
        return (size := x.shape[axis]) in maker.symbols and any(
            size in as_index(dim).free
            for node in later.walk()
            for dim in (*node.symbols_used, *[n for y in node.outputs for n in y.shape])
        )

    def _last(self, x: Tensor, axis: int) -> Tensor:
        maker = self._makers.get(x) if self._readers[x] == 1 else None
        shape, last = [*x.shape[:axis], 1, *x.shape[axis + 1 :]], as_index(x.shape[axis]) - 1
        if isinstance(maker, nodes.If) and not self._has_further_use(x, axis, maker):
            node, position = self._branches.get(maker, maker), maker.outputs.index(x)
            arms = tuple(_Cutter(self._graph, r).cut([position], axis) for r in node.regions)
            outputs = tuple(Tensor(x.dtype, shape) if y is x else y for y in node.outputs)
            self._branches[maker] = replace(node, regions=arms, outputs=outputs)
            return outputs[position]

        def earlier(read: Expr) -> Expr | None:
            if not isinstance(read, Read) or read.tensor not in self._makers:
                return None
            ends = [d for d, n in enumerate(read.tensor.shape) if read.args[d] is last == n - 1]
            if not ends or last == 0:
                return None
            at = [0 if d == ends[0] else index for d, index in enumerate(read.args)]
            return self._last(read.tensor, ends[0])[at]

        def element(*at: Expr) -> Expr:
            at = (*at[:axis], last, *at[axis + 1 :])
            if not isinstance(maker, nodes.Compute):
                return x[at]
            value = maker.element(at)
            return value if find(Reduce, value) else rewriter(earlier)(value)

        node = replace(define(shape, element, x.name), origins=maker.origins if maker else ())
        self._added += [nodes.Check(condition=last >= 0, message="there is no last row"), node]
        return node.output


def keep_last_rows(graph: Graph, names: Sequence[str]) -> Graph:
    """Of the second-to-last axis."""
    infos = {info.name: info for info in graph.signature.outputs}
    for name in names:
        shape = infos[name].shape if name in infos and infos[name].is_plain else None
        if shape is None or len(shape) < 2:
            raise InputError(f"{name!r} is no output with rows, among {[*infos.values()]}")
        infos[name] = replace(infos[name], shape=(*shape[:-2], 1, shape[-1]))
    ports = first_ports(graph.signature.outputs)
    body = _Cutter(graph, graph.body).cut([ports[name] for name in names], -2)
    signature = replace(
        graph.signature, outputs=tuple(infos[x.name] for x in graph.signature.outputs)
    )
    return remove_unused(replace(graph, body=body, signature=signature))
