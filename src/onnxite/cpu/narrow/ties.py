"""A table of embeddings that is also a layer's weights is stored once, as the layer has it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from onnxite.cpu.products.nodes import PackedProduct
from onnxite.dtypes import bfloat16, float32, int32, uint16
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.evaluator import evaluate_compute
from onnxite.graph.primitives import tabulate
from onnxite.passes.cleanup import remove_unused
from onnxite.passes.sums import is_fixed, points
from onnxite.symbolic import (
    Expr,
    Var,
    as_index,
    axis,
    bitcast,
    cast,
    convert,
    equal,
    extent_of,
    find,
    is_op,
    replace,
    split_axes,
    substitute,
    unravel,
    walk,
)

_FEWEST_WEIGHTS = 1 << 16
_COMPARED_AT_ONCE = 1 << 21


class Tie(NamedTuple):
    """`element` is the weight of `layer` for one column and one position in its sum."""

    element: Expr
    column: Expr
    position: Var
    layer: PackedProduct


def _half(word: Expr, which: Expr) -> Expr:
    return cast(word >> cast(which * 16, int32), uint16)


def weight(layer: PackedProduct, column: Expr, position: Expr) -> Expr:
    """As float32, from its packed operand."""
    (x,), kernel, blocks = layer.operands, layer.microkernel, layer.microkernel.scales
    step, within = position // kernel.terms, position % kernel.terms

    def word(row: Expr | int, lane: Expr = column % layer.panel) -> Expr:
        first = (column // layer.panel * layer.steps + step) * kernel.rows
        return x[unravel((first + row) * layer.panel + lane, x.shape)]

    if blocks is None:
        if kernel.depth == 1:
            return convert(word(0), float32)
        place = column % layer.panel * kernel.words + within // 2
        return convert(bitcast(_half(word(0, place), within % 2), bfloat16), float32)
    each = 32 // blocks.bits
    shift = cast(within % each * blocks.bits, int32)
    code = cast(word(blocks.head + within // each) >> shift & 2**blocks.bits - 1, float32)
    zero = bitcast(word(1), float32) if blocks.zero is None else blocks.zero
    if blocks.scale is float32:
        return (code - zero) * bitcast(word(0), float32)
    place = within // blocks.size * layer.panel + column % layer.panel
    scale = bitcast(_half(word(0, place // 2), place % 2), blocks.scale)
    return (code - zero) * convert(scale, float32)


def _are_equal(formula: Expr, row: Var, position: Var, layer: PackedProduct) -> bool:
    rows = points([row])
    count = max(_COMPARED_AT_ONCE // points([position]) // layer.panel, 1) * layer.panel
    for first in (0, *range(layer.panel, rows, count)):  # most that differ do so at once
        own = axis("row", min(count if first else layer.panel, rows - first))
        both = substitute(formula, {row: first + own}), weight(layer, first + own, position)
        axes, (same,) = split_axes([own, position], [equal(*[bitcast(x, int32) for x in both])])
        if not evaluate_compute(tabulate(same, axes), {}).all():
            return False
    return True


def _ties(node: nodes.Compute, layer: PackedProduct, graph: Graph) -> Iterator[Tie]:
    row, depth = axis("option", extent_of(layer.column)), points([*layer.taps, layer.run])
    tables = [read for read in find(Read, node.body) if read.tensor.constant is not None]
    for read in (
        x for x in tables if x.args and x.args[0].reads and x.tensor.shape[0] == row.extent
    ):
        for part in (x for x in walk(node.body) if x.dtype is float32):
            formula = replace(part, {read.args[0]: row})
            others = [*formula.free - {row}]
            if row not in formula.free or len(others) != 1 or others[0].extent != depth:
                continue
            # Outside its branch, the row may be out of range.
            if not is_fixed(formula) or any(is_op(x, "branch") for x in walk(part)):
                continue
            if (table := graph.rounded_tables.get(read.tensor)) is not None:
                formula = convert(table[row, others[0]], float32)
            if _are_equal(formula, row, others[0], layer):
                yield Tie(part, read.args[0], others[0], layer)
                return


def find_ties(graph: Graph) -> list[Tie]:
    layers = {
        node.operands[0]: node
        for node in graph.body.walk()
        if type(node) is PackedProduct and node.operands[0].constant is not None
        if node.total.dtype is float32 and node.matrix == 0
        if points([node.column, *node.taps, node.run]) >= _FEWEST_WEIGHTS
    }
    by_columns: dict[Expr, list[PackedProduct]] = {}
    for layer in layers.values():
        by_columns.setdefault(extent_of(layer.column), []).append(layer)
    found: list[Tie] = []
    for node in (node for node in graph.body.walk() if isinstance(node, nodes.Compute)):
        sizes = {as_index(x.shape[0]) for x in node.inputs() if x.rank and x.constant is not None}
        for layer in (layer for n in sizes & by_columns.keys() for layer in by_columns[n]):
            found += _ties(node, layer, graph)
    return found


def with_ties(
    graph: Graph,
    ties: Sequence[Tie],
    narrowed: Mapping[Tensor, tuple[PackedProduct, Tensor | None]],
) -> Graph:
    """`narrowed` has, by its first operand, a layer as it now is, and its activations' factors."""
    elements: dict[Expr, Expr] = {}
    for element, column, position, layer in ties:
        layer, factors = narrowed.get(layer.operands[0], (layer, None))
        if layer.steps * layer.microkernel.terms == position.extent:  # no block is filled up
            value = weight(layer, column, position)
            elements[element] = (
                value if factors is None else value * factors[position % factors.size]
            )

    def tied(node: nodes.Node) -> nodes.Node:
        is_map = isinstance(node, nodes.Compute)
        return node.map(lambda body: replace(body, elements)) if is_map else node

    return remove_unused(graph.with_nodes(tied)) if elements else graph
