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
from onnxite.cpu.narrow.activations import Rows, reading, rounding_of, rows_of, with_formula
from onnxite.cpu.narrow.halves import Halver
from onnxite.cpu.narrow.nodes import Rounding
from onnxite.cpu.narrow.weights import in_blocks
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.dtypes import PRECISIONS, Array, Precision, float32
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.tensor import stored
from onnxite.passes.cleanup import remove_unused
from onnxite.passes.sums import points
from onnxite.symbolic import as_index, ceil_div, extent_of, product

_BITS: dict[Precision, int] = {"int8": 8, "int4": 4}


def _fits_short_sums(blocks: Blocks) -> bool:
    """Whether any such codes do, with any activations."""
    highest = 2**blocks.bits - 1
    zero = 2 ** (blocks.bits - 1) if blocks.zero is None else blocks.zero
    terms = min(blocks.size, LARGEST_ROUNDED_BLOCK) // 2
    return max(zero, highest - zero) * LARGEST_CODE * terms <= LARGEST_SHORT_SUM


def _with_steps(node: PackedProduct, kernel: Microkernel, weights: Tensor) -> PackedProduct:
    steps = product(map(extent_of, node.taps)) * ceil_div(extent_of(node.run), kernel.step)
    return replace(node, microkernel=kernel, operands=(weights,), steps=as_index(steps))


class _Narrower:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self._graph, self._cpu, self._kernel = graph, cpu, cpu.microkernels.get("blocks")
        self._readers = graph.reader_counts()
        self._weights: dict[object, tuple[Tensor, Blocks]] = {}
        self.halver = Halver(graph, cpu)

    def _precision(self, node: PackedProduct) -> Precision:
        """A kernel may do the work of several layers, and is as wide as any of them must be."""
        known = self._graph.precisions
        return min(
            (known[o] for o in node.origins if o in known), key=PRECISIONS.index, default="f32"
        )

    def _may_round(self, node: PackedProduct) -> bool:
        asked = [self._graph.may_round[o] for o in node.origins if o in self._graph.may_round]
        return self._precision(node) in _BITS or (bool(asked) and all(asked))

    def _pays(self, node: PackedProduct, rows: Rows, size: int) -> bool:
        costs, depth = self._cpu.costs.rounding, points(rows.inner)
        floats = points(node.loop_axes, ample=True) / self._cpu.costs.multiply_adds
        padded = math.ceil(depth / size) * size / depth
        integers = floats * padded * (costs.integer_share + costs.terms_to_scale / size)
        rounding = points([*rows.axes, *rows.inner], ample=True) * costs.operations / 2
        return integers + rounding < costs.worth_it * floats

    def _size(self, depth: int, bits: int) -> int:
        """The longest block that leaves no more to fill than the shortest does."""
        sizes = self._cpu.costs.rounding.block_sizes
        return min(sizes if bits == 8 else sizes[-1:], key=lambda size: (-depth % size, -size))

    def _quantized(self, x: Tensor, depth: int, size: int, bits: int) -> tuple[Tensor, Blocks]:
        assert x.constant is not None
        if (key := (x, depth, size, bits)) not in self._weights:
            is_short = self._kernel is not None and bool(self._kernel.widening)
            floats = x.constant.reshape(-1, depth, x.constant.shape[-1])
            words, blocks = in_blocks(floats, size, bits, is_short=is_short)
            self._weights[key] = stored(words), blocks
        return self._weights[key]

    def _in_integers(self, node: PackedProduct) -> tuple[Rows, Microkernel, Tensor] | None:
        kernel, rows = self._kernel, rows_of(node, self._graph)
        if kernel is None or rows is None:
            return None
        weights, depth = node.operands[0], points(rows.inner)
        if blocks := node.microkernel.scales:
            if (kernel.widening and not _fits_short_sums(blocks)) or not self._pays(
                node, rows, blocks.size
            ):
                return None
        else:
            bits = _BITS[self._precision(node)]
            if not self._pays(node, rows, size := self._size(depth, bits)):
                return None
            weights, blocks = self._quantized(weights, depth, size, bits)
        return rows, replace(kernel, scales=blocks), weights

    def _with_weights_alone(self, node: PackedProduct) -> PackedProduct:
        """With no instruction for bytes, a matrix still gains by the memory that it saves."""
        bits, depth = _BITS[self._precision(node)], points([node.run])
        size = self._size(depth, bits)
        if node.taps or extent_of(node.run) % size != 0:
            return node
        weights, blocks = self._quantized(node.operands[0], depth, size, bits)
        return _with_steps(node, replace(node.microkernel, right=float32, scales=blocks), weights)

    def region(self, region: nodes.Region) -> nodes.Region:
        private = {x: n for n in region.nodes for x in n.outputs if self._readers[x] == 1}
        made: dict[object, Rounding] = {}
        body: list[nodes.Node] = []
        for node in region.nodes:
            if type(node) is PackedProduct and self._is_layer(node):
                precision = self._precision(node)
                if (
                    self._may_round(node)
                    and self._has_codes(node)
                    and (found := self._in_integers(node))
                ):
                    rows, kernel, weights = found
                    assert isinstance(rows.body, Read) and kernel.rounded is not None
                    maker, origins = private.get(rows.body.tensor), node.origins
                    if maker and (computed := with_formula(rows, maker, self._graph)):
                        rows, origins = computed, maker.origins
                    new = rounding_of(rows, kernel.rounded, origins)
                    rounding = made.setdefault((new.body, new.rows, new.inner, new.form), new)
                    body += [new] * (rounding is new)
                    node = _with_steps(reading(node, rows, rounding.output), kernel, weights)
                elif node.microkernel.scales is None:
                    if precision == "bf16":
                        node = self.halver.narrowed(node, body)
                    elif precision in _BITS and self._kernel is None:
                        node = self._with_weights_alone(node)
            body.append(node)
        return nodes.Region(tuple(body), region.results)

    def _has_codes(self, node: PackedProduct) -> bool:
        return node.microkernel.scales is not None or self._precision(node) in _BITS

    def _is_layer(self, node: PackedProduct) -> bool:
        """Whether it is a float32 product with enough constant weights, all finite."""
        weights: Array | None = node.operands[0].constant
        if weights is None or node.total.dtype is not float32:
            return False
        if self._precision(node) == "f32" and not self._may_round(node):
            return False
        count = points([*node.batch, node.column, *node.taps, node.run])
        return count >= self._cpu.costs.rounding.fewest_weights and bool(np.isfinite(weights).all())


def narrow_products(graph: Graph, cpu: Cpu) -> Graph:
    if not graph.precisions and not any(graph.may_round.values()):
        return graph
    narrower = _Narrower(graph, cpu)
    graph = remove_unused(graph.with_regions(narrower.region))
    direct = partial(narrower.halver.without_copies, readers=graph.reader_counts())
    return replace(graph.with_regions(direct), layouts=narrower.halver.layouts)
