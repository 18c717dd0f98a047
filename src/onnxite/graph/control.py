"""Building branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxite.dtypes import bool_
from onnxite.errors import ShapeError
from onnxite.graph import nodes
from onnxite.graph.primitives import compute, fresh_size
from onnxite.graph.tensor import Tensor
from onnxite.graph.tracer import Block, current, literal, require
from onnxite.symbolic import (
    FALSE,
    INT_MAX,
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


@dataclass
class Arm:
    """One traced side of a branch. It has no results if it cannot be typed: then taking it is an
    error at run time. More nodes can be added to it inside `current().block(arm.block)`.
    """

    block: Block
    results: list[Tensor] | None
    error: ShapeError | None = None


def trace_arm(build: Callable[[], Sequence[Tensor]], block: Block | None = None) -> Arm:
    with current().block(block) as inside:
        try:
            return Arm(inside, list(build()))
        except ShapeError as error:
            inside.nodes.append(nodes.Check(condition=FALSE, message=literal(str(error))))
            return Arm(inside, None, error)


def _local_symbols(block: Block) -> set[Var]:
    found: set[Var] = set()
    for node in block.nodes:
        if isinstance(node, (nodes.Bind, nodes.Defining)):
            found.update([node.symbol] if isinstance(node, nodes.Bind) else node.symbols)
    return found


def _mentions(dim: Dim, symbols: set[Var]) -> bool:
    return isinstance(dim, Expr) and not dim.free.isdisjoint(symbols)


def join(condition: Expr, then: Arm, otherwise: Arm) -> list[Tensor]:
    """The `If` of two arms. A dimension on which they differ becomes a new symbol."""
    arms = (then, otherwise)
    typed = [arm.results for arm in arms if arm.results is not None]
    if not typed:
        raise then.error or ShapeError("neither branch can be typed")
    first, second = typed[0], typed[-1]
    require(len(first) == len(second), "the branches differ in their number of results")
    local = _local_symbols(then.block) | _local_symbols(otherwise.block)
    learnt: dict[tuple[Dim, Dim], Var] = {}
    outputs = []
    for a, b in zip(first, second, strict=True):
        require(a.dtype is b.dtype and a.rank == b.rank, "the branches differ in type", a, b)
        shape = []
        for pair in zip(a.shape, b.shape, strict=True):
            if pair not in learnt and (pair[0] != pair[1] or _mentions(pair[0], local)):
                learnt[pair] = fresh_size(max(map(estimate, pair)))
            shape.append(learnt.get(pair, pair[0]))
        outputs.append(Tensor(a.dtype, shape))
    tracer = current()
    tracer.add(
        nodes.If(
            outputs=tuple(outputs),
            regions=tuple(nodes.Region(tuple(a.block.nodes), tuple(a.results or ())) for a in arms),
            symbols=tuple(learnt.values()),
            condition=condition,
            origins=tracer.origins,
        )
    )
    return outputs


def cond(
    condition: Scalar,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    """The results of one function or the other. They must agree in types and ranks."""
    test = as_expr(condition)
    if isinstance(test, Const):
        return list(then() if test else otherwise())
    return join(test, trace_arm(then), trace_arm(otherwise))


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
    shapes = [list(x.shape) for x in initial]
    varying: list[Var] = []
    while True:
        counter = Var("trip", bounds=(0, min(max(most.hi - 1, 0), MAX_SIZE)))
        states = [Tensor(x.dtype, shape) for x, shape in zip(initial, shapes, strict=True)]
        with tracer.block() as block:
            again, following, stacked = body(counter, states)
            proceed = compute((), lambda again=again: again)
        require(len(following) == len(states), "the body returns another number of states")
        known = len(varying)
        for shape, old, new in zip(shapes, states, following, strict=True):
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
    counted = limit is not None and as_expr(start) is TRUE and as_expr(again) is TRUE
    symbols = list(varying)

    def learnt(likely: int = 128) -> Var:
        symbols.append(fresh_size(likely))
        return symbols[-1]

    trips = maximum(most, 0) if counted else learnt()
    finals = [Tensor(x.dtype, x.shape) for x in states]
    stacks = [
        Tensor(
            x.dtype, [trips, *[learnt(estimate(n)) if _mentions(n, local) else n for n in x.shape]]
        )
        for x in stacked
    ]
    tracer.add(
        nodes.Loop(
            outputs=(Tensor(bool_, ()), *finals, *stacks),
            operands=(compute((), lambda: start), *initial),
            regions=(nodes.Region(tuple(block.nodes), (proceed, *following, *stacked)),),
            symbols=tuple(symbols),
            counter=counter,
            limit=most,
            states=(Tensor(bool_, ()), *states),
            origins=tracer.origins,
        )
    )
    return finals, stacks
