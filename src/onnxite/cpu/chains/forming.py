"""Running consecutive kernels together, so that what passes between them stays in cache.

This is what fuses an inverted residual block: expand, depthwise and project, a few image rows at a
time.
"""

from __future__ import annotations

from typing import TypeGuard

from onnxite.cpu.chains.nodes import FIRST, LAST, Chain, Link, Stage, place_of
from onnxite.cpu.description import Cpu
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.graph import Graph, Read, nodes
from onnxite.passes.sums import points
from onnxite.symbolic import (
    Const,
    Expr,
    Reduce,
    Var,
    as_index,
    estimate,
    extent_of,
    find,
    maximum,
    minimum,
    product,
    stride,
    substitute,
)
from onnxite.symbolic.algebra import extreme


def _is_stage(node: nodes.Node | None) -> TypeGuard[Stage]:
    """A step's rows follow the threads, so they must not choose how floats are summed: as they
    would between unpacked blocks and packed ones, or between matrix registers and vectors.
    """
    if type(node) is not PackedProduct:
        return type(node) is nodes.Compute
    kernel = node.microkernel
    return kernel.scales is None and not (kernel.matrix and kernel.total.is_float)


def _can_slide(node: Stage, dimension: int) -> bool:
    index = place_of(node)[dimension]
    return isinstance(index, Var) and (isinstance(node, nodes.Compute) or index in node.rows)


def _can_pin(node: Stage, dimension: int) -> bool:
    return isinstance(node, nodes.Compute) or node.column not in place_of(node)[dimension].free


def _is_whole_row(link: Link) -> bool:
    """A step must not cut a row that shares a reduction."""
    if isinstance(link.node, PackedProduct):
        return True
    cut = {place_of(link.node)[d] for d in (*link.pinned, link.sliding)}
    return all(cut <= s.free for s in find(Reduce, link.node.body))


class _Chainer:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self._order, self._cpu = graph.memory_order, cpu
        self._readers = graph.reader_counts()

    def _last_link(self, node: Stage) -> Link | None:
        """Slide along the slowest dimension that is long, and no batch axis of a product."""
        batch = set(node.batch) if isinstance(node, PackedProduct) else set()
        order = self._order(node.output)
        pinned = [d for d in order if place_of(node)[d].free & batch]
        for d in order:
            if d in pinned:
                continue
            if estimate(node.output.shape[d]) > 1:
                link = Link(node, tuple(pinned), d)
                usable = _can_slide(node, d) and all(_can_pin(node, p) for p in pinned)
                return link if usable and _is_whole_row(link) else None
            pinned.append(d)
        return None

    def _link_before(self, after: Link, node: Stage) -> Link | None:
        """How `node` must be cut to feed `after`, if each step needs a window that moves on."""
        user, x = after.node, node.output
        if x in user.operands:
            return None
        along = place_of(user)[after.sliding]
        assert isinstance(along, Var)
        sums = [v for s in find(Reduce, *user.expressions) for v in s.axes]
        sums += [*user.taps, user.run] if isinstance(user, PackedProduct) else []
        ranges = {v: (as_index(0), extent_of(v) - 1) for v in sums} | {along: (FIRST, LAST)}
        pins = [place_of(user)[d] for d in after.pinned]
        found: set[tuple[tuple[int, ...], int]] = set()
        windows = []
        for read in (r for r in find(Read, *user.expressions) if r.tensor is x):
            moving = [d for d, index in enumerate(read.args) if along in index.free]
            if len(moving) != 1 or any(pin not in read.args for pin in pins):
                return None
            index = read.args[moving[0]]
            step = stride(index, along)
            first, last = (extreme(index, ranges, upper=upper) for upper in (False, True))
            if first is None or last is None or not isinstance(step, Const) or step.value < 1:
                return None
            if not all(isinstance(e, Const) for e in (first - FIRST * step, last - LAST * step)):
                return None
            found.add((tuple(read.args.index(pin) for pin in pins), moving[0]))
            windows.append((step, first, last))
        if len(found) != 1 or len({step for step, _, _ in windows}) != 1:
            return None
        ((pinned, sliding),) = found
        _, first, last = windows[0]
        for _, other_first, other_last in windows[1:]:
            first, last = minimum(first, other_first), maximum(last, other_last)
        link = Link(node, pinned, sliding, (first, last))
        usable = (
            next(d for d in self._order(x) if d not in pinned) == sliding
            and _can_slide(node, sliding)
            and all(_can_pin(node, d) for d in pinned)
            and all(
                x.shape[d] == user.output.shape[e]
                for d, e in zip(pinned, after.pinned, strict=True)
            )
        )
        return link if usable and _is_whole_row(link) else None

    def _pays(self, links: list[Link]) -> bool:
        """`links` runs backwards, and its last is the newcomer."""
        costs, new = self._cpu.costs.chains, links[-1]
        x, result = new.node.output, links[0].node.output
        constants = {c for link in links for c in link.node.inputs() if c.constant is not None}
        if sum(c.likely_size * c.dtype.itemsize for c in constants) > costs.cached_bytes:
            return False
        may_grow = not isinstance(x.shape[new.sliding], int)
        if not may_grow and x.likely_size * x.dtype.itemsize <= costs.cached_bytes:
            return False
        first: Expr = FIRST
        last: Expr = FIRST - 1  # an empty step, which leaves the halo
        for link in links:
            first, last = (substitute(e, {FIRST: first, LAST: last}) for e in link.needed)
        steps = estimate(product(result.shape[d] for d in (*links[0].pinned, links[0].sliding)))
        halo = (last - first + 1).hi
        repeated = halo / estimate(x.shape[new.sliding])
        cycles = 1.0
        if isinstance(new.node, PackedProduct):
            each_cycle = self._cpu.costs.multiply_adds * self._cpu.lanes(x.dtype)
            cycles += points([*new.node.taps, new.node.run]) / each_cycle
        return steps >= costs.fewest_steps and repeated * cycles <= costs.most_repeated_cycles

    def region(self, region: nodes.Region) -> nodes.Region:
        makers = {x: node for node in region.nodes for x in node.outputs}
        absorbed: set[nodes.Node] = set()
        body: list[nodes.Node] = []
        for node in reversed(region.nodes):
            if node in absorbed:
                continue
            link = self._last_link(node) if _is_stage(node) else None
            links: list[Link] = []
            while link is not None and len(links) < self._cpu.costs.chains.most_stages:
                links.append(link)
                private = [makers.get(x) for x in link.node.inputs() if self._readers[x] == 1]
                stages = [n for n in private if _is_stage(n)]
                options = (self._link_before(links[-1], n) for n in stages)
                link = next((o for o in options if o and self._pays([*links, o])), None)
            if len(links) > 1:
                links.reverse()
                absorbed.update(link.node for link in links)
                origins = tuple(dict.fromkeys(o for link in links for o in link.node.origins))
                node = Chain(outputs=node.outputs, links=tuple(links), origins=origins)
            body.append(node)
        return nodes.Region(tuple(reversed(body)), region.results)


def form_chains(graph: Graph, cpu: Cpu) -> Graph:
    return graph.with_regions(_Chainer(graph, cpu).region)
