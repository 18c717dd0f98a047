"""Choosing the order of each tensor's axes in memory, for the whole graph.

A product writes its columns fastest and wants what it sums over fastest, which makes a
convolutional network channels-last. Everything else follows its largest operand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from onnxite.cpu.description import Cpu
from onnxite.cpu.products.finding import possible_runs, unguarded
from onnxite.cpu.products.nodes import Product
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.primitives import tabulate
from onnxite.graph.tensor import stored
from onnxite.passes.cleanup import copy_of
from onnxite.passes.sums import is_fixed, points
from onnxite.symbolic import (
    Const,
    Dim,
    Expr,
    Reduce,
    Var,
    estimate,
    find,
    product,
    rewriter,
)
from onnxite.symbolic import replace as replace_in

Order = tuple[int, ...]
Copies = dict[tuple[Tensor, Order], Tensor]


def _ending_in(order: Order, last: Order) -> Order:
    return (*[d for d in order if d not in last], *last)


def _left_read(node: Product) -> Read:
    read = unguarded(node.left)[0]
    assert isinstance(read, Read)
    return read


def _size_when_picked(dim: Dim, index: Expr) -> int:
    """An axis of unknown size is guessed to be no shorter than a fixed one that picks from it."""
    pickers = [v.extent.value for v in index.free if isinstance(v.extent, Const)]
    return dim if isinstance(dim, int) else max([estimate(dim), *pickers])


class _Layouts:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self._cpu = cpu
        self.orders: dict[Tensor, Order] = {}
        self._dense = set(graph.outputs)
        self._wishes: dict[Tensor, Order] = {}
        self._transposed: dict[tuple[Tensor, Order], Tensor] = {}
        for node in graph.body.walk():
            self._dense.update(*[region.results for region in node.regions])
            if isinstance(node, nodes.Host):
                self._dense.update(node.operands)
            if isinstance(node, Product) and (runs := possible_runs(node)):
                self._wishes.setdefault(_left_read(node).tensor, runs[0].dimensions)
        # An epilogue would gather from a table of indices that lies across its columns.
        for user in (node for node in graph.body.walk() if isinstance(node, Product)):
            for read in find(Read, user.epilogue):
                if read.dtype.is_integer and (column := user.columns[-1]) in read.args:
                    self._wishes.setdefault(read.tensor, (read.args.index(column),))

    def order(self, x: Tensor) -> Order:
        return self.orders.get(x, tuple(range(x.rank)))

    def _choose(self, x: Tensor, order: Order) -> None:
        moved = [d for d in order if x.shape[d] != 1]
        if x not in self._dense and moved != sorted(moved):
            self.orders[x] = order

    def _is_fastest(self, x: Tensor, dimensions: Order) -> bool:
        order = tuple(d for d in self.order(x) if x.shape[d] != 1)
        return order[len(order) - len(dimensions) :] == dimensions

    def region(self, region: nodes.Region) -> nodes.Region:
        body: list[nodes.Node] = []
        copies: Copies = {}
        for node in region.nodes:
            if isinstance(node, Product):
                node = self._with_left_in_order(node, body, copies)
                body += self._with_columns_fastest(node)
                continue
            if isinstance(node, nodes.Compute):
                node = self._with_gathers_across_channels(node, body, copies)
                wish = self._wishes.get(node.output, ())
                self._choose(node.output, _ending_in(self._followed(node), wish))
                node = self._with_constants_in_order(node)
            elif isinstance(node, nodes.Concat):
                largest = max(node.operands, key=lambda x: (x in self.orders, x.likely_size))
                self._choose(node.outputs[0], self.order(largest))
            body.append(node)
        return nodes.Region(tuple(body), region.results)

    def _fastest(self, x: Tensor, at: Sequence[Expr]) -> list[Expr]:
        return [at[d] for d in self.order(x) if x.shape[d] != 1][-1:]

    def _with_constants_in_order(self, node: nodes.Compute) -> nodes.Compute:
        """Constants, such as a depthwise filter, are rearranged to run as the other operands do."""
        if all(x.constant is None or x.rank < 2 for x in node.inputs()):
            return node
        others = [read for read in find(Read, node.body) if read.tensor.constant is None]
        others.sort(key=lambda read: -read.tensor.likely_size)
        fastest = self._fastest(node.output, node.axes)
        fastest += [index for read in others for index in self._fastest(read.tensor, read.args)]
        few = self._cpu.costs.least_fill * self._cpu.lanes(node.output.dtype)
        fastest.sort(key=lambda v: v.hi + 1 < few)

        def rearranged(read: Expr) -> Expr | None:
            if not isinstance(read, Read) or read.tensor.constant is None:
                return None
            x, plain = read.tensor, [v for v in fastest if isinstance(v, Var) and v in read.args]
            if not plain or product(x.shape[read.args.index(plain[0]) + 1 :]) == 1:
                return None
            if any(index.reads for index in read.args):
                return None  # a table, which may be large and have other readers
            order = _ending_in(tuple(range(x.rank)), (read.args.index(plain[0]),))
            if (x, order) not in self._transposed:
                self._transposed[x, order] = stored(read.tensor.constant.transpose(order), x.dtype)
            return self._transposed[x, order][[read.args[d] for d in order]]

        return node.map(rewriter(rearranged, only_reads=True))

    def _followed(self, node: nodes.Compute) -> Order:
        """The order in which the largest operand holds the node's axes."""
        own = [d for d, v in enumerate(node.axes) if isinstance(v, Var)]
        whole = [
            read
            for read in find(Read, node.body)
            if read.tensor.constant is None and all(node.axes[d] in read.free for d in own)
        ]
        if not whole:
            return tuple(range(node.output.rank))
        read = max(whole, key=lambda r: (r.tensor.likely_size, r.tensor in self.orders))
        order = self.order(read.tensor)

        def speed(d: int) -> int:
            return max(
                (i for i, e in enumerate(order) if node.axes[d] in read.args[e].free), default=-1
            )

        return tuple(sorted(range(node.output.rank), key=speed))

    def _with_left_in_order(
        self, node: Product, before: list[nodes.Node], copies: Copies
    ) -> Product:
        """Its last summed axes then step through the left operand, which `before` may copy."""
        runs = possible_runs(node)
        if not runs:
            # No pointer can walk the left operand as it is, so it is stored as a matrix.
            axes = [v for v in (*node.batch, *node.rows) if v in node.left.free]
            axes += node.summed
            before.append(gathered := tabulate(node.left, axes))
            return replace(node, left=gathered.output[axes])
        read = _left_read(node)
        enough = min(points(runs[0].axes, ample=True), self._cpu.lanes(node.total.dtype))
        ready = (r for r in runs if self._is_fastest(read.tensor, r.dimensions))
        run = next((r for r in ready if points(r.axes, ample=True) >= enough), runs[0])
        moved = self._rearranged(read.tensor, run.dimensions, node, before, copies)[read.args]
        summed = (*[v for v in node.summed if v not in run.axes], *run.axes)
        return replace(node, left=replace_in(node.left, {read: moved}), summed=summed)

    def _with_columns_fastest(self, node: Product) -> list[nodes.Node]:
        """The product; and a copy after it, if its output must be in another order."""
        x, last = node.output, node.columns[-1]
        fastest = tuple(d for d, index in enumerate(node.at) if last in index.free)
        wish, after = self._wishes.get(x, ()), []
        is_tall = points(node.rows, ample=not is_fixed(node.right)) >= self._cpu.lanes(
            node.total.dtype
        )
        if x in self._dense and is_tall and not self._is_fastest(x, fastest):
            # Turning whole squares afterwards beats scattering from the epilogue.
            copy = copy_of(Tensor(x.dtype, x.shape))
            after.append(replace(copy, outputs=(x,), origins=node.origins))
            node = replace(node, outputs=tuple(copy.inputs()))
        order = _ending_in(tuple(range(x.rank)), wish if wish[-1:] == fastest else fastest)
        self._choose(node.output, order)
        return [node, *after]

    def _rearranged(
        self, x: Tensor, fastest: Order, user: nodes.Node, before: list[nodes.Node], copies: Copies
    ) -> Tensor:
        """`x`, or a copy of it that `before` makes, with these as its fastest dimensions."""
        if self._is_fastest(x, fastest):
            return x
        if (x, fastest) not in copies:
            before.append(replace(copy_of(x), origins=user.origins))
            copies[x, fastest] = before[-1].outputs[0]
            self._choose(copies[x, fastest], _ending_in(self.order(x), fastest))
        return copies[x, fastest]

    def _with_gathers_across_channels(
        self, node: nodes.Compute, before: list[nodes.Node], copies: Copies
    ) -> nodes.Compute:
        """Where data picks positions again and again, as regions of interest do, a long axis that
        it leaves alone is made the fastest, so that each pick is a whole vector.
        """
        gathers = [read for read in find(Read, node.body) if any(i.reads for i in read.args)]
        if not gathers:
            return node
        summed = [v for s in find(Reduce, node.body) for v in s.axes]
        lanes, moved = self._cpu.lanes(node.output.dtype), {}
        for read in gathers:
            x = read.tensor
            picks = node.output.likely_size * points([v for v in summed if v in read.free])
            is_picked = any(index.reads for index in self._fastest(x, read.args))
            plain = [
                d
                for d, i in enumerate(read.args)
                if i in node.axes and estimate(x.shape[d]) >= lanes
            ]
            size = math.prod(map(_size_when_picked, x.shape, read.args))
            pays = picks >= self._cpu.costs.maps.picks_to_copy * size
            if is_picked and plain and x.constant is None and pays:
                moved[read] = self._rearranged(x, (plain[-1],), node, before, copies)[read.args]
        return replace(node, body=replace_in(node.body, moved))


def _laid_out(region: nodes.Region, layouts: _Layouts) -> nodes.Region:
    """In program order, since a nested region follows the tensors made before it."""
    region = layouts.region(region)
    body = (
        replace(n, regions=tuple(_laid_out(r, layouts) for r in n.regions)) if n.regions else n
        for n in region.nodes
    )
    return nodes.Region(tuple(body), region.results)


def lay_out(graph: Graph, cpu: Cpu) -> Graph:
    layouts = _Layouts(graph, cpu)
    return replace(graph, body=_laid_out(graph.body, layouts), layouts=layouts.orders)
