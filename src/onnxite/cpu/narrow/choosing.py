"""Which products run in fewer bits: those that may, where a cost formula says that it pays."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import (
    LARGEST_CODE,
    LARGEST_ROUNDED_BLOCK,
    LARGEST_SHORT_SUM,
    Blocks,
    Microkernel,
)
from onnxite.cpu.narrow.activations import Rounder, Rows, rows_of
from onnxite.cpu.narrow.halves import Halver
from onnxite.cpu.narrow.ties import find_ties, with_ties
from onnxite.cpu.narrow.weights import (
    importance,
    in_blocks,
    in_panels,
    short_type,
    with_short_scales,
)
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.cpu.products.packing import panel_columns
from onnxite.dtypes import Precision, bfloat16, float32
from onnxite.graph import Graph, Tensor, nodes
from onnxite.graph.deferred import Contents, pieces
from onnxite.graph.tensor import stored
from onnxite.passes.cleanup import remove_unused
from onnxite.passes.sums import points
from onnxite.symbolic import as_index, extent_of

_BITS: dict[Precision, int] = {"int8": 8, "int4": 4}
_LARGEST_WEIGHT = 2.0**100


def _model_allows_rounding(node: nodes.Node, graph: Graph) -> bool:
    said = {graph.may_round[origin] for origin in node.origins if origin in graph.may_round}
    return said == {True}


def _are_ordinary(weights: Contents) -> bool:
    """Finite, and so far from overflow that no rounding or scaling brings them there."""
    return all(max(-float(x.min()), float(x.max())) < _LARGEST_WEIGHT for x in pieces(weights))


def _fits_short_sums(blocks: Blocks) -> bool:
    """Whether any such codes do, with any activations."""
    highest, zero = 2**blocks.bits - 1, blocks.centre
    terms = min(blocks.size, LARGEST_ROUNDED_BLOCK) // 2
    return max(zero, highest - zero) * LARGEST_CODE * terms <= LARGEST_SHORT_SUM


def _pays(node: PackedProduct, rows: Rows, size: int, cpu: Cpu) -> bool:
    costs, depth = cpu.costs.rounding, points(rows.inner)
    floats = points(node.loop_axes, ample=True)
    filled = math.ceil(depth / size) * size / depth
    integers = floats * filled * (costs.integer_share + costs.terms_to_scale / size)
    rounding = points([*rows.axes, *rows.inner], ample=True) * costs.operations
    return integers + rounding < costs.worth_it * floats


def _block_size(depth: int, bits: int, cpu: Cpu) -> int:
    """The longest that leaves no more to fill than the shortest does."""
    sizes = cpu.costs.rounding.block_sizes
    return min(sizes if bits == 8 else sizes[-1:], key=lambda size: (-depth % size, -size))


def _bytes_of(x: Tensor) -> int:
    return x.likely_size * x.dtype.itemsize


class _Narrower:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self._graph, self._cpu, self._kernel = graph, cpu, cpu.microkernels.get("blocks")
        self._readers, self.halver = graph.reader_counts(), Halver(graph, cpu)
        self._packed: dict[object, tuple[Microkernel, Tensor, int]] = {}
        self._factors: dict[Tensor, Tensor | None] = {}  # by packed operand
        # By its first operand: each product in its widest form, and its activations' factors.
        self.narrowed: dict[Tensor, tuple[PackedProduct, Tensor | None]] = {}

    def region(self, region: nodes.Region) -> nodes.Region:
        private = {x: n for n in region.nodes for x in n.outputs if self._readers[x] == 1}
        rounder, body = Rounder(self._graph, private), list[nodes.Node]()
        for node in region.nodes:
            if type(node) is PackedProduct:
                weights, node = node.operands[0], self._narrowed(node, rounder, body)
                forms = (
                    (node, self._factors.get(node.operands[0])),
                    *filter(None, [self.narrowed.get(weights)]),
                )
                self.narrowed[weights] = max(forms, key=lambda form: _bytes_of(form[0].operands[0]))
            body.append(node)
        return nodes.Region(tuple(body), region.results)

    def _narrowed(
        self, node: PackedProduct, rounder: Rounder, before: list[nodes.Node]
    ) -> PackedProduct:
        precision, weights = self._graph.precision_of(node), node.operands[0].constant
        count = points([*node.batch, node.column, *node.taps, node.run])
        if weights is None or node.total.dtype is not float32:
            return node
        if count < self._cpu.costs.rounding.fewest_weights:
            return node
        if blocks := node.microkernel.scales:
            may_round = precision in _BITS or _model_allows_rounding(node, self._graph)
            fits = self._kernel and (not self._kernel.widening or _fits_short_sums(blocks))
            return (
                self._in_integers(node, blocks.bits, rounder, before)
                if may_round and fits
                else node
            )
        if precision == "f32" or not _are_ordinary(weights):
            return node
        if precision == "bf16":
            return self.halver.narrowed(node, before)
        if self._kernel:
            return self._in_integers(node, _BITS[precision], rounder, before)
        return self._with_weights_alone(node, _BITS[precision])

    def _in_integers(
        self, node: PackedProduct, bits: int, rounder: Rounder, before: list[nodes.Node]
    ) -> PackedProduct:
        assert self._kernel is not None
        if (rows := rows_of(node, self._graph)) is None:
            return node
        blocks, depth = node.microkernel.scales, points(rows.inner)
        size = blocks.size if blocks else _block_size(depth, bits, self._cpu)
        if not _pays(node, rows, size, self._cpu):
            return node
        node, factors = self._with_blocks(node, self._kernel, depth, size, bits)
        return rounder.reading_blocks(node, rows, factors, before)

    def _with_weights_alone(self, node: PackedProduct, bits: int) -> PackedProduct:
        """With no instruction for bytes, a matrix still gains by the memory that it saves."""
        depth = points([node.run])
        size = _block_size(depth, bits, self._cpu)
        if node.taps or extent_of(node.run) % size != 0:
            return node
        kernel = replace(node.microkernel, right=float32)
        return self._with_blocks(node, kernel, depth, size, bits)[0]

    def _with_blocks(
        self, node: PackedProduct, kernel: Microkernel, depth: int, size: int, bits: int
    ) -> tuple[PackedProduct, Tensor | None]:
        """And any factors that its activations now need. Each `depth` of terms starts a block."""
        (x,), columns = node.operands, points([node.column])
        steps = points([*node.taps, node.run]) // depth * -(-depth // size)
        if (key := (x, kernel, depth, size, bits)) not in self._packed:
            assert x.constant is not None
            words, blocks, factors = x.constant, node.microkernel.scales, None
            if blocks is None:
                floats = words.reshape((-1, depth, node.panel))
                divisors = np.ones(depth, np.float32)
                if not kernel.left.is_float:
                    factors = stored(divisors := importance(floats))
                is_short = bool(kernel.widening)
                words, blocks = in_blocks(floats, divisors, size, bits, is_short=is_short)
            panel = panel_columns(columns, replace(kernel, scales=blocks), self._cpu)
            words = in_panels(words.reshape((-1, steps * blocks.rows, node.panel)), columns, panel)
            if not kernel.left.is_float and depth % (2 * size) == 0 and blocks.zero is not None:
                is_searched = bits == 4 and node.microkernel.scales is None  # too slow to do twice
                if short := bfloat16 if is_searched else short_type(words, blocks):
                    words, blocks = with_short_scales(words, blocks, short)
            self._packed[key] = replace(kernel, scales=blocks), stored(words), panel
            self._factors[self._packed[key][1]] = factors
        kernel, weights, panel = self._packed[key]
        node = replace(node, microkernel=kernel, operands=(weights,), panel=panel)
        return replace(node, steps=as_index(steps * size // kernel.terms)), self._factors[weights]


def narrow_products(graph: Graph, cpu: Cpu) -> Graph:
    ties = find_ties(graph)
    if not graph.precisions and not any(graph.may_round.values()):
        return with_ties(graph, ties, {})
    narrower = _Narrower(graph, cpu)
    graph = remove_unused(graph.with_regions(narrower.region))
    direct = partial(narrower.halver.without_copies, readers=graph.reader_counts())
    graph = replace(graph.with_regions(direct), layouts=narrower.halver.layouts, rounded_tables={})
    return with_ties(graph, ties, narrower.narrowed)
