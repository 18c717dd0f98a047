"""Branches and loops in a model's entry function.

A region leaves its results in slots that its owner holds. A loop has two for each state, and swaps
them after each trip. A size that a region learns leaves it in a variable, called a cell.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxite.graph import Tensor, nodes
from onnxite.graph.tracer import literal
from onnxite.lowering.memory import size_in_bytes
from onnxite.lowering.records import asked_to_stop
from onnxite.lowering.storage import Mortal
from onnxite.lowering.writer import EntryWriter
from onnxite.runtime.abi import Status
from onnxite.symbolic import Dim, Var, equal

WriteRegion = Callable[[nodes.Region, Sequence[int], Mortal], None]  # as `Storage.in_order` takes


class _Cells:
    def __init__(self, w: EntryWriter, symbols: Sequence[Var]) -> None:
        self._w, self._cells = w, {symbol: w.b.variable(0, symbol.name) for symbol in symbols}

    def of(self, dim: Dim) -> Var | None:
        return self._cells.get(dim) if isinstance(dim, Var) else None

    def learn(self, declared: Sequence[Tensor], actual: Sequence[Tensor]) -> None:
        """Note the actual sizes of the declared dimensions that have cells."""
        for x, y in zip(declared, actual, strict=False):
            for dim, size in zip(x.shape, y.shape, strict=True):
                if (cell := self.of(dim)) is not None:
                    self._w.b.assign(cell, self._w.scalar(size))

    def define(self, symbols: Sequence[Var]) -> None:
        for symbol in symbols:
            self._w.b.define(symbol, self._cells[symbol])


def write_if(w: EntryWriter, node: nodes.If, write_region: WriteRegion) -> None:
    slots, cells = [*map(w.storage.slot, node.outputs)], _Cells(w, node.symbols)
    mortal = w.storage.mortal
    arms = w.b.when(w.scalar(node.condition)), w.b.otherwise()
    for arm, region in zip(arms, node.regions, strict=True):
        with arm:
            write_region(region, slots, mortal)
            cells.learn(node.outputs, region.results)
    cells.define(node.symbols)
    for x, slot in zip(node.outputs, slots, strict=True):
        w.storage.adopt(x, slot)


class LoopWriter:
    def __init__(self, w: EntryWriter, node: nodes.Loop) -> None:
        self._w, self._node, (self._region,) = w, node, node.regions
        acquire = w.storage.slots.acquire
        self._slots = [*map(w.storage.slot, node.outputs)]
        self._spares = [acquire(x.size * x.dtype.itemsize) for x in self._region.results]
        self._cells, self._trips = _Cells(w, node.symbols), w.b.variable(0, "trips")
        self._varying = [v for v in node.symbols if any(v in x.shape for x in node.states)]

    def write(self, write_region: WriteRegion) -> None:
        self._start()
        with self._w.b.forever():
            self._begin_trip()
            extended = {state for state, _ in self._w.storage.extensions.values()}
            states = zip(self._node.states, self._slots, strict=False)
            write_region(self._region, self._spares, {x: n for x, n in states if x not in extended})
            self._end_trip()
        self._finish()

    def _start(self) -> None:
        node, storage = self._node, self._w.storage
        self._cells.learn(node.states, node.operands)
        inside = [x for user in self._region.walk() for x in user.inputs()]
        with self._w.b.block():
            self._cells.define(self._varying)
            storage.forget_sizes()
            for initial, state, slot in zip(node.operands, node.states, self._slots, strict=False):
                others = [*node.operands, *inside]
                others.remove(initial)
                is_alike = storage.views.order(initial) == storage.views.order(state)
                if not (is_alike and storage.take_over(state, slot, initial, others)):
                    storage.addresses[state] = storage.reserve(slot, size_in_bytes(state))
                    self._w.launches.copy(initial, state, node)

    def _begin_trip(self) -> None:
        w, node = self._w, self._node
        w.b.define(node.counter, self._trips)
        self._cells.define(self._varying)
        for state, slot in zip(node.states, self._slots, strict=False):
            w.storage.adopt(state, slot)
        w.b.break_if((self._trips >= node.limit) | ~w.scalar(node.states[0][()]))
        w.b.return_if(asked_to_stop(w.b, w.context), Status.CANCELLED)
        for x, state, slot in zip(self._region.results, node.states, self._slots, strict=False):
            if self._extends(x, state):
                w.storage.extensions[x] = state, slot

    def _extends(self, result: Tensor, state: Tensor) -> bool:
        """Whether the next state is this one and then more, in memory too."""
        order = self._w.storage.views.order
        return all(order(x) == list(range(x.rank)) for x in (result, state)) and any(
            isinstance(node, nodes.Concat)
            and (node.outputs[0], node.operands[0]) == (result, state)
            and all(dim == 1 for dim in state.shape[: node.axis])
            for node in self._region.nodes
        )

    def _end_trip(self) -> None:
        node, results, storage = self._node, self._region.results, self._w.storage
        for i in range(len(node.states), len(results)):
            self._append(node.outputs[i], results[i], self._slots[i])
        self._cells.learn(node.states, results)
        for i, state in enumerate(node.states):
            if results[i] is not state and results[i] not in storage.extensions:
                storage.swap(self._slots[i], self._spares[i])
        self._w.b.assign(self._trips, self._trips + 1)

    def _append(self, stack: Tensor, item: Tensor, slot: int) -> None:
        w, trip = self._w, self._node.counter
        message = f"{', '.join(self._node.origins)}: a scan output changes its shape between trips"
        for dim, size in zip(stack.shape[1:], map(w.scalar, item.shape), strict=True):
            if (cell := self._cells.of(dim)) is not None:
                w.fail_unless(equal(trip, 0) | equal(cell, size), "run", literal(message), ())
                w.b.assign(cell, size)
        size = size_in_bytes(item)
        w.storage.forget_sizes()
        address = w.storage.reserve(slot, (trip + 1) * size, trip * size)
        w.b.call("memcpy", address + trip * size, w.storage.address(item), size)

    def _finish(self) -> None:
        node, storage = self._node, self._w.storage
        for stack in node.outputs[len(node.states) :]:
            if (cell := self._cells.of(stack.shape[0])) is not None:
                self._w.b.assign(cell, self._trips)
        self._cells.define(node.symbols)
        for x, slot in zip(node.outputs, self._slots, strict=True):
            storage.forget_sizes()
            storage.addresses[x] = storage.reserve(slot, size_in_bytes(x))
        for spare in self._spares:
            storage.slots.release(spare)
