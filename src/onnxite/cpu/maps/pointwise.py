"""The schedule of any loop nest: maps, windows, reductions and row statistics.

One axis is vectorized. One more may be unrolled, so that neighbouring outputs share loads and
their sums interleave. Where the vectors run along a sum instead, two axes may be unrolled.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.nests import Nest, count_flops, cycles_per_element, open_sums
from onnxite.cpu.schedule import Schedule
from onnxite.loops import Builder, Load, lane, shuffle
from onnxite.lowering.emitter import conjuncts
from onnxite.lowering.unrolling import summed_vector_axis, unrolled_points, unrolled_row
from onnxite.symbolic import (
    FALSE,
    TRUE,
    Dim,
    Expr,
    Reduce,
    Var,
    all_of,
    as_dim,
    as_index,
    ceil_div,
    estimate,
    extent_of,
    find,
    is_op,
    minimum,
    product,
    rewriter,
    select,
    static,
    stride,
    substitute,
    substituter,
    unravel,
    walk,
)

_FEW_BLOCKS = 3


def _terms(body: Expr, cpu: Cpu) -> list[Expr]:
    """The body, and each term of its reductions that will be unrolled."""
    sums = [
        (s, unrolled_points(s, cpu.costs) or unrolled_row(s, cpu.costs)) for s in find(Reduce, body)
    ]
    return [body, *[substitute(s.body, at) for s, grid in sums for at in grid or ()]]


def _with_rows_across(node: Expr, vector: Var, cpu: Cpu) -> Expr | None:
    """A window's taps along the vector axis share no loads, so it is the others that unroll."""
    if not isinstance(node, Reduce) or unrolled_points(node, cpu.costs) is not None:
        return None
    if len(node.axes) < 2 or any(extent.reads for extent in node.args[1:]):
        return None
    *others, last = node.axes
    steps = ([stride(x.index, v) for v in (vector, last)] for x in find(Load, node.body))
    if any(
        along == 1 and tap is not None and tap != 0 and tap.hi < cpu.lanes() for along, tap in steps
    ):
        return node.rebind(node.body, [last, *others])
    return None


def _unrolling(nest: Nest, vector: Var, cpu: Cpu) -> dict[Var, int]:
    sums = [s for s in find(Reduce, nest.body) if vector in s.free]
    if not sums or any(not set(nest.axes) <= s.free for s in sums):
        return {}
    ragged = {v for s in sums for extent in s.args[1:] for v in extent.free}
    if vector in ragged:
        return {}
    terms, costs = _terms(nest.body, cpu), cpu.costs.maps
    loads = {x for x in find(Load, *terms) if vector in x.free}
    most = max(costs.most_unrolled_loads // max(len(loads), 1), costs.usual_copies)
    is_long = any(unrolled_row(s, cpu.costs) and not unrolled_points(s, cpu.costs) for s in sums)
    if is_long:
        most = cpu.costs.sums_in_flight  # such long sums would wait for one another
    most = min(most, cpu.target.vector_registers // costs.registers_per_copy)
    for candidate in {*[v for v in nest.axes if v is not vector][-1:]} - ragged:
        following = substituter({candidate: candidate + 1})
        if any(following(x) in loads for x in loads) and estimate(extent_of(candidate)) > 1:
            size, fewest = extent_of(candidate), most // costs.copies_given_up
            exact = [n for n in range(most, fewest - 1, -1) if size % n == 0]
            if is_long and not exact:
                return {candidate: min(most, size.hi)}
            return {candidate: exact[0] if exact else min(max(fewest, costs.usual_copies), size.hi)}
    if len(terms) > 1:
        return {}
    return {vector: max(min(costs.usual_copies, estimate(extent_of(vector)) // cpu.lanes()), 1)}


def _sharing(nest: Nest, cpu: Cpu) -> dict[Var, int]:
    """Where vectors run along a sum: copies of up to two axes, each of which shares an operand."""
    sums, costs = find(Reduce, nest.body), cpu.costs.maps
    if len(sums) != 1 or not set(nest.axes) <= (total := sums[0]).free:
        return {}
    along = summed_vector_axis(total, cpu.lanes(), cpu.costs)
    if along is None or any(n.reads or not n.free.isdisjoint(nest.axes) for n in total.args[1:]):
        return {}
    if sum(node.reads for node in walk(total.body)) > cpu.costs.reductions.small_body:
        return {}
    loads = [x for x in find(Load, total.body) if along in x.free]
    lacking = ([v for v in nest.axes if v not in x.free] for x in loads)
    shared = {v: estimate(extent_of(v), ample=True) for axes in lacking for v in axes[-1:]}
    ranked = sorted((v for v in nest.axes if shared.get(v, 1) > 1), key=shared.__getitem__)
    copies = {v: min(shared[v], costs.most_shared_copies) for v in ranked[-2:-1]}
    room = min(
        cpu.target.vector_registers // 2 // math.prod(copies.values()), cpu.costs.sums_in_flight
    )
    return {v: min(room, shared[v]) for v in ranked[-1:]} | copies


def _may_hold(condition: Expr) -> bool:
    """A small image has no block of pixels that touches no border."""
    for var in (v for v in condition.free if v.extent is not None and v.hi < _FEW_BLOCKS):
        if all(substitute(condition, {var: as_index(i)}) is FALSE for i in range(var.hi + 1)):
            return False
    return True


class _Loops:
    def __init__(
        self, b: Builder, nest: Nest, vector: Var | None, unroll: dict[Var, int], cpu: Cpu
    ) -> None:
        self.b, self.cpu, self.emitter = b, cpu, cpu.emitter(b)
        if vector is None and unroll:  # the copies hide one another's latency
            self.emitter.partial_sums = 1
        self.axes, self.vector, self.unroll, self.lanes = nest.axes, vector, unroll, cpu.lanes()
        self._is_tail = False  # what is left of an unrolled axis lies at a border anyway

    def nest(self, level: int, exprs: list[Expr], span: tuple[Expr, Expr] | None = None) -> None:
        """`exprs` alternates destinations and values. `span` limits this level to some blocks."""
        b, emitter = self.b, self.emitter
        if level == len(self.axes):
            values = emitter.values(exprs[1::2])
            for destination, value in zip(exprs[::2], values, strict=True):
                assert isinstance(destination, Load)
                b.store(destination.buffer, destination.index, value, emitter.tail)
            return
        if level == len(self.axes) - 1 and span is None and self._interleave(exprs):
            return
        emitter.hoist(exprs[1::2], self.axes[level:])
        guards = [] if self._is_tail else self._settled_guards(level, exprs[1::2])
        if not guards or not _may_hold(all_of(guards)):
            self._loop(level, exprs, span)
            return
        with b.when(all_of(guards)), emitter.scope(facts=guards):  # away from every border
            self._loop(level, exprs, span)
        with b.otherwise(), emitter.scope():
            self._loop(level, exprs, span)

    def _interleave(self, exprs: list[Expr]) -> bool:
        """Store a short innermost axis, such as a pixel's colours, as whole shuffled vectors."""
        var, destination, lanes = self.axes[-1], exprs[0], self.lanes
        count = as_dim(extent_of(var))
        if len(exprs) > 2 or self.emitter.tail is not TRUE or destination.lanes == 1:
            return False
        assert isinstance(destination, Load)
        steps = stride(destination.index, var), stride(destination.index, lane(lanes))
        if (
            not isinstance(count, int)
            or count > self.cpu.costs.maps.most_interleaved
            or steps[0] != 1
            or steps[1] != count
        ):
            return False
        parts = self.emitter.values(
            [substitute(exprs[1], {var: as_index(i)}) for i in range(count)]
        )
        if any(part.lanes == 1 for part in parts):
            return False
        first = substitute(destination.index, {var: as_index(0), lane(lanes): as_index(0)})
        for start in range(0, count * lanes, lanes):
            wanted, mixed = [divmod(start + i, count) for i in range(lanes)], parts[0]
            for number, part in enumerate(parts):
                picks = [
                    lanes + at if source == number else i for i, (at, source) in enumerate(wanted)
                ]
                mixed = shuffle(mixed, part, picks)
            self.b.store(destination.buffer, first + start + lane(lanes), mixed)
        return True

    def _settled_guards(self, level: int, bodies: Sequence[Expr]) -> list[Expr]:
        """Before a window's innermost loop: the conditions that cannot change inside it."""
        if level != len(self.axes) - 1 or not find(Reduce, *bodies):
            return []
        outside_sums = lambda node: not isinstance(node, Reduce)
        nodes = walk(
            *[term for body in bodies for term in _terms(body, self.cpu)], into=outside_sums
        )
        parts = {
            c: None for node in nodes if is_op(node, "branch") for c in conjuncts(node.args[0])
        }
        moving = {self.axes[level], *[v for total in find(Reduce, *bodies) for v in total.axes]}
        return [c for c in parts if not c.reads and c.lanes == 1 and moving.isdisjoint(c.free)]

    def _loop(self, level: int, exprs: list[Expr], span: tuple[Expr, Expr] | None) -> None:
        b, emitter, var = self.b, self.emitter, self.axes[level]
        size, copies = extent_of(var), self.unroll.get(var, 1)
        width, offset = (self.lanes, lane(self.lanes)) if var is self.vector else (1, as_index(0))
        step = width * copies
        first, last = span or (as_index(0), as_index(ceil_div(size, step)))

        def body(positions: Sequence[Dim], tail: Expr | None = None) -> None:
            places = [substituter({var: as_index(p * width + offset)}) for p in positions]
            with emitter.scope(tail):
                self.nest(level + 1, [at(expr) for at in places for expr in exprs])

        whole = size // step
        if whole == 1 and span is None:
            body(range(copies))
        elif whole != 0:
            block = Var(var.name, extent=whole)
            with b.over(block, first, minimum(last, whole)):
                body([block * copies + i for i in range(copies)])
        if size % step == 0:
            return
        with b.when(last > whole):
            if copies == 1:
                body([whole], whole * width + offset < size)
                return
            was_tail, self._is_tail = self._is_tail, self._is_tail or whole != 0
            start, half = whole * copies, copies // 2
            if width == 1 and half >= self.cpu.costs.maps.usual_copies:
                with b.when(size - start >= half):
                    body([start + i for i in range(half)])
                start += (size - start) // half * half
            with b.loop(ceil_div(size, width), start=start, name=var.name) as rest:
                body([rest], rest * width + offset < size if width > 1 else None)
            self._is_tail = was_tail


class Plan(NamedTuple):
    """The nest with its sums in their best order; its vectorized axis; and copies of others."""

    nest: Nest
    vector: Var | None
    unroll: dict[Var, int]


def plan_of(nest: Nest, cpu: Cpu) -> Plan:
    vector = min([*reversed(nest.axes), None], key=lambda v: cycles_per_element(nest, v, cpu))
    if vector is None:
        copies = _sharing(nest, cpu)
        axes = (*[v for v in nest.axes if v not in copies], *copies)
        return Plan(replace(nest, axes=axes), None, copies)
    turned = rewriter(partial(_with_rows_across, vector=vector, cpu=cpu))
    nest = replace(nest, body=turned(nest.body))
    return Plan(nest, vector, _unrolling(nest, vector, cpu))


def pointwise(plan: Plan, cpu: Cpu) -> Schedule:
    (nest, vector, unroll), lanes, costs = plan, cpu.lanes(), cpu.costs
    each = cycles_per_element(nest, vector, cpu)
    sizes = [extent_of(v) for v in nest.axes]

    # Units cut the outermost axis whose inner loops are short, and never cut inside a row that
    # shares a reduction.
    depths = [
        max((i for i, v in enumerate(nest.axes) if v in s.free), default=0)
        for s in find(Reduce, nest.body)
    ]
    special = [i for i, v in enumerate(nest.axes) if v is vector or v in unroll]
    deepest = min([len(sizes) - 1, *depths, *special])
    inner_cycles = [each * math.prod(map(estimate, sizes[i + 1 :])) for i in range(len(sizes) + 1)]

    def is_short(i: int) -> bool:
        """Inner loops that are only guessed to be short must leave many units even so."""
        is_sure = static([*sizes[i + 1 :], *sum_extents]) is not None
        are_many = math.prod(map(estimate, sizes[: i + 1])) >= costs.enough_units
        return inner_cycles[i] <= costs.longest_unit and (is_sure or are_many)

    sum_extents = [n for total in find(Reduce, nest.body) for n in total.args[1:]]
    cut = next(filter(is_short, range(deepest)), deepest)
    step = 1
    if sizes:
        step = unroll.get(nest.axes[cut], 1) * (lanes if nest.axes[cut] is vector else 1)
    blocks = as_index(ceil_div(sizes[cut], step) if sizes else 1)
    # A sum that is only guessed to be short must not put all the work in one unit.
    doubt = max((estimate(n, ample=True) / estimate(n) for n in sum_extents), default=1)
    chunk = max(int(costs.grain / (inner_cycles[cut] * step * doubt)), 1)
    grid = [*sizes[:cut], ceil_div(blocks, chunk)]

    def emit(b: Builder, begin: Expr, end: Expr, _: Expr) -> None:
        loops = _Loops(b, nest, vector, unroll, cpu)
        with b.loop(end, start=begin, name="unit") as unit, loops.emitter.scope():
            *outer, piece = unravel(unit, grid)
            for var, value in zip(nest.axes, outer, strict=False):
                b.define(var, value)
            start = b.let(piece * chunk, "start")
            span = None if grid[-1] == 1 else (start, minimum(start + chunk, blocks))
            loops.nest(max(cut, 0), [nest.destination, nest.body], span)

    elements = product(sizes)
    described = [
        f"{v} < {extent_of(v)}"
        + f" x{lanes} lanes" * (v is vector)
        + (f" unrolled {unroll[v]}" if v in unroll else "")
        for v in nest.axes
    ]
    return Schedule(
        units=as_index(select(as_index(elements) > 0, product(grid), 0)),
        cycles=(elements * math.ceil(each * lanes) + open_sums(nest)) // lanes,
        flops=count_flops(nest.axes, nest.body),
        note=f"pointwise: {', '.join(described)}",
        emit=emit,
    )
