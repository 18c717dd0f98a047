"""From formulas to statements: reductions become loops, and branches masks or jumps."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from onnxite.loops import Builder, Load, across, any_lane, lane, load
from onnxite.lowering.sums import LONGEST_PLAIN_SUM, block_length
from onnxite.symbolic import (
    TRUE,
    Const,
    Dim,
    Expr,
    Reduce,
    Var,
    all_of,
    apply,
    as_index,
    branch,
    ceil_div,
    estimate,
    extent_of,
    find,
    identity,
    is_op,
    maximum,
    minimum,
    select,
    static,
    stride,
    substitute,
    substituter,
    walk,
)

MOST_UNROLLED_TERMS = 27
_PARTIAL_SUMS = 4  # enough to hide the latency of an addition
_SMALL_BODY = 24  # nodes


def size_of(*exprs: Expr) -> int:
    return sum(1 for _ in walk(*exprs, into=lambda node: not isinstance(node, Load)))


def conjuncts(condition: Expr) -> list[Expr]:
    return [c for c in walk(condition, into=lambda c: is_op(c, "and")) if not is_op(c, "and")]


def _always_evaluated(node: Expr) -> Sequence[Expr]:
    if isinstance(node, Reduce):
        return node.args[1:]
    return node.args[:1] if is_op(node, "branch") else node.args


def unrolled_points(node: Reduce) -> list[dict[Var, Expr]] | None:
    """Every point of a reduction that is short enough to unroll."""
    extents = static(node.args[1:])
    if extents is None or math.prod(extents) > MOST_UNROLLED_TERMS:
        return None
    if len(find(Reduce, node)) > 1 or size_of(node.body) > _SMALL_BODY:
        return None
    grid = itertools.product(*map(range, extents))
    return [dict(zip(node.axes, map(as_index, point), strict=True)) for point in grid]


def unrolled_row(node: Reduce) -> list[dict[Var, Expr]] | None:
    """The points of the last axis of a window that is too large to unroll whole."""
    last = node.args[-1]
    if len(node.axes) < 2 or not isinstance(last, Const) or 2 * last.value > MOST_UNROLLED_TERMS:
        return None
    if len(find(Reduce, node)) > 1 or size_of(node.body) > _SMALL_BODY:
        return None
    return [{node.axes[-1]: as_index(i)} for i in range(last.value)]


def summed_vector_axis(node: Reduce, lanes: int) -> Var | None:
    """The axis along which a scalar reduction is vectorized: that with most adjacent loads."""
    loads = find(Load, node.body)
    inner_extents = [extent for r in find(Reduce, node.body) for extent in r.args[1:]]

    def merit(v: Var) -> tuple[int, int]:
        return sum(stride(x.index, v) == 1 for x in loads), estimate(extent_of(v))

    options = [
        v
        for v in reversed(node.axes)
        if 2 * extent_of(v).hi >= lanes and not any(v in extent.free for extent in inner_extents)
    ]
    return max(options, key=merit, default=None)


class Emitter:
    """Evaluates formulas over memory that does not change meanwhile, each value once."""

    def __init__(self, builder: Builder, lanes: int) -> None:
        self.b, self.lanes = builder, lanes
        self.tail: Expr = TRUE  # the lanes in use
        self._scopes: list[dict[tuple[Expr, Expr], Expr]] = [{}]

    @contextmanager
    def scope(self, tail: Expr | None = None, facts: Collection[Expr] = ()) -> Iterator[None]:
        """Enter with each block of statements. `facts` are conditions that hold inside it."""
        outer, self.tail = self.tail, self.tail if tail is None else tail
        self._scopes.append({(fact, TRUE): TRUE for fact in facts})
        yield
        self._scopes.pop()
        self.tail = outer

    def _recall(self, node: Expr, guard: Expr) -> Expr | None:
        for scope in reversed(self._scopes):
            found = scope.get((node, guard))
            if found is not None or (found := scope.get((node, TRUE))) is not None:
                return found
        return None

    def hoist(
        self, exprs: Sequence[Expr], unbound: Collection[Var], guard: Expr = TRUE, runs: Expr = TRUE
    ) -> None:
        """Evaluate now all that depends on none of `unbound`; if `runs`, as the loop may not."""
        invariant: list[Expr] = []
        seen: set[Expr] = set()
        stack = [(expr, frozenset(unbound)) for expr in reversed(exprs)]
        while stack:
            node, later = stack.pop()
            if not node.reads or node in seen:
                continue
            seen.add(node)
            if node.free.isdisjoint(later):
                if self._recall(node, guard) is None:
                    invariant.append(node)
            elif isinstance(node, Reduce):
                if all(extent.lo > 0 for extent in node.args[1:]):
                    stack.append((node.body, later | set(node.axes)))
            else:
                stack += [(arg, later) for arg in reversed(_always_evaluated(node))]
        for node, value in zip(invariant, self.values(invariant, guard, runs), strict=True):
            self._scopes[-1][node, guard] = value

    def values(self, exprs: Sequence[Expr], guard: Expr = TRUE, runs: Expr = TRUE) -> list[Expr]:
        """Reductions over the same axes share their loops, which interleaves their chains."""
        groups: dict[object, list[Reduce]] = defaultdict(list)
        seen: set[Expr] = set()
        stack = list(reversed(exprs))
        while stack:
            node = stack.pop()
            if not node.reads or node in seen:
                continue
            seen.add(node)
            if (known := self._recall(node, guard)) is not None:
                self._scopes[-1][node, guard & runs] = known
            elif isinstance(node, Reduce):
                groups[len(find(Reduce, node)), node.axes, node.lanes].append(node)
            else:
                stack += reversed(_always_evaluated(node))
        for _, group in sorted(groups.items(), key=lambda item: len(find(Reduce, item[1][0]))):
            self._reduce(group, guard & runs)
        return [self.value(expr, guard & runs) for expr in exprs]

    def value(self, node: Expr, guard: Expr = TRUE) -> Expr:
        if not node.reads:
            return node
        if (known := self._recall(node, guard)) is not None:
            return known
        if isinstance(node, Reduce):
            self._reduce([node], guard)
            return self._scopes[-1][node, guard]
        if isinstance(node, Load):
            index = self.value(node.index, guard)
            mask = node.mask & guard
            if max(index.lanes, mask.lanes) > 1:
                mask &= self.tail
            result = self.b.let(
                load(node.buffer, index, mask if index.lanes > 1 else any_lane(mask))
            )
        elif is_op(node, "branch"):
            result = self._branch(node, guard)
        else:
            result = node.rebuild([self.value(arg, guard) for arg in node.args])
            result = result if result.is_index else self.b.let(result)
        self._scopes[-1][node, guard] = result
        return result

    def _branch(self, node: Expr, guard: Expr) -> Expr:
        condition, then, otherwise = node.args
        open_parts = [c for c in conjuncts(condition) if self._recall(c, TRUE) is not TRUE]
        test = all_of(self.value(c, guard) for c in open_parts)
        if isinstance(test, Const):
            return self.value(then if test else otherwise, guard)
        if test.lanes == 1 and (
            find(Reduce, then, otherwise) or size_of(then, otherwise) > _SMALL_BODY
        ):
            result = self.b.variable(identity("add", node.dtype), "either", node.lanes)
            with self.b.when(test), self.scope():
                self.b.assign(result, self.values([then], guard)[0])
            with self.b.otherwise(), self.scope():
                self.b.assign(result, self.values([otherwise], guard)[0])
            return self.b.let(result)
        first = self.value(then, guard & test)
        is_zero = isinstance(otherwise, Const) and otherwise is identity("add", node.dtype)
        if (
            is_zero
            and isinstance(then, Load)
            and then.lanes >= test.lanes
            and self._recall(then, TRUE) is None
        ):
            return first  # a masked load gives zero by itself
        return self.b.let(select(test, first, self.value(otherwise, guard & ~test)))

    def _combine(self, node: Reduce, total: Expr, term: Expr, guard: Expr) -> Expr:
        # By the formula as written, so that every copy of a loop rounds alike.
        is_product = is_op(node.body, "mul") and is_op(term, "mul")
        if node.combiner == "add" and node.dtype.is_float and is_product:
            return apply("fma", *[self.value(side, guard) for side in term.args], total)
        return apply(node.combiner, total, self.value(term, guard))

    def _reduce(self, group: list[Reduce], guard: Expr) -> None:
        first = group[0]
        is_scalar = first.lanes == 1
        inner_guard = any_lane(guard & self.tail) if is_scalar and guard.lanes > 1 else guard
        along = summed_vector_axis(first, self.lanes) if is_scalar else None
        if along is None and (grid := unrolled_points(first)) is not None:
            totals = [identity(node.combiner, node.dtype) for node in group]
            for at in map(substituter, grid):
                for i, node in enumerate(group):
                    totals[i] = self.b.let(
                        self._combine(node, totals[i], at(node.body), inner_guard)
                    )
        elif any(extent.lanes > 1 for extent in first.args[1:]):
            totals = [self.value(_with_uniform_extents(node, self, guard), guard) for node in group]
        else:
            totals = self._loops(group, along, inner_guard)
        for node, total in zip(group, totals, strict=True):
            self._scopes[-1][node, guard] = total

    def _loops(self, group: list[Reduce], along: Var | None, guard: Expr) -> list[Expr]:
        b, first = self.b, group[0]
        extents = {
            v: b.let_index(self.value(extent_of(v), guard), "n")
            if extent_of(v).reads
            else extent_of(v)
            for v in first.axes
        }
        axes = {v: Var("k", extent=extent) for v, extent in extents.items()}
        bodies = list(map(substituter(axes), (node.body for node in group)))
        row = unrolled_row(first) if along is None else None
        small = size_of(*bodies) <= _SMALL_BODY
        chains = (
            1
            if along is None or not small
            else min(_PARTIAL_SUMS, max(extent_of(along).hi // self.lanes, 1))
        )
        lanes = first.lanes if along is None else self.lanes
        neutrals = [identity(node.combiner, node.dtype) for node in group]
        sums = [[b.variable(zero, "total", lanes) for _ in range(chains)] for zero in neutrals]

        def step(chain: int, terms: Sequence[Expr], mask: Expr = TRUE) -> None:
            if any(find(Reduce, term) for term in terms):
                self.values(terms, guard)
            for node, totals, term in zip(group, sums, terms, strict=True):
                total = totals[chain]
                b.assign(total, select(mask, self._combine(node, total, term, guard), total))

        outer = [
            axes[v] for v in first.axes if v is not along and not (row and v is first.axes[-1])
        ]
        # A round of the vectorized axis gives each chain a vector.
        rounds = [] if along is None else [Var("k", extent=extents[along] // (lanes * chains))]
        running = [
            total
            for node, own in zip(group, sums, strict=True)
            if node.combiner == "add" and node.dtype.is_float
            for total in own
        ]
        lengths = _block_lengths([*outer, *rounds], len(row or [{}])) if running else {}

        with self.scope(), ExitStack() as loops:
            runs = all_of(extent > 0 for extent in extents.values())
            self.hoist(bodies, axes.values(), guard, runs)
            for v in outer:
                loops.enter_context(_over_blocks(b, v, lengths.get(v), running))
                loops.enter_context(self.scope())
            if along is None:
                for point in row or [{}]:
                    step(0, list(map(substituter({axes[v]: i for v, i in point.items()}), bodies)))
            else:
                count, positions = extents[along], lane(lanes)

                def at(vector: Dim) -> list[Expr]:
                    return list(map(substituter({axes[along]: vector * lanes + positions}), bodies))

                (turn,) = rounds
                if (whole := extent_of(turn)) != 0:
                    with _over_blocks(b, turn, lengths.get(turn), running), self.scope(TRUE):
                        for chain in range(chains):
                            step(chain, at(turn * chains + chain))
                if count % (lanes * chains) != 0:
                    with b.loop(
                        ceil_div(count, lanes), start=maximum(whole * chains, 0), name="k"
                    ) as vector:
                        mask = vector * lanes + positions < count
                        with self.scope(mask):
                            step(0, at(vector), mask)
        results = []
        for node, totals in zip(group, sums, strict=True):
            total: Expr = totals[0]
            for other in totals[1:]:
                total = apply(node.combiner, total, other)
            results.append(b.let(total if along is None else across(node.combiner, total)))
        return results


def _block_lengths(axes: Sequence[Var], terms: int) -> dict[Var, Expr]:
    """The length of a block, for those nested loops that need one. The innermost adds `terms`."""
    lengths = {}
    for v in reversed(axes):
        count = extent_of(v)
        if count.hi * terms <= LONGEST_PLAIN_SUM:
            terms *= max(count.hi, 1)
        else:
            lengths[v], terms = block_length(count * terms) // terms, 1
    return lengths


@contextmanager
def _over_blocks(b: Builder, axis: Var, length: Expr | None, totals: list[Var]) -> Iterator[None]:
    """A loop over `axis`. With a `length`, each block of it adds to the totals only at its end."""
    count = extent_of(axis)
    if length is None:
        with b.over(axis, 0, count):
            yield
        return
    with b.loop(ceil_div(count, length), name="block") as block:
        earlier = [b.let(total) for total in totals]
        for total in totals:
            b.assign(total, 0)
        with b.over(axis, block * length, minimum(block * length + length, count)):
            yield
        for total, before in zip(totals, earlier, strict=True):
            b.assign(total, before + total)


def _with_uniform_extents(node: Reduce, emitter: Emitter, guard: Expr) -> Expr:
    """Lanes whose reductions differ in length all run to the longest, each masked past its own."""
    own = [emitter.value(extent, guard) for extent in node.args[1:]]
    longest = [
        emitter.b.let_index(across("max", select(guard & emitter.tail, n, 0))) if n.lanes > 1 else n
        for n in own
    ]
    axes = [Var("k", extent=extent) for extent in longest]
    body = substitute(node.body, dict(zip(node.axes, axes, strict=True)))
    inside = all_of(v < n for v, n in zip(axes, own, strict=True))
    return node.rebind(branch(inside, body, identity(node.combiner, node.dtype)), axes)
