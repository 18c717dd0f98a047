"""Fusion: a tensor's formula replaces the reads of it, so it is never stored.

Nodes are taken last first. So when a tensor comes up, its readers are already the kernels that
will run, and the question is only whether computing it there repeats work. Formulas are fused as
templates, so each step is worked out for the first layer that takes it.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.limits import is_too_deep
from onnxite.graph.primitives import axes_of
from onnxite.passes.back_end import BackEnd, FastProduct
from onnxite.passes.formulas import (
    CHEAP,
    DIVISIONS,
    Use,
    gains_division,
    inlined,
    is_broadcast,
    is_float_op,
    is_rearranged,
    is_scaled,
    is_view,
    operations_in,
    uses_in,
)
from onnxite.passes.quantized_forms import is_decoding
from onnxite.passes.sums import is_product, points
from onnxite.passes.templates import Template, Templates
from onnxite.symbolic import (
    Const,
    Dim,
    Expr,
    Op,
    Reduce,
    Var,
    branch,
    extent_of,
    find,
    is_op,
    walk,
)

_MOST_REMEMBERED = 2048  # steps; in a graph that never repeats, each holds a formula of its own


@dataclass(eq=False)
class _Stage:
    """A kernel in the making. Its formula is `template` over `tensors`."""

    root: nodes.Compute
    template: Template
    tensors: tuple[Tensor, ...]
    inlined: list[nodes.Compute] = field(default_factory=list)

    def node(self) -> nodes.Compute:
        if not self.inlined:
            return self.root
        origins = (x for node in (*self.inlined[::-1], self.root) for x in node.origins)
        body = self.template.body_over(self.tensors)
        return replace(self.root, body=body, origins=tuple(dict.fromkeys(origins)))


class _Fusion(NamedTuple):
    template: Template
    positions: list[int]  # of its tensors, among the reader's and then the producer's


class _Fuser:
    def __init__(self, graph: Graph, back_end: BackEnd) -> None:
        self._back_end, self._costs = back_end, back_end.costs.fusion
        self._products: dict[Hashable, FastProduct | None] = {}
        self._readers = Counter(x for node in graph.body.walk() for x in node.inputs())
        self._depths: dict[int, int] = {}
        self._templates = Templates()
        self._uses: dict[Template, dict[Tensor, list[Use]]] = {}
        self._fusions: dict[Hashable, _Fusion | None] = {}
        self._fixed = self._templates.derived
        self._masks: dict[Tensor, float] = {}
        self._from_products: set[Tensor] = set()  # products, and maps of them
        for node in graph.body.walk():
            if not isinstance(node, nodes.Compute):
                continue
            if find(Reduce, node.body):
                if self._as_product(self._templates.of(node).node):
                    self._from_products.add(node.output)
            else:
                sources = node.inputs()
                if any(x in self._from_products and x.size == node.output.size for x in sources):
                    self._from_products.add(node.output)
                if sources and all(x.constant is not None or x in self._fixed for x in sources):
                    self._fixed.add(node.output)
                elif (cost := self._cost_as_mask(node)) <= self._costs.largest_mask:
                    self._masks[node.output] = cost

    def _cost_as_mask(self, node: nodes.Compute) -> float:
        """The operations in a square that follows from its rows and columns alone, as attention's
        masks do. To store it would take memory that grows with the square of a sequence.
        """
        sides = [v for v in node.axes[-2:] if isinstance(v, Var)]
        if len(sides) < 2:
            return math.inf
        if extent_of(sides[0]).hi * extent_of(sides[1]).hi < self._costs.smallest_mask:
            return math.inf
        cost = 0.0
        for part in walk(node.body, into=lambda part: part.free.issuperset(sides)):
            if isinstance(part, Read) and part.free.issuperset(sides):
                cost += self._masks.get(part.tensor, math.inf)
            elif is_float_op(part) and part.kind != "add":
                return math.inf
            else:
                cost += not isinstance(part, (Var, Const))
        return cost

    def _as_product(self, node: nodes.Compute, *, once_folded: bool = False) -> FastProduct | None:
        key = node.axes, node.body, once_folded
        if key not in self._products:
            derived = self._fixed if once_folded else ()
            self._products[key] = self._back_end.fast_product(node.axes, node.body, derived)
        return self._products[key]

    def region(self, region: nodes.Region) -> nodes.Region:
        stored = set(region.results)
        readers: dict[Tensor, dict[_Stage, None]] = defaultdict(dict)
        light = {
            n.outputs[0]
            for n in region.nodes
            if isinstance(n, nodes.Compute) and not find(Reduce, n.body)
        }
        views = {n.output: n for n in region.nodes if is_rearranged(n)}
        broadcasts = {x: n for x, n in views.items() if is_broadcast(n)}
        kept: list[nodes.Node | _Stage] = []
        for node in reversed(region.nodes):
            if isinstance(node, nodes.Update):
                node = node.map(inlined(views))
            elif isinstance(node, nodes.Handwritten) and broadcasts:
                node = node.map(inlined(broadcasts))
            if isinstance(node, nodes.Concat) and node.outputs[0] not in stored:
                is_few = len(node.operands) <= self._costs.most_inlined_parts
                if is_few and len(readers[node.outputs[0]]) == 1:
                    node = _as_formula(node, light) or node
            if not isinstance(node, nodes.Compute):
                kept.append(node)
                stored.update(node.inputs())
                for inner in node.regions:
                    stored.update(inner.results, *[n.inputs() for n in inner.walk()])
                continue
            stages = list(readers.pop(node.output, ()))
            alone = len(stages) == 1 and node.output not in stored
            users = [stage for stage in stages if node.output in stage.tensors]
            remaining = [stage for stage in users if not self._inline(node, stage, alone)]
            if remaining or node.output in stored:
                stages.append(_Stage(node, self._templates.of(node), tuple(node.inputs())))
                kept.append(stages[-1])
            for source in node.inputs():
                readers[source].update((stage, None) for stage in stages if source in stage.tensors)
        body = tuple(item.node() if isinstance(item, _Stage) else item for item in reversed(kept))
        return nodes.Region(body, region.results)

    def _uses_in(self, template: Template) -> dict[Tensor, list[Use]]:
        if template not in self._uses:
            self._uses[template] = uses_in(template.node.body)
        return self._uses[template]

    def _inline(self, producer: nodes.Compute, stage: _Stage, alone: bool) -> bool:
        reader, held = stage.template, stage.tensors
        position = held.index(producer.output)
        uses = self._uses_in(reader)[reader.tensors[position]]
        if not self._repeats_no_work(producer, reader.node, uses, alone):
            return False
        sources = producer.inputs()
        shared = tuple([held.index(x) if x in held else None for x in sources])
        key = self._templates.of(producer), reader, position, shared
        if key not in self._fusions:
            if len(self._fusions) == _MOST_REMEMBERED:
                self._fusions, self._uses, self._depths = {}, {}, {}
            self._fusions[key] = self._fusion(*key)
        if (fusion := self._fusions[key]) is None:
            return False
        stage.template = fusion.template
        stage.tensors = tuple(map((*held, *sources).__getitem__, fusion.positions))
        stage.inlined.append(producer)
        return True

    def _fusion(
        self, producer: Template, reader: Template, position: int, shared: Sequence[int | None]
    ) -> _Fusion | None:
        """`shared` has the position in `reader` of each tensor of `producer` that both read."""
        sources = tuple(
            self._templates.stand_in(x) if i is None else reader.tensors[i]
            for x, i in zip(producer.tensors, shared, strict=True)
        )
        formula = replace(producer.node, body=producer.body_over(sources))
        body = inlined({reader.tensors[position]: formula})(reader.node.body)
        parts, most_operations = find(Expr, body), self._costs.largest_kernel
        sums = [x for x in parts if isinstance(x, Reduce)]
        divides = any(x.args[1].free for x in parts if isinstance(x, Op) and x.kind in DIVISIONS)
        if (
            len(parts) > self._costs.largest_formula
            or (len(parts) > most_operations and len(operations_in(body)) > most_operations)
            or is_too_deep(body, self._depths)
            or (divides and gains_division(formula, reader.node, body))
        ):
            return None
        fused = replace(reader.node, body=body)
        if any(map(is_product, sums)) and not self._keeps_fast(producer.node, reader.node, fused):
            return None
        positions = {x: i for i, x in enumerate((*reader.tensors, *sources))}
        tensors = tuple(dict.fromkeys([x.tensor for x in parts if isinstance(x, Read)]))
        return _Fusion(Template(fused, tensors), [positions[x] for x in tensors])

    def _repeats_no_work(
        self, producer: nodes.Compute, reader: nodes.Compute, uses: list[Use], alone: bool
    ) -> bool:
        in_product = any(is_product(s) for use in uses for s in use.sums)
        if is_view(producer.body, self._costs):
            return in_product or not self._is_small_table(producer, reader)
        if producer.output in self._masks and not in_product:
            return True
        if producer.output in self._fixed and in_product:
            return self._as_product(reader, once_folded=True) is not None
        if producer.output not in self._fixed and is_decoding(producer):
            return not in_product or not self._as_product(reader)
        if in_product and is_scaled(producer) and self._is_packed_for(producer, reader):
            return True
        if not alone:
            return False
        axes = [v for v in reader.axes if isinstance(v, Var)]
        reduces = bool(find(Reduce, producer.body))
        for read, sums, guarded in uses:
            summed = [v for s in sums for v in s.axes]
            # A value is computed outside the trailing loops that it does not depend on.
            depth = max((i + 1 for i, v in enumerate(axes) if v in read.free), default=0)
            # But a product has no such loops, and its layout makes its columns the innermost.
            is_gate = not sums and producer.output in self._from_products
            is_row_statistic = depth < len(axes) and not guarded and not is_gate
            loops = axes[:depth] if is_row_statistic else axes
            if points([*loops, *summed]) > producer.output.likely_size:
                return False
            # A batch is only guessed to be of one, and all of it would repeat a sum.
            if reduces and points([v for v in loops if v not in read.free], ample=True) > 1:
                return False
            if (reduces and (sums or guarded)) or (is_row_statistic and depth == 0):
                return False
        if in_product and self._as_product(reader):
            return False
        return len({use.read for use in uses}) == 1 or self._is_cheap_to_repeat(producer, len(uses))

    def _is_packed_for(self, producer: nodes.Compute, reader: nodes.Compute) -> bool:
        """Packing copies it anyway, as it does a cache of keys, which several heads may share."""
        product = None if producer.output in self._from_products else self._as_product(reader)
        return product is not None and bool(product.batch)

    def _is_small_table(self, view: nodes.Compute, reader: nodes.Compute) -> bool:
        """One that repeats each value a few times. Stored, it leaves its reader's axes whole."""
        x, read = view.output, view.body
        repeats = isinstance(read, Read) and read.tensor.likely_size < x.likely_size
        divides = any(is_op(index, "floordiv") for index in read.args)
        return (
            repeats
            and divides
            and x.likely_size * self._costs.table_uses <= reader.output.likely_size
        )

    def _is_cheap_to_repeat(self, producer: nodes.Compute, times: int) -> bool:
        """One step on a tensor that is stored anyway, such as the `x - mean` of a layer norm."""
        body = producer.body
        large = [x for x in producer.inputs() if x.size == producer.output.size]
        return (
            times <= self._costs.most_repeats
            and isinstance(body, Op)
            and body.kind in CHEAP
            and not any(isinstance(arg, (Op, Reduce)) for arg in body.args)
            and len(large) == 1
            and self._readers[large[0]] > 1
        )

    def _keeps_fast(
        self, producer: nodes.Compute, reader: nodes.Compute, fused: nodes.Compute
    ) -> bool:
        """Whether the product in `fused` runs as well as it did."""
        after = self._as_product(fused)
        if own := self._as_product(producer):
            return (
                after is not None
                and after.suits_epilogue
                and reader.output.likely_size >= producer.output.likely_size
                and points(after.columns) >= points(own.columns)
                and points(after.rows) >= points(own.rows)
            )
        if (before := self._as_product(reader)) is None:
            return True
        if after is None:
            return False
        if not after.reads_in_place:
            return not before.reads_in_place
        return after.padding is before.padding or after.pads_cheaply


def _as_formula(node: nodes.Concat, light: set[Tensor]) -> nodes.Compute | None:
    """A few cheap pieces of each row, such as a rotation's halves, are best never joined."""
    output = node.outputs[0]
    if node.axis != output.rank - 1 or not light.issuperset(node.operands):
        return None
    *outer, last = axes = axes_of(output.shape)
    stop: Dim = output.shape[-1]
    body = None
    for part in reversed(node.operands):
        start = stop - part.shape[-1]
        value = part[*outer, last - start]
        body, stop = value if body is None else branch(last < stop, value, body), start
    assert body is not None
    return nodes.Compute(outputs=node.outputs, axes=axes, body=body, origins=node.origins)


def fuse(graph: Graph, back_end: BackEnd) -> Graph:
    return graph.with_regions(_Fuser(graph, back_end).region)
