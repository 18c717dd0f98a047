"""Storing each product's right operand in the order it is read; now, if it is constant."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import TypeAlias

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import Microkernel
from onnxite.cpu.products.block_packing import pack_blocks
from onnxite.cpu.products.finding import looked_up, unguarded
from onnxite.cpu.products.nodes import PackedProduct, Product
from onnxite.cpu.products.short_sums import split_for_short_sums
from onnxite.dtypes import DType, as_dtype, float32
from onnxite.graph import Graph, Tensor, nodes
from onnxite.graph.deferred import Contents, mapped
from onnxite.graph.evaluator import deferred
from onnxite.graph.limits import Allowance
from onnxite.graph.primitives import define, is_constant
from onnxite.graph.tensor import stored
from onnxite.passes.sums import points
from onnxite.symbolic import (
    Expr,
    Var,
    as_index,
    axis,
    bitcast,
    branch,
    cast,
    ceil_div,
    extent_of,
    is_op,
    product,
    ravel,
    substitute,
    substituter,
    unravel,
)

_Packed: TypeAlias = tuple[Microkernel, tuple[Tensor, ...]]


def panel_columns(columns: int, kernel: Microkernel, cpu: Cpu) -> int:
    """The tile width that takes the fewest cycles for each row and step."""
    lanes, costs = cpu.lanes(kernel.total), cpu.costs.products

    def cycles(vectors: int, rows: int) -> float:
        loads = rows + vectors
        limit = max(rows * vectors, loads, cpu.costs.sums_in_flight)
        drag = (loads + costs.weight_load_extra * vectors) * costs.load_share
        return (limit + drag) / cpu.costs.multiply_adds / rows

    def cost(width: int) -> float:
        full, rest = divmod(-(-columns // lanes), width)
        rows = cpu.tile_rows(kernel, width * lanes)
        return full * cycles(width, rows) + (cycles(rest, rows) if rest else 0)

    def fits(width: int) -> bool:
        rows = cpu.tile_rows(kernel, width * lanes)
        # Beside the sums and the weights: the left word, and the product on its way to its sum.
        has_room = kernel.adds or (rows + 1) * width + 2 <= cpu.target.vector_registers
        return rows >= costs.fewest_tile_rows and has_room

    return lanes * min(filter(fits, range(1, costs.most_vectors + 1)), key=cost)


def _joined(positions: list[Expr], word: DType) -> Expr:
    """Their bits as one word, the first lowest."""
    if len(positions) == 1:
        return positions[0]
    bits = positions[0].dtype.bits
    unsigned = as_dtype(f"uint{bits}")
    parts = [cast(bitcast(x, unsigned), word) << bits * i for i, x in enumerate(positions)]
    return functools.reduce(Expr.__or__, parts)


def _packing(node: Product, column: Var, panel: int) -> nodes.Compute:
    """For a product whose one `column` stands for all of its columns."""
    batch, (*taps, run), depth = node.batch, node.summed, node.microkernel.depth

    def element(*at: Expr) -> Expr:
        position = at[len(batch)] * panel + at[-1]
        values = (*at[: len(batch)], position, *at[len(batch) + 1 : -2])
        place = dict(zip((*batch, column, *taps), values, strict=True))
        held = [substitute(node.right, place | {run: at[-2] * depth + i}) for i in range(depth)]
        return branch(position < extent_of(column), _joined(held, node.microkernel.word), 0)

    shape = [*map(extent_of, batch), ceil_div(extent_of(column), panel), *map(extent_of, taps)]
    return define([*shape, extent_of(run) // depth, panel], element)


def _with_one_column(node: Product) -> Product:
    sizes = [extent_of(v) for v in node.columns]
    column = axis("column", product(sizes))
    flat = substituter(dict(zip(node.columns, unravel(column, sizes), strict=True)))
    return replace(node.map(flat), columns=(column,))


def _with_narrow_right(node: Product) -> Product:
    """Half-precision weights stay so: tiles widen them as they go."""
    right = node.right
    if not is_op(right, "cast") or not right.dtype is float32 is right.args[0].dtype.wide:
        return node
    (narrow,) = right.args
    return replace(node, right=narrow, microkernel=replace(node.microkernel, right=narrow.dtype))


def arranged(kernel: Microkernel, words: Contents, panels: int, cpu: Cpu) -> _Packed:
    """Constant words, [..., run, column] in so many `panels`, for the fastest steps they allow."""
    run, panel = words.shape[-2:]
    if kernel.widening:
        count, parts = split_for_short_sums(words, panels, cpu)
        return replace(kernel, words=count), tuple(map(stored, parts))
    if kernel.square and run % 2 == 0:
        in_pairs = lambda part: part.reshape(-1, 2, panel).swapaxes(-1, -2)
        words = mapped(words, 2, (run // 2, panel, 2), words.dtype, in_pairs)
        kernel = replace(kernel, words=2)
    return kernel, (stored(words),)


def _for_any_values(kernel: Microkernel) -> Microkernel:
    """Short sums are exact only over weights that were made to fit them."""
    return Microkernel(kernel.left, kernel.right, kernel.total) if kernel.widening else kernel


def _in_small_loops(graph: Graph, cpu: Cpu) -> set[Tensor]:
    """The results of the products in those loops whose weights all fit in the cache."""
    found: set[Tensor] = set()
    for loop in (node for node in graph.body.walk() if isinstance(node, nodes.Loop)):
        inside = [n for region in loop.regions for n in region.walk() if isinstance(n, Product)]
        sizes = (points([*n.batch, *n.columns, *n.summed]) * n.right.dtype.itemsize for n in inside)
        if sum(sizes) <= cpu.costs.products.cached_weights:
            found.update(n.output for n in inside)
    return found


class _Packer:
    def __init__(self, cpu: Cpu, graph: Graph) -> None:
        self._cpu, self._allowance = cpu, Allowance(graph.weight_bytes)
        self._recurrent = _in_small_loops(graph, cpu)
        self._constants: dict[object, _Packed] = {}

    def region(self, region: nodes.Region) -> nodes.Region:
        groups = (self._packed(n) if isinstance(n, Product) else [n] for n in region.nodes)
        return nodes.Region(tuple(node for group in groups for node in group), region.results)

    def _constant(self, node: Product, panel: int) -> _Packed | None:
        (column,), cpu = node.columns, self._cpu
        pack = _packing(node, column, panel)
        key = (pack.body, pack.output.shape)
        if key not in self._constants and is_constant(pack) and self._allowance.spend(pack):
            if in_blocks := pack_blocks(node.right, node.batch, column, node.summed, panel):
                words, blocks = in_blocks
                self._constants[key] = replace(node.microkernel, scales=blocks), (words,)
            else:
                array = deferred(pack)
                panels = math.prod(array.shape[: len(node.batch) + 1])
                self._constants[key] = arranged(node.microkernel, array, panels, cpu)
        return self._constants.get(key)

    def _packed(self, node: Product) -> list[nodes.Node]:
        """The `PackedProduct`, after the node that packs its operand unless that is constant."""
        panel = panel_columns(points(node.columns, ample=True), node.microkernel, self._cpu)
        node = _with_narrow_right(_with_one_column(node))
        (column,) = node.columns
        matrix, found = ravel(node.batch, [*map(extent_of, node.batch)]), None
        if lookup := looked_up(node.right, (column, *node.summed)):
            choice, option, each = lookup
            if found := self._constant(replace(node, batch=(option,), right=each), panel):
                matrix = choice
        found = found or self._constant(node, panel)
        pack = replace(_packing(node, column, panel), origins=node.origins)
        kernel, operands = found or (_for_any_values(node.microkernel), (pack.output,))
        left, guard = unguarded(node.left)
        (*taps, run) = node.summed
        packed = PackedProduct(
            outputs=node.outputs,
            operands=operands,
            origins=node.origins,
            microkernel=kernel,
            batch=node.batch,
            rows=node.rows,
            column=column,
            taps=tuple(taps),
            run=run,
            left=left,
            guard=guard,
            matrix=matrix,
            start=as_index(0),
            steps=as_index(product(map(extent_of, taps)) * (extent_of(run) // kernel.step)),
            panel=panel,
            stays_cached=node.output in self._recurrent,
            total=node.total,
            epilogue=node.epilogue,
            at=node.at,
        )
        return [packed] if found else [pack, packed]


def pack_products(graph: Graph, cpu: Cpu) -> Graph:
    return graph.with_regions(_Packer(cpu, graph).region)
