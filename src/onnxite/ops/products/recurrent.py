"""RNN, GRU and LSTM: one product over all time steps, then a loop over the recurrent part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, concat, elementwise, loop, require
from onnxite.ops.elementwise.named_activations import Activation, activations_named
from onnxite.ops.movement.reshaping import transpose, view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_all, require_shape, widened
from onnxite.symbolic import Dim, Expr, as_index


@dataclass(frozen=True)
class Direction:
    """What a cell needs of the operands, for one direction."""

    index: int
    hidden: Dim
    recurrence: Tensor
    bias: Tensor | None
    activations: Sequence[Activation]
    clip: float | None

    def recur(self, state: Tensor, first: int, gates: int) -> Tensor:
        """[batch, gates * hidden]: the state through the weights and biases of some gates."""
        weights, start = self.recurrence, first * self.hidden

        def element(n: Expr, j: Expr) -> Expr:
            term = lambda k: state[n, k] * weights[self.index, start + j, k]
            total = sym.reduce("add", [self.hidden], term)
            if self.bias is None:
                return total
            return total + self.bias[self.index, weights.shape[1] + start + j]

        return compute((state.shape[0], gates * self.hidden), element)

    def gate(self, totals: Tensor, which: int, *leading: Expr) -> Tensor:
        """[batch, hidden]: one gate's part of `totals[*leading]`."""
        shape = (totals.shape[-2], self.hidden)
        return compute(shape, lambda n, j: totals[*leading, n, which * self.hidden + j])

    def activate(self, which: int, x: Tensor) -> Tensor:
        if self.clip is not None:
            x = elementwise(sym.clamp, x, -self.clip, self.clip)
        return self.activations[which](x)


Projected: TypeAlias = Callable[[int], Tensor]  # the input's share of each gate, at one step
Cell: TypeAlias = Callable[[Direction, Projected, list[Tensor]], list[Tensor]]


def _project(x: Tensor, weights: Tensor, own: Direction) -> Tensor:
    def element(t: Expr, n: Expr, j: Expr) -> Expr:
        total = sym.reduce("add", x.shape[2:], lambda k: x[t, n, k] * weights[own.index, j, k])
        return total if own.bias is None else total + own.bias[own.index, j]

    return compute((*x.shape[:2], weights.shape[1]), element)


def _scan(
    cell: Cell,
    own: Direction,
    projected: Tensor,
    initial: list[Tensor],
    lengths: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """[time, 1, batch, hidden] of all hidden states, and the last states."""
    steps, batch, _ = projected.shape

    def ordered(t: Expr) -> Expr:
        return steps - 1 - t if reverse else t

    def running(t: Dim, n: Expr) -> Expr:
        return sym.apply("lt", t, steps if lengths is None else as_index(lengths[n]))

    def step(trip: Expr, states: list[Tensor]) -> tuple[bool, list[Tensor], list[Tensor]]:
        t = ordered(trip)

        def unless_ended(new: Tensor, old: Tensor) -> Tensor:
            return compute(old.shape, lambda n, j: sym.select(running(t, n), new[n, j], old[n, j]))

        following = cell(own, lambda which: own.gate(projected, which, t), states)
        if lengths is not None:
            following = list(map(unless_ended, following, states))
        return True, following, following[:1]

    if steps == 1:
        _, finals, _ = step(as_index(0), initial)
        history = view(finals[0], (1, batch, own.hidden))
    else:
        finals, (history,) = loop(step, initial, limit=steps)

    def output(t: Expr, _: Expr, n: Expr, j: Expr) -> Expr:
        return sym.select(running(t, n), history[ordered(t), n, j], 0)

    def last(state: Tensor) -> Tensor:
        return compute((1, *state.shape), lambda _, n, j: sym.select(running(0, n), state[n, j], 0))

    return compute((steps, 1, batch, own.hidden), output), list(map(last, finals))


def recurrent(
    cell: Cell,
    gates: int,
    defaults: list[str],
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    **unknown: Any,
) -> tuple[Tensor, ...]:
    require(not unknown, f"unknown attributes: {', '.join(unknown)}")
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    require(direction in ways, f"direction is {direction!r}, not one of {', '.join(ways)}")
    require(layout in (0, 1), f"layout is {layout}, not 0 or 1")
    require(clip is None or clip > 0, "clip must be positive")
    for operand in (x, recurrence, *initial):
        if operand is not None:
            require(operand.rank == 3, "expected rank 3", operand)
    if layout:
        x = transpose(x, (1, 0, 2))
        initial = [None if state is None else transpose(state, (1, 0, 2)) for state in initial]
    (steps, batch, width), count = x.shape, len(ways[direction])
    hidden = recurrence.shape[2] if hidden_size is None else hidden_size
    require_shape(weights, "W", count, gates * hidden, width)
    require_shape(recurrence, "R", count, gates * hidden, hidden)
    require_shape(bias, "B", count, 2 * gates * hidden)
    require_shape(lengths, "sequence_lens", batch)
    for state in initial:
        require_shape(state, "an initial state", count, batch, hidden)
    if lengths is not None:
        require_all(
            lengths, lambda n: sym.within(as_index(n), steps + 1), "a length is out of range", x
        )
    functions = activations_named(
        activations or defaults * count, alpha=activation_alpha, beta=activation_beta
    )
    each = len(defaults)
    require(len(functions) >= each * count, f"expected {each * count} activations")

    def starting(state: Tensor | None, index: int) -> Tensor:
        zero = sym.const(0, x.dtype)
        return compute((batch, hidden), lambda n, j: zero if state is None else state[index, n, j])

    histories, finals = [], []
    for index, reverse in enumerate(ways[direction]):
        own = Direction(index, hidden, recurrence, bias, functions[index * each :], clip)
        states = [starting(state, index) for state in initial]
        history, last = _scan(cell, own, _project(x, weights, own), states, lengths, reverse)
        histories.append(history)
        finals.append(last)
    y, states = concat(histories, 1), [concat(parts, 0) for parts in zip(*finals, strict=True)]
    if layout:
        return transpose(y, (2, 0, 1, 3)), *[transpose(state, (1, 0, 2)) for state in states]
    return y, *states


@onnx_op("RNN", since=7)
@widened
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Open in the spec: past a sequence's length the output is 0, and so is the last state of an
    empty sequence.
    """

    def cell(own: Direction, projected: Projected, states: list[Tensor]) -> list[Tensor]:
        return [own.activate(0, projected(0) + own.recur(states[0], 0, 1))]

    operands = (x, weights, recurrence, bias, sequence_lens, [initial_h])
    return recurrent(cell, 1, ["Tanh"], *operands, **attributes)


@onnx_op("GRU", since=7)
@widened
def gru(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: bool = False,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Open in the spec: past a sequence's length the output is 0, and so is the last state of an
    empty sequence.
    """

    def cell(own: Direction, projected: Projected, states: list[Tensor]) -> list[Tensor]:
        (h,) = states
        totals = own.recur(h, 0, 3 if linear_before_reset else 2)
        update, reset = (own.activate(0, projected(i) + own.gate(totals, i)) for i in range(2))
        kept = reset * own.gate(totals, 2) if linear_before_reset else own.recur(reset * h, 2, 1)
        return [(1 - update) * own.activate(1, projected(2) + kept) + update * h]

    operands = (x, weights, recurrence, bias, sequence_lens, [initial_h])
    return recurrent(cell, 3, ["Sigmoid", "Tanh"], *operands, **attributes)


def lstm_cell(peepholes: Tensor | None, input_forget: bool) -> Cell:
    def cell(own: Direction, projected: Projected, states: list[Tensor]) -> list[Tensor]:
        require_shape(peepholes, "P", own.recurrence.shape[0], 3 * own.hidden)
        h, old = states
        totals = own.recur(h, 0, 4)

        def gate(which: int, seen: Tensor) -> Tensor:
            total = projected(which) + own.gate(totals, which)
            if peepholes is not None:
                start = which * own.hidden
                total = (
                    total + compute([own.hidden], lambda j: peepholes[own.index, start + j]) * seen
                )
            return own.activate(0, total)

        admit = gate(0, old)
        keep = 1 - admit if input_forget else gate(2, old)
        new = keep * old + admit * own.activate(1, projected(3) + own.gate(totals, 3))
        return [gate(1, new) * own.activations[2](new), new]

    return cell


@onnx_op("LSTM", since=7)
@widened
def lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: bool = False,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Open in the spec: past a sequence's length the output is 0, and so are the last states of an
    empty sequence. `clip` bounds what enters the gates, not the cell state.
    """
    cell = lstm_cell(peepholes, input_forget)
    operands = (x, weights, recurrence, bias, sequence_lens, [initial_h, initial_c])
    return recurrent(cell, 4, ["Sigmoid", "Tanh", "Tanh"], *operands, **attributes)
