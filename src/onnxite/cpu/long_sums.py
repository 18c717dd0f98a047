"""Cutting a long reduction with few results into parts, so that threads can share it.

The parts follow from the sizes alone, so the result is the same bits for any number of threads.
"""

from __future__ import annotations

from dataclasses import replace

from onnxite.cpu.description import Cpu
from onnxite.graph import Graph, Read, nodes
from onnxite.graph.primitives import tabulate
from onnxite.passes.sums import points
from onnxite.symbolic import (
    Const,
    Expr,
    Op,
    Reduce,
    Var,
    axis,
    ceil_div,
    extent_of,
    find,
    is_op,
    maximum,
    minimum,
    product,
    ravel,
    recombine,
    reduce,
    reduce_over,
    stride,
    substitute,
    unravel,
    walk,
)
from onnxite.symbolic import replace as replace_in


class _Cutter:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self._layouts, self._cpu = graph.layouts, cpu

    def _by_memory(self, total: Reduce, axes: list[Var]) -> list[Var]:
        """From the slowest to the fastest, in the largest tensor that it reads."""
        read = max(find(Read, total), key=lambda read: read.tensor.likely_size)
        indices = [read.args[d] for d in self._layouts.get(read.tensor, range(read.tensor.rank))]
        return sorted(
            axes, key=lambda v: max((i for i, e in enumerate(indices) if v in e.free), default=-1)
        )

    def _is_too_long(self, total: Reduce, node: nodes.Compute) -> bool:
        costs, own = (
            self._cpu.costs.long_sums,
            [v for v in node.axes if isinstance(v, Var) and v in total.free],
        )
        if not find(Read, total.body) or find(Reduce, total.body):
            return False
        if any(n.reads or not n.free.isdisjoint(own) for n in total.args[1:]):
            return False
        is_open = not all(isinstance(n, Const) for n in total.args[1:])
        if not own and is_open and total.body.dtype.is_float:
            return True
        units, terms = points(own), points(total.axes)
        is_long = terms >= costs.fewest_terms and terms * points(own) >= 2 * costs.part
        if self._by_memory(total, [*own, *total.axes])[-1] in own:
            units //= self._cpu.lanes() * self._cpu.costs.maps.usual_copies
            # A statistic would make its node walk across memory, however long that turns out.
            is_long |= is_open and any(isinstance(v, Var) and v not in own for v in node.axes)
        return is_long and units < self._cpu.costs.enough_units

    def _flattened(self, total: Reduce) -> tuple[Expr, Var, list[Var]]:
        """Its term, the axis to cut, and the others. Axes that are one in memory become one."""
        summed = self._by_memory(total, [*total.axes])
        short: list[Var] = []  # the last axes, which each part takes whole
        while (
            len(summed) > 1
            and extent_of(summed[-1]).hi * points(short) <= self._cpu.costs.long_sums.part
        ):
            short.insert(0, summed.pop())
        sizes = [maximum(extent_of(v), 0) for v in summed]
        flat = axis("flat", product(sizes))
        term = substitute(total.body, dict(zip(summed, unravel(flat, sizes), strict=True)))

        def steps_evenly(e: Expr) -> bool:
            if not isinstance(e, Read):
                return e is not flat
            order = self._layouts.get(e.tensor, range(e.tensor.rank))
            address = ravel(*zip(*[(e.args[d], e.tensor.shape[d]) for d in order], strict=True))
            return stride(recombine(address), flat) is not None

        moving = (e for e in walk(term, into=lambda e: not isinstance(e, Read)) if flat in e.free)
        if all(map(steps_evenly, moving)):
            return term, flat, short
        cut = max(summed, key=lambda v: points([v]))
        return total.body, cut, [v for v in (*summed, *short) if v is not cut]

    def _in_parts(self, total: Reduce, node: nodes.Compute) -> list[nodes.Compute]:
        """The nodes that compute it, and then the node that reads it."""
        own = self._by_memory(
            total, [v for v in node.axes if isinstance(v, Var) and v in total.free]
        )
        term, cut, others = self._flattened(total)
        beside = own[-1:] if self._by_memory(total, [*own, *total.axes])[-1] in own else []
        row = product(map(extent_of, [*others, *beside]))
        costs = self._cpu.costs.long_sums
        most_parts = maximum(costs.most_partial_sums // maximum(product(map(extent_of, own)), 1), 1)
        size = maximum(extent_of(cut), 0)
        length = maximum(costs.part // maximum(row, 1), maximum(ceil_div(size, most_parts), 1))
        part = axis("part", ceil_div(size, length))
        step = Var("k", extent=maximum(minimum(length, size - part * length), 0))
        term = substitute(term, {cut: part * length + step})
        parts = tabulate(reduce_over(total.combiner, term, [step, *others]), [part, *own])
        whole = reduce(total.combiner, [extent_of(part)], lambda i: parts.output[i, *own])
        statistic = _statistic_of(total, node.body)
        joined = tabulate(replace_in(statistic, {total: whole}), own)
        reader = replace(node, body=replace_in(node.body, {statistic: joined.output[own]}))
        return [replace(n, origins=node.origins) for n in (parts, joined, reader)]

    def region(self, region: nodes.Region) -> nodes.Region:
        body: list[nodes.Node] = []
        for node in region.nodes:
            while isinstance(node, nodes.Compute) and find(Reduce, node.body):
                always = walk(node.body, into=lambda e: not is_op(e, "branch"))
                totals = (e for e in always if isinstance(e, Reduce) and _is_closed(e, node))
                if (total := next((e for e in totals if self._is_too_long(e, node)), None)) is None:
                    break
                *made, node = self._in_parts(total, node)
                body += made
            body.append(node)
        return nodes.Region(tuple(body), region.results)


def _statistic_of(value: Expr, body: Expr) -> Expr:
    """All that follows from `value` and sizes alone, such as the inverse of a deviation."""
    users = [e for e in walk(body) if value in e.args]
    if len(users) != 1 or not isinstance(user := users[0], Op) or user is body:
        return value
    others = [arg for arg in user.args if arg is not value]
    if any(arg.reads or any(v.extent is not None for v in arg.free) for arg in others):
        return value
    return _statistic_of(user, body) if user.dtype.is_float else value


def _is_closed(total: Reduce, node: nodes.Compute) -> bool:
    """Whether it depends on no axis of a reduction around it."""
    return all(v.extent is None or v in node.axes for v in total.free)


def cut_long_sums(graph: Graph, cpu: Cpu) -> Graph:
    return graph.with_regions(_Cutter(graph, cpu).region)
