"""Building branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from onnxite.dtypes import bool_
from onnxite.errors import ShapeError
from onnxite.graph import nodes
from onnxite.graph.primitives import compute, fresh_size, widened_if_half
from onnxite.graph.tensor import Tensor, Unrounded, as_declared
from onnxite.graph.tracer import Block, current, literal, require
from onnxite.symbolic import (
    FALSE,
    INT_MAX,
    LIKELY_SIZE,
    MAX_SIZE,
    TRUE,
    Const,
    Dim,
    Expr,
    Scalar,
    Var,
    as_expr,
    as_index,
    estimate,
    maximum,
)
from onnxite.symbolic.expr import next_serial

T = TypeVar("T")
U = TypeVar("U")


def decided(condition: Scalar) -> Expr:
    """The condition; or a constant, where an enclosing branch or an earlier check settles it."""
    test, tracer = as_expr(condition), current()
    if isinstance(test, Const):
        return test
    require(test.dtype is bool_, f"a condition must be bool, got {test.dtype}")
    if tracer.recall(("check", test)):
        return TRUE
    return FALSE if tracer.recall(("check", ~test)) else test


@dataclass(frozen=True)
class Arm(Generic[T]):
    """One side of a branch, traced a piece at a time. If a piece cannot be typed, the arm keeps the
    `error`, and taking it fails at run time.
    """

    condition: Expr
    block: Block = field(default_factory=Block)
    since: int = field(default_factory=next_serial)  # its own symbols are all newer
    results: Sequence[T] = ()
    error: ShapeError | None = None

    def then(self, build: Callable[[], Sequence[U]]) -> Arm[U]:
        """The arm continued with `build`."""
        results: Sequence[U] = ()
        error, tracer = self.error, current()
        if error is None:
            with tracer.block(self.block):
                tracer.remember(("check", self.condition), True)
                try:
                    results = build()
                except ShapeError as failure:
                    error = failure
        return Arm(self.condition, self.block, self.since, results, error)

    def inline(self) -> list[T]:
        """Its results, its nodes having moved to where the caller stands: it is always taken."""
        if self.error is not None:
            raise self.error
        outer = current().blocks[-1]
        outer.nodes += self.block.nodes
        outer.seen |= self.block.seen
        return list(self.results)


def sole_survivor(then: Arm[T], otherwise: Arm[T]) -> list[T] | None:
    """If only one arm can be typed, its results: the branch becomes a check and its nodes."""
    failed, kept = (then, otherwise) if then.error else (otherwise, then)
    if failed.error is None:
        return None
    if kept.error is not None:
        raise failed.error
    current().add(nodes.Check(condition=kept.condition, message=literal(str(failed.error))))
    return kept.inline()


def _local_symbols(block: Block) -> set[Var]:
    return {symbol for node in block.nodes for symbol in node.binds}


def _mentions(dim: Dim, symbols: set[Var]) -> bool:
    return isinstance(dim, Expr) and not dim.free.isdisjoint(symbols)


def _each_as_declared(held: Sequence[Tensor], declared: Sequence[Tensor]) -> list[Tensor]:
    return [as_declared(x, y.dtype) for x, y in zip(held, declared, strict=True)]


def join(then: Arm[Tensor], otherwise: Arm[Tensor]) -> list[Tensor]:
    """The `If` of two arms. A dimension on which they differ becomes a new symbol."""
    if (survivor := sole_survivor(then, otherwise)) is not None:
        return survivor
    first, second = then.results, otherwise.results
    require(len(first) == len(second), "the branches differ in their number of results")
    is_wide = [any(isinstance(x, Unrounded) for x in xs) for xs in zip(first, second, strict=True)]

    def leaving(arm: Arm[Tensor]) -> Arm[Tensor]:
        pairs = zip(arm.results, is_wide, strict=True)
        return arm.then(lambda: [widened_if_half(x) if wide else x for x, wide in pairs])

    arms = leaving(then), leaving(otherwise)
    local = _local_symbols(then.block) | _local_symbols(otherwise.block)
    learnt: dict[tuple[Dim, Dim], Var] = {}
    outputs = []
    for a, b, held in zip(first, second, arms[0].results, strict=True):
        require(a.dtype is b.dtype and a.rank == b.rank, "the branches differ in type", a, b)
        shape = []
        for pair in zip(a.shape, b.shape, strict=True):
            if pair not in learnt and (pair[0] != pair[1] or _mentions(pair[0], local)):
                learnt[pair] = fresh_size(max(map(estimate, pair)))
            shape.append(learnt.get(pair, pair[0]))
        outputs.append(Tensor(held.dtype, shape))
    tracer = current()
    tracer.add(
        nodes.If(
            outputs=tuple(outputs),
            regions=tuple(nodes.Region(tuple(a.block.nodes), tuple(a.results)) for a in arms),
            symbols=tuple(learnt.values()),
            condition=then.condition,
            origins=tracer.origins,
        )
    )
    return _each_as_declared(outputs, first)


def cond(
    condition: Scalar,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    """The results of one function or the other. They must agree in types and ranks."""
    test = decided(condition)
    if isinstance(test, Const):
        return list(then() if test else otherwise())
    return join(Arm[Tensor](test).then(then), Arm[Tensor](~test).then(otherwise))


LoopBody = Callable[[Expr, list[Tensor]], tuple[Scalar, Sequence[Tensor], Sequence[Tensor]]]


def loop(
    body: LoopBody, initial: Sequence[Tensor], *, limit: Dim | None = None, start: Scalar = True
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states and the stacked results of repeating `body`, at most `limit` times.

    `body(trip, states)` gives whether to go on, the next states, and the results to stack. A state
    may change its dimensions; `body` is traced again until it is known which.
    """
    tracer = current()
    most = as_index(INT_MAX if limit is None else limit)
    if most.reads:
        symbol = Var("limit", bounds=(most.lo, most.hi))
        tracer.add(nodes.Bind(symbol=symbol, value=most))
        most = symbol
    shapes, starts = [list(x.shape) for x in initial], [*map(widened_if_half, initial)]
    varying: list[Var] = []
    while True:
        counter = Var("trip", bounds=(0, min(max(most.hi - 1, 0), MAX_SIZE)))
        states = [Tensor(x.dtype, shape) for x, shape in zip(starts, shapes, strict=True)]
        given = _each_as_declared(states, initial)
        with tracer.block() as block:
            again, following, stacked = body(counter, given)
            proceed = compute((), lambda again=again: again)
            items = [*map(widened_if_half, stacked)]
            results = (proceed, *map(widened_if_half, following), *items)
        require(len(following) == len(states), "the body returns another number of states")
        known = len(varying)
        for shape, old, new in zip(shapes, given, following, strict=True):
            require(
                old.dtype is new.dtype and old.rank == new.rank, "a state changes type", old, new
            )
            for i, dim in enumerate(new.shape):
                if dim != shape[i] and shape[i] not in varying:
                    varying.append(fresh_size(max(estimate(dim), estimate(shape[i]))))
                    shape[i] = varying[-1]
        if len(varying) == known:
            break

    local = {counter, *varying, *_local_symbols(block)}
    counted = most.hi <= MAX_SIZE and as_expr(start) is TRUE and as_expr(again) is TRUE
    symbols = list(varying)

    def learnt(likely: int = LIKELY_SIZE) -> Var:
        symbols.append(fresh_size(likely))
        return symbols[-1]

    trips = maximum(most, 0) if counted else learnt()
    finals = [Tensor(x.dtype, x.shape) for x in states]
    stacks = [
        Tensor(
            x.dtype, [trips, *[learnt(estimate(n)) if _mentions(n, local) else n for n in x.shape]]
        )
        for x in items
    ]
    tracer.add(
        nodes.Loop(
            outputs=(Tensor(bool_, ()), *finals, *stacks),
            operands=(compute((), lambda: start), *starts),
            regions=(nodes.Region(tuple(block.nodes), results),),
            symbols=tuple(symbols),
            counter=counter,
            limit=most,
            states=(Tensor(bool_, ()), *states),
            origins=tracer.origins,
        )
    )
    return _each_as_declared(finals, initial), _each_as_declared(stacks, stacked)
