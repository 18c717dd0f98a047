"""Whether a sum of products runs in tiles, and which operand is packed.

Where that hangs on a size that is only guessed at, each way is compiled, and the run chooses.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from onnxite.cpu.description import Cpu
from onnxite.cpu.products.finding import Size, arrangements, possible_runs, suits_tiles
from onnxite.cpu.products.nodes import Product
from onnxite.graph import Graph, Read, nodes
from onnxite.passes.sums import is_fixed, points
from onnxite.symbolic import FALSE, TRUE, Dim, Expr, Var, all_of, as_index, extent_of, product


def _exact(axes: Sequence[Var]) -> Dim:
    return product(map(extent_of, axes))


def _has_long_rows(turned: Product) -> bool:
    """Whether its left operand is no constant, and lies as tiles read it."""
    runs = possible_runs(turned) if turned.columns and not turned.batch else []
    if not runs or not isinstance(turned.left, Read) or is_fixed(turned.left):
        return False
    return runs[0].dimensions[-1] == turned.left.tensor.rank - 1


def _most_dots(turned: Product, cpu: Cpu) -> int:
    """Queries that lie across the sum are gathered, which tiles beat as soon as they may run."""
    is_along = isinstance(turned.right, Read) and turned.summed[-1] is turned.right.args[-1]
    costs = cpu.costs
    return costs.maps.most_shared_copies if is_along else costs.products.fewest_rows_to_pack - 1


def _few_against_many(turned: Product, size: Size, most: int, cpu: Cpu) -> Expr:
    """A few queries against many rows: packing those would cost more than the product."""
    few, many = size(turned.columns), size(turned.rows)
    return all_of((few <= most, many >= cpu.costs.products.turned_rows_per_column * few))


def _may_be_attention(node: Product) -> bool:
    """A branch around it would store its scores, which costs far more than a needless packing."""
    rows, others = (as_index(_exact(axes)).free for axes in (node.rows, node.columns + node.summed))
    return bool(node.batch) or not rows.isdisjoint(others)


def _either(condition: Expr, then: nodes.Node, otherwise: nodes.Node) -> nodes.Node:
    if condition in (TRUE, FALSE):
        return then if condition is TRUE else otherwise
    return nodes.either(condition, [then], [otherwise])


def _chosen(node: nodes.Node, cpu: Cpu) -> nodes.Node:
    if not isinstance(node, nodes.Compute):
        return node
    options = arrangements(node.axes, node.body, cpu)
    if not options or suits_tiles(options[0], partial(points, ample=True), cpu) is FALSE:
        return node
    best, *others = (replace(p, outputs=node.outputs, origins=node.origins) for p in options)
    is_settled = suits_tiles(best, points, cpu) is TRUE or _may_be_attention(best)
    size: Size = partial(points, ample=True) if is_settled else _exact
    suits, turnings = suits_tiles(best, size, cpu), []
    for turned in filter(_has_long_rows, others):
        # The fewest need no tiles at all: their sums share each row as it passes.
        are_dots = _few_against_many(turned, size, _most_dots(turned, cpu), cpu)
        most = cpu.costs.products.most_turned_vectors * cpu.lanes(turned.total.dtype)
        suits &= ~are_dots
        turnings.append((_few_against_many(turned, size, most, cpu) & ~are_dots, turned))
    chosen = _either(suits, best, node)
    for condition, turned in turnings:
        chosen = _either(condition, turned, chosen)
    return chosen


def find_products(graph: Graph, cpu: Cpu) -> Graph:
    return graph.with_nodes(partial(_chosen, cpu=cpu))
