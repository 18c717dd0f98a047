"""From formulas to statements: reductions become loops, and branches masks or jumps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from onnxite.loops import Builder, Load, across, any_lane, lane, load, shuffle
from onnxite.lowering.groups import group_size
from onnxite.lowering.sums import block_lengths, over_blocks
from onnxite.lowering.unrolling import size_of, summed_vector_axis, unrolled_points, unrolled_row
from onnxite.symbolic import (
    TRUE,
    Const,
    Expr,
    Reduce,
    Var,
    all_of,
    apply,
    branch,
    ceil_div,
    extent_of,
    find,
    fold,
    identity,
    is_op,
    maximum,
    select,
    substitute,
    substituter,
    walk,
)
from onnxite.target.costs import Costs


def conjuncts(condition: Expr) -> list[Expr]:
    return [c for c in walk(condition, into=lambda c: is_op(c, "and")) if not is_op(c, "and")]


def _always_evaluated(node: Expr) -> Sequence[Expr]:
    if isinstance(node, Reduce):
        return node.args[1:]
    return node.args[:1] if is_op(node, "branch") else node.args


class Emitter:
    """Evaluates formulas over memory that does not change meanwhile, each value once."""

    def __init__(self, builder: Builder, lanes: int, costs: Costs) -> None:
        self.b, self.lanes, self.costs = builder, lanes, costs
        self.tail: Expr = TRUE  # the lanes in use
        self.partial_sums = costs.reductions.partial_sums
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
        if isinstance(node, Load) and (spread := self._spread(node, guard)) is not None:
            result = spread
        elif isinstance(node, Load):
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

    def _spread(self, node: Load, guard: Expr) -> Expr | None:
        """The load as a shuffle of the vector around it, if lanes read in groups."""
        own = lane(self.lanes)
        if node.lanes == 1 or (node.mask & guard).lanes > 1 or node.index.reads:
            return None
        size = group_size(node, own, self.lanes)
        if size is None or not isinstance(member := node.index % size, Const):
            return None
        leaders = [i // size * size for i in range(self.lanes)]
        tail = self.tail if self.tail.lanes == 1 else shuffle(self.tail, self.tail, leaders)
        index = node.index - member - own // size * size + own
        whole = load(node.buffer, index, node.mask & guard & tail)
        if (vector := self._recall(whole, TRUE)) is None:
            vector = self._scopes[-1][whole, TRUE] = self.b.let(whole)
        return self.b.let(shuffle(vector, vector, [i + member.value for i in leaders]))

    def _branch(self, node: Expr, guard: Expr) -> Expr:
        condition, then, otherwise = node.args
        open_parts = [c for c in conjuncts(condition) if self._recall(c, TRUE) is not TRUE]
        test = all_of(self.value(c, guard) for c in open_parts)
        if isinstance(test, Const):
            return self.value(then if test else otherwise, guard)
        small = self.costs.reductions.small_body
        if test.lanes == 1 and (find(Reduce, then, otherwise) or size_of(then, otherwise) > small):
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

    def combine(self, node: Reduce, total: Expr, term: Expr, guard: Expr) -> Expr:
        # By the formula as written, so that every copy of a loop rounds alike.
        is_product = is_op(node.body, "mul") and is_op(term, "mul")
        if node.combiner == "add" and node.dtype.is_float and is_product:
            return apply("fma", *[self.value(side, guard) for side in term.args], total)
        return apply(node.combiner, total, self.value(term, guard))

    def _reduce(self, group: list[Reduce], guard: Expr) -> None:
        first = group[0]
        is_scalar = first.lanes == 1
        inner_guard = any_lane(guard & self.tail) if is_scalar and guard.lanes > 1 else guard
        along = summed_vector_axis(first, self.lanes, self.costs) if is_scalar else None
        if along is None and (grid := unrolled_points(first, self.costs)) is not None:
            totals = [identity(node.combiner, node.dtype) for node in group]
            for at in map(substituter, grid):
                for i, node in enumerate(group):
                    totals[i] = self.b.let(
                        self.combine(node, totals[i], at(node.body), inner_guard)
                    )
        elif any(extent.lanes > 1 for extent in first.args[1:]):
            totals = [self.value(_with_uniform_extents(node, self, guard), guard) for node in group]
        else:
            totals = _ReductionLoops(self, group, along, inner_guard).totals()
        for node, total in zip(group, totals, strict=True):
            self._scopes[-1][node, guard] = total


class _ReductionLoops:
    """Loops that reductions over the same axes share. The axis `along`, if any, is vectorized."""

    def __init__(
        self, emitter: Emitter, group: list[Reduce], along: Var | None, guard: Expr
    ) -> None:
        self._emitter, self._b, self._group, self._guard = emitter, emitter.b, group, guard
        first, costs = group[0], emitter.costs.reductions
        own = {v: Var("k", extent=self._extent(v)) for v in first.axes}
        self._axes, self._along = [*own.values()], None if along is None else own[along]
        self._bodies = list(map(substituter(own), (node.body for node in group)))
        row = unrolled_row(first, emitter.costs) if along is None else None
        self._row = [{own[v]: i for v, i in point.items()} for point in row or [{}]]
        self._lanes, self._chains = first.lanes if along is None else emitter.lanes, 1
        if along is not None and size_of(*self._bodies) <= costs.small_body:
            self._chains = min(emitter.partial_sums, max(extent_of(along).hi // self._lanes, 1))
        self._sums = [
            [self._b.variable(start, "total", self._lanes) for _ in range(self._chains)]
            for start in (identity(node.combiner, node.dtype) for node in group)
        ]
        self._drifting = [
            total
            for node, own in zip(group, self._sums, strict=True)
            if node.combiner == "add" and node.dtype.is_float
            for total in own
        ]

    def _extent(self, axis: Var) -> Expr:
        extent = extent_of(axis)
        if not extent.reads:
            return extent
        return self._b.let_index(self._emitter.value(extent, self._guard), "n")

    def totals(self) -> list[Expr]:
        emitter, along = self._emitter, self._along
        outer = [v for v in self._axes if v is not along and v not in self._row[0]]
        # A round of the vectorized axis gives each chain a vector.
        each_round = self._lanes * self._chains
        rounds = [] if along is None else [Var("k", extent=extent_of(along) // each_round)]
        lengths = block_lengths([*outer, *rounds], len(self._row)) if self._drifting else {}
        with emitter.scope(), ExitStack() as nest:
            runs = all_of(extent_of(v) > 0 for v in self._axes)
            emitter.hoist(self._bodies, self._axes, self._guard, runs)
            for v in outer:
                nest.enter_context(over_blocks(self._b, v, lengths.get(v), self._drifting))
                nest.enter_context(emitter.scope())
            if along is None:
                for point in self._row:
                    self._step(0, point)
            else:
                self._vectors(along, rounds[0], lengths.get(rounds[0]))
        return [self._joined(*pair) for pair in zip(self._group, self._sums, strict=True)]

    def _vectors(self, along: Var, rounds: Var, block: Expr | None) -> None:
        """Whole rounds, and then the vectors that are left, masked."""
        lanes, chains, count = self._lanes, self._chains, extent_of(along)
        if extent_of(rounds) != 0:
            with over_blocks(self._b, rounds, block, self._drifting), self._emitter.scope(TRUE):
                for chain in range(chains):
                    self._step(chain, {along: (rounds * chains + chain) * lanes + lane(lanes)})
        if count % (lanes * chains) != 0:
            start = maximum(extent_of(rounds) * chains, 0)
            with self._b.loop(ceil_div(count, lanes), start=start, name="k") as vector:
                at = vector * lanes + lane(lanes)
                with self._emitter.scope(at < count):
                    self._step(0, {along: at}, at < count)

    def _step(self, chain: int, point: dict[Var, Expr], mask: Expr = TRUE) -> None:
        terms = list(map(substituter(point), self._bodies))
        if any(find(Reduce, term) for term in terms):
            self._emitter.values(terms, self._guard)
        for node, totals, term in zip(self._group, self._sums, terms, strict=True):
            total = totals[chain]
            combined = self._emitter.combine(node, total, term, self._guard)
            self._b.assign(total, select(mask, combined, total))

    def _joined(self, node: Reduce, chains: Sequence[Var]) -> Expr:
        total = fold(node.combiner, chains)
        return self._b.let(total if self._along is None else across(node.combiner, total))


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
