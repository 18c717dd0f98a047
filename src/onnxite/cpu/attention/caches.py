"""States that attention reads as keys or values are stored as its tiles read them.

Blocks of positions are the slowest dimension, so a cache grows at its end, and is never packed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxite.cpu.attention.nodes import Attention
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.dtypes import float16, float32
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.passes.cleanup import remove_unused
from onnxite.runtime.program import Cut
from onnxite.symbolic import (
    Dim,
    Expr,
    Reduce,
    as_index,
    ceil_div,
    const,
    convert,
    find,
    is_op,
    product,
    ravel,
    rewriter,
    unravel,
)
from onnxite.symbolic import replace as replace_in

_Layout = tuple[Cut, ...]


class _Use(NamedTuple):
    """A stage's right operand is `factor` times `read`, in the stage's own axes."""

    read: Read
    factor: Expr
    layout: _Layout


def _shape(layout: _Layout, shape: Sequence[Dim]) -> list[Dim]:
    return [cut.size or ceil_div(shape[cut.axis], cut.step) for cut in layout]


def _place(layout: _Layout, at: Sequence[Expr]) -> list[Expr]:
    steps = (at[cut.axis] // cut.step for cut in layout)
    return [n % cut.size if cut.size else n for n, cut in zip(steps, layout, strict=True)]


def _right_operand(stage: PackedProduct, makers: Mapping[Tensor, nodes.Compute]) -> Expr | None:
    """The element that its packing copies, through any maps."""

    def inlined(node: Expr) -> Expr | None:
        maker = makers.get(node.tensor) if isinstance(node, Read) else None
        if maker is None or len(find(Read, maker.body)) > 2 or find(Reduce, maker.body):
            return None
        is_large = not node.free.isdisjoint((stage.column, stage.run))
        return through(maker.element(node.args)) if is_large else None

    through, (packed,) = rewriter(inlined), stage.operands
    if packed not in makers or stage.taps:
        return None
    panel, within = stage.column // stage.panel, stage.column % stage.panel
    *matrices, _, _, _ = packed.shape
    # The batch of the scores has become that of the values, but `matrix` has followed it.
    at = [*unravel(stage.matrix, matrices), panel, stage.run, within]
    element = makers[packed].element(at)
    place = panel * stage.panel + within
    return through(replace_in(element, {place: stage.column}))


def _scaled_read(value: Expr, stage: PackedProduct) -> tuple[Read, Expr] | None:
    factor: Expr = const(1, float32)
    while not isinstance(value, Read):
        fixed = [x for x in value.args if x.free.isdisjoint(stage.loop_axes)]
        if is_op(value, "mul") and len(fixed) == 1:
            factor, value = factor * fixed[0], value.args[value.args[0] is fixed[0]]
        elif is_op(value, "cast") and value.args[0].dtype.wide is value.dtype is float32:
            value = value.args[0]
        else:
            return None
    return value, factor


def _use(
    stage: PackedProduct, is_keys: bool, block: int, makers: Mapping[Tensor, nodes.Compute]
) -> _Use | None:
    value = _right_operand(stage, makers)
    if value is None or (found := _scaled_read(value, stage)) is None:
        return None
    read, factor = found
    own = [d for v in (stage.column, stage.run) for d, i in enumerate(read.args) if v in i.free]
    if [read.args[d] for d in own] != [stage.column, stage.run]:
        return None
    (column, run), panel = own, stage.panel
    heads = [Cut(d) for d in range(read.tensor.rank) if d not in own]
    if is_keys:
        inner = Cut(column, panel, block // panel), Cut(run), Cut(column, 1, panel)
    else:
        inner = Cut(column, panel), Cut(run, 1, block), Cut(column, 1, panel)
    return _Use(read, factor, (Cut(column if is_keys else run, block), *heads, *inner))


class _Caches:
    def __init__(self, graph: Graph, halves: bool) -> None:
        self._graph, self._numbers = graph, graph.state_numbers()
        self._layouts: dict[int, _Layout] = {}
        self._uses: dict[PackedProduct, _Use] = {}
        self._blocked: dict[Tensor, Tensor] = {}
        every = [*graph.body.walk()]
        makers = {node.output: node for node in every if isinstance(node, nodes.Compute)}
        # Any other kind of node takes a tensor whole, or walks it by its strides.
        formulas = (nodes.Compute, nodes.Update)
        barred = {
            self._numbers.get(x) for n in every if not isinstance(n, formulas) for x in n.inputs()
        }
        barred |= {None, *[i for i, state in enumerate(graph.states) if state.final is None]}
        for node in (node for node in every if isinstance(node, Attention)):
            for stage in node.stages:
                use = _use(stage, stage is node.scores, node.block, makers)
                if use is None or (number := self._numbers.get(use.read.tensor)) in barred:
                    continue
                assert number is not None
                can_grow = graph.states[number].info.grows is None or use.layout[0].axis == 0
                if can_grow and self._layouts.setdefault(number, use.layout) == use.layout:
                    self._uses[stage] = use
        for x, number in self._numbers.items():
            if layout := self._layouts.get(number):
                dtype = float16 if halves and x.dtype is float32 else x.dtype
                self._blocked[x] = Tensor(dtype, _shape(layout, x.shape), x.name)
        self._moved = rewriter(self._moved_read)

    def _moved_read(self, read: Expr) -> Expr | None:
        if not isinstance(read, Read) or read.tensor not in self._blocked:
            return None
        at = _place(self._layouts[self._numbers[read.tensor]], read.args)
        return convert(self._blocked[read.tensor][at], read.dtype)

    def _direct(self, stage: PackedProduct, leap: Expr) -> tuple[PackedProduct, Expr]:
        """And the steps from one block of keys to the next."""
        if (use := self._uses.get(stage)) is None:
            return stage, leap
        x = self._blocked[use.read.tensor]
        _, *heads, panels, steps, _ = x.shape
        matrix = ravel(_place(use.layout, use.read.args)[1:-3], heads)
        direct = replace(
            stage,
            operands=(x,),
            microkernel=replace(stage.microkernel, right=x.dtype),
            matrix=as_index(0),
            start=matrix * panels * steps,
            steps=as_index(steps),
            epilogue=replace_in(stage.epilogue, {stage.total: stage.total * use.factor}),
        )
        return direct, as_index(product([*heads, panels, steps]))

    def _node(self, node: nodes.Node) -> nodes.Node:
        if isinstance(node, Attention):
            (scores, values), leaps = zip(*map(self._direct, node.stages, node.leaps), strict=True)
            return replace(node, scores=scores, values=values, leaps=leaps)
        if not self._blocked.keys().isdisjoint(node.inputs()):
            node = node.map(self._moved)
        if isinstance(node, nodes.Update) and node.state in self._layouts:
            node = replace(node, operands=tuple(self._blocked[x] for x in node.operands))
            at = _place(self._layouts[node.state], node.overwrites)
            return node.storing(self._blocked[node.outputs[0]], at)
        return node

    def graph(self) -> Graph:
        graph, states = self._graph, list(self._graph.states)
        for number, layout in self._layouts.items():
            info, x = states[number].info, self._blocked[states[number].stored]
            cuts = tuple(cut._replace(axis=info.layout[cut.axis].axis) for cut in layout)
            info = info._replace(element=x.dtype.name, layout=cuts)
            states[number] = replace(states[number], info=info, stored=x)
        inputs = (*graph.fed, *[state.stored for state in states])
        return replace(graph.with_nodes(self._node), inputs=inputs, states=tuple(states))


def store_caches(graph: Graph, precision: str) -> Graph:
    if not graph.states:
        return graph
    rounds = any(graph.may_round.values()) or any(p != "f32" for p in graph.precisions.values())
    halves = precision == "f16" or (precision == "auto" and rounds)
    return remove_unused(_Caches(graph, halves).graph())
