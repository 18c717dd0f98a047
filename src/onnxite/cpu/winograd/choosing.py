"""Winograd's minimal filtering for 3x3 windows, where a cost formula says that it pays.

It changes rounding: F(4x4, 3x3) is several times less accurate than the direct sum.
"""

from __future__ import annotations

import math
from dataclasses import fields

import numpy as np

from onnxite.cpu.description import Cpu
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.cpu.winograd.nodes import Winograd
from onnxite.dtypes import Array
from onnxite.graph import Graph, nodes
from onnxite.graph.deferred import Contents, mapped
from onnxite.graph.tensor import stored
from onnxite.passes.sums import points
from onnxite.symbolic import Const, Var, estimate, extent_of, substitute, symbol

# The filter transforms that go with the data transforms in `transforms`.
_FILTER = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
# Inputs beyond 2^64 are computed directly, so below this no transform can overflow.
_LARGEST_WEIGHT = 2.0**24
_UNREAD = 1e-6  # of the usual energy: a filter with less for a channel or a tap ignores it


def _slides(node: PackedProduct, row: Var, tap: Var) -> bool:
    """Whether the left operand depends on the two only through their sum."""
    y, t, u = symbol("y"), symbol("t"), symbol("u")
    return all(
        row in node.left.free
        and substitute(e, {row: y + t, tap: u}) is substitute(e, {row: y, tap: u + t})
        for e in (node.left, node.guard)
    )


def _best_block(node: PackedProduct, height: int, width: int, cpu: Cpu, pace: int) -> int | None:
    """The direct sum runs at `pace` times the speed of float32."""
    costs, rate = cpu.costs.winograd, cpu.costs.multiply_adds
    lanes, depth = cpu.lanes(), points([node.run])
    vectors = math.ceil(points([node.column]) / lanes)
    images, panels = points(node.rows[:-2]), math.ceil(vectors * lanes / node.panel)

    def with_weights(compute: float, taps: int) -> float:
        memory = taps * depth * vectors * cpu.target.vector_bytes / costs.bytes_per_cycle
        return max(compute, memory) + min(compute, memory) * costs.unhidden

    def cycles(block: int) -> float:
        patches = images * math.ceil(height / block) * math.ceil(width / block)
        size = (block + 2) ** 2
        transforms = (math.ceil(depth / lanes) + vectors) * costs.cycles_per_point
        products = patches * size * (depth * vectors / rate + panels * costs.cycles_per_row)
        return with_weights(products, size) + patches * size * transforms

    block = min(_FILTER, key=cycles)
    direct = with_weights(images * height * width * 9 * depth * vectors / rate, 9) / pace
    return block if cycles(block) < costs.worth_it * direct else None


def _choice(node: PackedProduct, cpu: Cpu, pace: int) -> tuple[int | None, int]:
    """The block, and the fewest pixels for which it pays. An image of open size may be large."""
    sides = [extent_of(v) for v in node.rows[-2:]]
    growth = cpu.costs.winograd.large_image
    likely_height, likely_width = map(estimate, sides)
    height, width = (estimate(n) * (1 if isinstance(n, Const) else growth) for n in sides)
    block = _best_block(node, height, width, cpu, pace)
    if block is None or block == _best_block(node, likely_height, likely_width, cpu, pace):
        return block, 0
    tried = range(block, max(height, width))
    pays = (n * n for n in tried if _best_block(node, n, n, cpu, pace) == block)
    return block, points(node.rows[:-2]) * next(pays, height * width)


def _transformed(packed: Contents, block: int) -> Contents:
    """[..., 3, 3, run, column] to [..., block + 2, block + 2, run, column]"""
    both = np.kron(_FILTER[block], _FILTER[block])

    def transform(panels: Array) -> Array:
        # A product for each row is so small that BLAS starts no threads, which would spin.
        result = np.empty((len(panels), len(both), *panels.shape[-2:]), np.float32)
        for panel, taps in zip(result, panels, strict=True):
            rows = np.ascontiguousarray(np.moveaxis(taps, 2, 0), np.float64)
            panel[:] = (both @ rows.reshape(len(rows), 9, -1)).swapaxes(0, 1)
        return result

    return mapped(packed, 4, (block + 2, block + 2, *packed.shape[-2:]), np.float32, transform)


def _importance(packed: Array) -> Array | None:
    """How much each channel of the input matters, every filter having an equal say; and the same
    of only the channels that all filters read, since no other can excuse an outlier beside it.

    [..., panel, 3, 3, run, column] to [..., 2, run]. None if no window can be judged that way.
    """
    by_channel = np.einsum("...ijkn,...ijkn->...kn", packed, packed, dtype=np.float64)
    by_tap = np.einsum("...ijkn,...ijkn->...ijn", packed, packed, dtype=np.float64)
    totals = by_channel.sum(-2, keepdims=True)
    if (by_tap < _UNREAD * totals[..., None, :]).any():
        return None
    shares = by_channel / np.maximum(totals, np.finfo(np.float64).tiny)
    overall = shares.mean((-3, -1))
    common = overall * (shares.min((-3, -1), where=totals > 0, initial=1) >= _UNREAD * overall)
    if (common.sum(-1) < overall.sum(-1) / 2).any():  # ordinary patches would look uneven
        return None
    return np.stack([overall, common], -2).astype(np.float32)


def _direct_pace(node: PackedProduct, graph: Graph, cpu: Cpu) -> int:
    """Transformed operands stay float32, since they would round too much in bfloat16."""
    kernel = cpu.microkernels.get("bfloat16") if graph.precision_of(node) == "bf16" else None
    if kernel is None or points([node.run]) % kernel.depth:
        return 1
    return kernel.depth * (cpu.costs.products.matrix_speedup if kernel.matrix else 1)


def _rewritten(node: nodes.Node, graph: Graph, cpu: Cpu) -> nodes.Node:
    if (
        type(node) is not PackedProduct
        or len(node.rows) < 2
        or not isinstance(node.run.extent, Const)
    ):
        return node
    weights = node.operands[0].constant
    if weights is None or weights.dtype != np.float32 or [v.extent for v in node.taps] != [3, 3]:
        return node
    if not all(_slides(node, *pair) for pair in zip(node.rows[-2:], node.taps, strict=True)):
        return node
    block, fewest_pixels = _choice(node, cpu, _direct_pace(node, graph, cpu))
    if block is None or not np.abs(values := np.asarray(weights)).max() < _LARGEST_WEIGHT:
        return node
    if (importance := _importance(values)) is None:
        return node
    parts = {field.name: getattr(node, field.name) for field in fields(node)}
    parts["operands"] += (stored(_transformed(weights, block)), stored(importance))
    return Winograd(**parts, block=block, fewest_pixels=fewest_pixels)


def use_winograd(graph: Graph, cpu: Cpu) -> Graph:
    return graph.with_nodes(lambda node: _rewritten(node, graph, cpu))
