"""A `Compute` as a loop nest over flat memory, and the analysis that picks its loops' order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from onnxite.cpu.costs import CpuCosts
from onnxite.cpu.description import Cpu
from onnxite.loops import Load
from onnxite.lowering.groups import group_size
from onnxite.lowering.unrolling import size_of, summed_vector_axis, unrolled_points
from onnxite.symbolic import (
    Const,
    Expr,
    Op,
    Reduce,
    Var,
    as_index,
    axis,
    estimate,
    extent_of,
    find,
    minimum,
    product,
    recombine,
    rewriter,
    split_axes,
    stride,
    substitute,
    substituter,
    walk,
)


@dataclass(frozen=True)
class Nest:
    """For all `axes`, outermost first: the element that `destination` names becomes `body`."""

    axes: tuple[Var, ...]
    destination: Load
    body: Expr


def simplify_address(node: Expr) -> Expr | None:
    if isinstance(node, Load) and (index := recombine(node.index)) is not node.index:
        return node.rebuild((index, node.mask))
    return None


def are_adjacent(outer: Var, inner: Var, exprs: Sequence[Expr]) -> bool:
    """Whether the two axes only ever appear in addresses, and there as one longer axis."""
    for node in walk(*exprs):
        if isinstance(node, Load):
            far, near = stride(node.index, outer), stride(node.index, inner)
            if far is None or near is None or far != near * extent_of(inner) or outer in near.free:
                return False
    outside = walk(*exprs, into=lambda node: not isinstance(node, Load))
    return not any(node is outer or node is inner for node in outside)


def merge_adjacent(axes: Sequence[Var], exprs: Sequence[Expr]) -> tuple[list[Var], list[Expr]]:
    merged, exprs = list(axes[-1:]), list(exprs)
    for outer in reversed(axes[:-1]):
        inner = merged[0]
        if are_adjacent(outer, inner, exprs):
            merged[0] = axis(f"{outer}{inner}", extent_of(outer) * extent_of(inner))
            exprs = list(map(substituter({outer: as_index(0), inner: merged[0]}), exprs))
        else:
            merged.insert(0, outer)
    return merged, exprs


def _tidy_reduction(costs: CpuCosts, node: Expr) -> Expr | None:
    """Sum in the order of memory, along axes as long as can be."""
    if not isinstance(node, Reduce) or unrolled_points(node, costs) is not None:
        return None
    if any(extent.reads or extent.lo < 0 for extent in node.args[1:]):
        return None
    if node.combiner in ("min", "max") and not node.body.free.issuperset(node.axes):
        once = lambda v: v if v in node.body.free else axis(v.name, minimum(extent_of(v), 1))
        return node.rebind(node.body, [*map(once, node.axes)])  # repeats change no extreme
    axes, (body,) = split_axes(node.axes, [node.body])
    if len(axes) == 1 or not (loads := find(Load, body)):
        return None
    axes.sort(key=lambda v: -_distance(loads[0].index, v))
    axes, (body,) = merge_adjacent(axes, [body])
    return node.rebind(body, axes)


def _distance(index: Expr, along: Var) -> int:
    step = stride(index, along)
    return 0 if step is None else estimate(abs(step), ample=True)


def normalize(axes: Sequence[Expr], destination: Expr, body: Expr, cpu: Cpu) -> Nest:
    """Axes in the order of the output's memory, except that any with a reduction of their own go
    outside the rest, so that it is computed once.
    """
    body = rewriter(partial(_tidy_reduction, cpu.costs))(rewriter(simplify_address)(body))
    assert isinstance(destination, Load)
    own = [v for v in axes if isinstance(v, Var)]
    loads = find(Load, *find(Reduce, body))
    grouped = [v for v in own if any(group_size(x, v, cpu.lanes()) for x in loads)]
    own, (destination, body) = split_axes([v for v in own if v not in grouped], [destination, body])
    own += grouped
    assert isinstance(destination, Load)
    index, sums = destination.index, find(Reduce, body)
    own.sort(key=lambda v: (-sum(v in s.free for s in sums), -_distance(index, v)))
    own, (destination, body) = merge_adjacent(own, [destination, body])
    assert isinstance(destination, Load)
    return Nest(tuple(own if sums else _with_phases_inside(own, body, cpu)), destination, body)


def _with_phases_inside(axes: list[Var], body: Expr, cpu: Cpu) -> list[Var]:
    """Short axes that deal out the same rows, as a space-to-depth's do, share one pass."""
    if len(axes) < 3 or len(loads := find(Load, body)) != 1:
        return axes
    *outer, row, last = axes
    steps = {v: _distance(loads[0].index, v) for v in axes}
    short = (v for v in outer if extent_of(v).hi <= cpu.costs.maps.most_interleaved)
    phases = [v for v in short if 0 < steps[v] < steps[row]]
    return [*[v for v in outer if v not in phases], row, *phases, last]


def cycles_per_element(nest: Nest, vector: Var | None, cpu: Cpu) -> float:
    """A rough cost with `vector` as the vectorized axis."""
    lanes, costs = cpu.lanes(), cpu.costs.maps
    scattered = costs.scattered_lane * lanes

    def used_lanes(v: Var) -> float:
        size = estimate(extent_of(v))
        return size / math.ceil(size / lanes)

    def access(x: Load, v: Var) -> float:
        if group_size(x, v, lanes):
            return 1
        step = stride(x.index, v)
        if isinstance(step, Const):
            return max(abs(step.value), 1) if step.value in costs.cheap_strides else scattered
        may_be_adjacent = step is not None and step.hi <= 1
        return costs.unknown_stride if may_be_adjacent else scattered

    def share(node: Expr) -> float:
        """Loops that the node is outside of divide its cost."""
        depth = max((i + 1 for i, v in enumerate(nest.axes) if v in node.free), default=0)
        return 1 / math.prod(estimate(extent_of(v)) for v in nest.axes[depth:])

    def is_outside(node: Expr, v: Var) -> bool:
        return node.free.isdisjoint(nest.axes[nest.axes.index(v) :])

    def is_hoisted(total: Expr) -> bool:
        """Out of any sum around it, as a mean is out of a variance."""
        return isinstance(total, Reduce) and total.free.isdisjoint(summed)

    summed = {v for total in find(Reduce, nest.body) for v in total.axes}

    def cost(root: Expr, v: Var | None, top: bool) -> float:
        total, hoisted = 0.0, filter(is_hoisted, find(Reduce, root) if top else ())
        for node in walk(root, *hoisted, into=lambda n: not isinstance(n, Reduce)):
            if not top and is_hoisted(node):
                continue
            wide = v if v is not None and v in node.free else None
            if isinstance(node, Reduce):
                terms = math.prod(estimate(extent) for extent in node.args[1:])
                if wide is not None:
                    ragged = any(wide in extent.free for extent in node.args[1:])
                    each = terms * (
                        cost(node.body, wide, False)
                        + (costs.ragged_lane * lanes if ragged else 1) / used_lanes(wide)
                    )
                else:
                    along = summed_vector_axis(node, lanes, cpu.costs)
                    each = terms * (
                        cost(node.body, along, False)
                        + (1 / used_lanes(along) if along is not None else 1)
                    )
                    if along is not None:
                        rows = terms / estimate(extent_of(along))
                        each += costs.across_lanes + (rows - 1) * costs.row_start
            elif isinstance(node, Load):
                each = 1 if wide is None else access(node, wide) / used_lanes(wide)
            elif isinstance(node, Op):
                each = costs.operation / (1 if wide is None else used_lanes(wide))
            else:
                continue
            if wide is None and v is not None and not (top and is_outside(node, v)):
                each /= used_lanes(v)  # a scalar beside vectors serves all of their lanes
            total += each * (share(node) if top else 1)
        return total

    return cost(nest.destination, vector, True) + cost(nest.body, vector, True)


def open_sums(nest: Nest) -> Expr:
    """The operations in those of its reductions whose lengths only the run knows."""
    total = as_index(0)
    for node in walk(nest.body, into=lambda n: not isinstance(n, Reduce)):
        if isinstance(node, Reduce) and not any(n.reads for n in node.args[1:]):
            terms = as_index(product(node.args[1:]))
            at_first = substitute(
                terms, {v: as_index(0) for v in terms.free if v.extent is not None}
            )
            depth = max((i + 1 for i, v in enumerate(nest.axes) if v in node.free), default=0)
            if at_first.free:
                total += at_first * size_of(node.body) * product(map(extent_of, nest.axes[:depth]))
    return total


def _is_known(size: Expr) -> bool:
    return not size.reads and all(v.extent is None for v in size.free)


def _padded_sizes(term: Expr, along: Var) -> list[Expr]:
    """Of the axes that a window may overhang. It has no more terms than those that need work."""
    if not (isinstance(term, Op) and term.kind in ("branch", "select")):
        return []
    guard, _, padding = term.args
    bounds = (x.args for x in walk(guard) if isinstance(x, Op) and x.kind == "lt")
    return [
        size
        for place, size in bounds
        if isinstance(padding, Const) and along in place.free and size.is_index
        if _is_known(size) and size.hi > 0
    ]


def count_flops(axes: Sequence[Var], body: Expr) -> Expr:
    """Floating-point operations over all points, none counted in a loop that it is outside of."""
    total = as_index(0)
    for node in walk(body, into=lambda n: not isinstance(n, Reduce)):
        if isinstance(node, Reduce):
            inside = walk(node.body, into=lambda n: not isinstance(n, Reduce))
            each = as_index(1 + sum(_flops(x) for x in inside if not x.free.isdisjoint(node.axes)))
            for along, extent in zip(node.axes, node.args[1:], strict=True):
                terms = extent if _is_known(extent) else as_index(estimate(extent))
                for size in _padded_sizes(node.body, along):
                    terms = minimum(terms, size)
                each *= terms
        else:
            each = as_index(_flops(node))
        depth = max((i + 1 for i, v in enumerate(axes) if v in node.free), default=0)
        total += each * product(map(extent_of, axes[:depth]))
    return total


def _flops(node: Expr) -> int:
    return 1 + (node.kind == "fma") if isinstance(node, Op) and node.dtype.is_float else 0
