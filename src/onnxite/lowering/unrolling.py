"""Which of a reduction's axes are unrolled, and which is vectorized."""

from __future__ import annotations

import itertools
import math

from onnxite.loops import Load
from onnxite.symbolic import (
    Const,
    Expr,
    Reduce,
    Var,
    as_index,
    estimate,
    extent_of,
    find,
    static,
    stride,
    walk,
)
from onnxite.target.costs import Costs


def size_of(*exprs: Expr) -> int:
    return sum(1 for _ in walk(*exprs, into=lambda node: not isinstance(node, Load)))


def _is_small(node: Reduce, costs: Costs) -> bool:
    return len(find(Reduce, node)) == 1 and size_of(node.body) <= costs.reductions.small_body


def unrolled_points(node: Reduce, costs: Costs) -> list[dict[Var, Expr]] | None:
    """Every point of a reduction that is short enough to unroll."""
    extents = static(node.args[1:])
    if extents is None or math.prod(extents) > costs.reductions.most_unrolled_terms:
        return None
    if not _is_small(node, costs):
        return None
    grid = itertools.product(*map(range, extents))
    return [dict(zip(node.axes, map(as_index, point), strict=True)) for point in grid]


def unrolled_row(node: Reduce, costs: Costs) -> list[dict[Var, Expr]] | None:
    """The points of the last axes of a window that is too large to unroll whole. The very last
    moves slowest, so that neighbouring terms may share what they load.
    """
    if len(node.axes) < 2 or not _is_small(node, costs):
        return None
    sizes: dict[Var, int] = {}
    for v in reversed(node.axes[1:]):
        size = extent_of(v)
        terms = math.prod(sizes.values(), start=size.hi)
        if not isinstance(size, Const) or terms > costs.reductions.most_unrolled_row:
            break
        sizes[v] = size.value
    grid = itertools.product(*map(range, sizes.values())) if sizes else ()
    return [dict(zip(sizes, map(as_index, point), strict=True)) for point in grid] or None


def summed_vector_axis(node: Reduce, lanes: int, costs: Costs) -> Var | None:
    """The axis along which a scalar reduction is vectorized: that with most adjacent loads."""
    loads = find(Load, node.body)
    inner_extents = [extent for r in find(Reduce, node.body) for extent in r.args[1:]]

    def merit(v: Var) -> tuple[int, int]:
        return sum(stride(x.index, v) == 1 for x in loads), estimate(extent_of(v), ample=True)

    options = [
        v
        for v in reversed(node.axes)
        if extent_of(v).hi >= costs.least_fill * lanes
        and not any(v in extent.free for extent in inner_extents)
    ]
    return max(options, key=merit, default=None)
