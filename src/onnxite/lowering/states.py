"""The entry's side of the keeper, which `runtime/abi.py` describes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from onnxite.graph import Graph, Tensor, nodes
from onnxite.loops import Builder
from onnxite.lowering.memory import size_in_bytes
from onnxite.lowering.records import call_runtime, field, slot_record, swap_blocks, words
from onnxite.runtime.abi import Context, Slot, Status, Table
from onnxite.symbolic import TRUE, Dim, Expr, equal


class Keeper:
    def __init__(self, b: Builder, context: Expr, inputs: Expr, graph: Graph) -> None:
        self._b, self._context, states = b, context, graph.states
        last = field(inputs, 2 * len(graph.fed))
        self._address = b.let(last, "keeper") if states else last
        first = Context.SLOTS + len(states) * int(Slot.WORDS)
        self._shapes = [*accumulate((x.given.rank for x in states), initial=first)]
        self._numbers = graph.state_numbers()

    def __contains__(self, x: Tensor) -> bool:
        return x in self._numbers

    def shape(self, number: int) -> Expr:
        """The address of the state's dimensions."""
        return words(self._address).address_of(self._shapes[number])

    def block(self, x: Tensor) -> Expr:
        """It is read at each use, since a block moves as it grows."""
        return field(slot_record(self._address, self._numbers[x]).address, Slot.ADDRESS)

    def grow(self, node: nodes.Update) -> None:
        b, size = self._b, size_in_bytes(node.outputs[0])
        kept = size_in_bytes(node.operands[0]) if node.operands else 1  # a refusal loses nothing
        if (size <= kept) is TRUE and node.operands:
            return
        block = call_runtime(b, self._context, Table.RESERVE, self._address, node.state, size, kept)
        with b.when(equal(block, 0)):
            b.store(words(self._context), Context.VALUES, size)
            b.return_if(True, Status.OUT_OF_MEMORY)

    def exchange(self, number: int, slot: int) -> None:
        """The state takes the run's block, and its old one will serve the next run."""
        b, owners = self._b, (self._address, self._context)
        own, other = map(slot_record, owners, (number, slot))
        gain = b.let(other[Slot.CAPACITY] - own[Slot.CAPACITY])
        for owner, more in zip(owners, (gain, -gain), strict=True):
            b.store(words(owner), Context.MEMORY, words(owner)[Context.MEMORY] + more)
        swap_blocks(b, own, other)

    def note_shape(self, number: int, shape: Sequence[Dim]) -> None:
        for position, dim in enumerate(shape):
            self._b.store(words(self._address), self._shapes[number] + position, dim)
