"""Cutting a deep product with few results along its sum, so that threads can share it.

The parts follow from the depth alone, so the result is the same bits for any number of threads.
"""

from __future__ import annotations

from dataclasses import replace

from onnxite.cpu.description import Cpu
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.graph import Graph, Tensor, nodes
from onnxite.graph.primitives import tabulate
from onnxite.passes.sums import points
from onnxite.symbolic import (
    Dim,
    Expr,
    as_dim,
    as_index,
    axis,
    estimate,
    extent_of,
    maximum,
    reduce,
    static,
    substitute,
)


def _is_too_deep(node: PackedProduct, cpu: Cpu) -> bool:
    """A depth that is only guessed to be short counts too, if nothing else can be long."""
    costs, depth = cpu.costs.products, extent_of(node.run)
    if type(node) is not PackedProduct or node.taps or node.microkernel.step != 1:
        return False
    if extent_of(node.column).free:  # with many of them, the parts' sums would outgrow the operands
        return False
    is_open = bool(depth.free) and static(node.output.shape) is not None
    is_deep = is_open or estimate(depth) >= costs.fewest_deep_parts * costs.deep_part
    blocks, panels = (
        -(-points(node.rows) // costs.unit_rows),
        -(-points([node.column]) // node.panel),
    )
    return is_deep and points(node.batch) * blocks * panels <= costs.most_deep_units


def _piece(node: PackedProduct, start: Expr, count: Dim) -> PackedProduct:
    run = axis("piece", count)
    return replace(node, run=run, left=substitute(node.left, {node.run: start + run}), start=start)


def _in_parts(node: nodes.Node, cpu: Cpu) -> list[nodes.Node]:
    """The node keeps the last part, and its epilogue adds the others."""
    if not isinstance(node, PackedProduct) or not _is_too_deep(node, cpu):
        return [node]
    depth, length = extent_of(node.run), cpu.costs.products.deep_part
    count, own = as_index(maximum(depth - 1, 0) // length), (*node.batch, *node.rows, node.column)
    at = (part := axis("part", count), *own)
    sums = Tensor(node.total.dtype, [as_dim(extent_of(v)) for v in at])
    parts = replace(
        _piece(node, part * length, length),
        outputs=(sums,),
        batch=(part, *node.batch),
        epilogue=node.total,
        at=at,
    )
    joined = tabulate(reduce("add", [count], lambda i: sums[i, *own]), own)
    epilogue = substitute(node.epilogue, {node.total: joined.output[own] + node.total})
    last = _piece(node, count * length, maximum(depth - count * length, 0))
    return [parts, replace(joined, origins=node.origins), replace(last, epilogue=epilogue)]


def split_deep_products(graph: Graph, cpu: Cpu) -> Graph:
    def visit(region: nodes.Region) -> nodes.Region:
        body = (part for node in region.nodes for part in _in_parts(node, cpu))
        return nodes.Region(tuple(body), region.results)

    return graph.with_regions(visit)
