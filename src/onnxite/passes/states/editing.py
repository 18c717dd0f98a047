"""Rewriting a graph so that it changes its states in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from onnxite.dtypes import DType
from onnxite.graph import Tensor, nodes
from onnxite.graph.primitives import define
from onnxite.passes.cleanup import sizes_only
from onnxite.passes.states import updates
from onnxite.passes.states.finding import (
    Branched,
    Change,
    Changed,
    Renewed,
    Unchanged,
)
from onnxite.symbolic import (
    MAX_SIZE,
    Dim,
    Expr,
    Shape,
    Var,
    convert,
    estimate,
)


class Store:
    """A state's memory. The axis that grows is the slowest, so that no row ever changes place."""

    def __init__(self, number: int, past: Tensor, dtype: DType, grows: int | None) -> None:
        self.number, self.past, self.dtype = number, past, dtype
        self.order = sorted(range(past.rank), key=lambda d: d != grows)
        self.first = self.tensor(past.shape, range(past.rank))

    def picked(self, values: Sequence[Dim], axes: Sequence[int]) -> list[Dim]:
        """In the order of memory, from values for these `axes` of the state."""
        return [values[axes.index(d)] for d in self.order]

    def tensor(self, shape: Sequence[Dim], axes: Sequence[int]) -> Tensor:
        return Tensor(self.dtype, self.picked(shape, axes), self.past.name)

    def view(self, x: Tensor, stored: Tensor, axes: Sequence[int]) -> nodes.Compute:
        node = define(x.shape, lambda *at: convert(stored[self.picked(at, axes)], x.dtype))
        return replace(node, outputs=(x,))

    def placed(
        self, update: nodes.Update, old: Tensor | None, shape: Sequence[Dim], axes: Sequence[int]
    ) -> nodes.Update:
        at = [x for x in self.picked(update.overwrites, axes) if isinstance(x, Expr)]
        update = replace(update, operands=(old,) if old is not None else ())
        return update.storing(self.tensor(shape, axes), at)


class Editor:
    """Collects the changes for all states, and then rebuilds the graph once."""

    def __init__(self) -> None:
        self._replaced: dict[nodes.Node, list[nodes.Node]] = {}
        self._endings: dict[nodes.Region, list[nodes.Node]] = defaultdict(list)
        self._stand_ins: dict[Tensor, Tensor] = {}  # for the outputs of branches
        self._results: dict[tuple[nodes.Region, int], Tensor] = {}
        self._learnt: dict[nodes.Node, dict[tuple[Dim, ...], Var]] = defaultdict(dict)

    def make(self, change: Change, store: Store, region: nodes.Region) -> Shape:
        """Gives the state's shape at the end of the region."""
        if isinstance(change, Branched):
            return self._in_arms(change, store)
        if isinstance(change, Renewed):
            x = change.tensor
            update = updates.copying(x, [0] * x.rank, store.number)
            self._endings[region].append(store.placed(update, None, x.shape, range(x.rank)))
            return x.shape
        if isinstance(change, Unchanged):
            return store.past.shape
        (x,), stored, body = change.node.outputs, store.first, list[nodes.Node]()
        for update in _updates(change, store.number):
            update = replace(update, origins=change.node.origins)
            body.append(store.placed(update, stored, x.shape, change.axes))
            (stored,) = body[-1].outputs
        self._replaced[change.node] = [*body, store.view(x, stored, change.axes)]
        return tuple(x.shape[change.axes.index(d)] for d in range(x.rank))

    def _in_arms(self, change: Branched, store: Store) -> Shape:
        """The branch's result becomes an empty tensor, whose dimensions tell it the sizes."""
        node, learnt = change.node, self._learnt[change.node]
        arms = zip(change.arms, node.regions, strict=True)
        shapes = [self.make(arm, store, region) for arm, region in arms]
        for sizes in zip(*shapes, strict=True):
            if sizes not in learnt and not all(isinstance(n, int) and n == sizes[0] for n in sizes):
                learnt[sizes] = Var(
                    "rows", bounds=(0, MAX_SIZE), estimate=max(map(estimate, sizes))
                )
        final = tuple(learnt.get(sizes, sizes[0]) for sizes in zip(*shapes, strict=True))
        for region, shape in zip(node.regions, shapes, strict=True):
            empty = sizes_only([*region.results[change.position].shape, *shape])
            self._endings[region].append(empty)
            self._results[region, change.position] = empty.output
        x = node.outputs[change.position]
        self._stand_ins[x] = sizes_only([*x.shape, *final]).output
        return final

    def rebuilt(self, region: nodes.Region) -> nodes.Region:
        body: list[nodes.Node] = []
        for node in region.nodes:
            if isinstance(node, nodes.If) and node in self._learnt:
                node = replace(
                    node,
                    outputs=tuple(self._stand_ins.get(x, x) for x in node.outputs),
                    symbols=(*node.symbols, *self._learnt[node].values()),
                    regions=tuple(map(self.rebuilt, node.regions)),
                )
            body += self._replaced.get(node, [node])
        results = (self._results.get((region, i), x) for i, x in enumerate(region.results))
        return nodes.Region((*body, *self._endings[region]), tuple(results))


def _updates(change: Changed, state: int) -> list[nodes.Update]:
    node = change.node
    if isinstance(node, nodes.Handwritten):
        return [updates.scattering(node, state)]
    if isinstance(node, nodes.Compute) and change.rows:
        return [updates.computing(node, change.rows, state)]
    found, (first, *parts) = [], node.operands
    starts = [size if d == change.along else 0 for d, size in enumerate(first.shape)]
    for part in parts:
        found.append(updates.copying(part, starts, state))
        starts = [n + part.shape[d] if d == change.along else 0 for d, n in enumerate(starts)]
    return found
