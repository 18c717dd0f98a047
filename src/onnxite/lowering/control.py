"""Branches and loops in a model's entry function.

A region leaves its results in slots that its owner holds. A loop has two for each state, and swaps
them after each trip. A size that a region learns leaves it in a variable, called a cell.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from onnxite.graph import Tensor, nodes
from onnxite.graph.tracer import literal
from onnxite.loops import Builder
from onnxite.lowering.memory import Slots, Views, size_in_bytes
from onnxite.lowering.records import field, slot_record, words
from onnxite.runtime.abi import Context, Slot, Status
from onnxite.symbolic import Dim, Expr, Var, equal


class ControlFlow(ABC):
    """The part of `Entry` that lowers `If` and `Loop`, and what it needs of the rest."""

    _b: Builder
    _context: Var
    _views: Views
    _slots: Slots
    _addresses: dict[Tensor, Expr]
    _reserved: dict[int, tuple[Expr, Expr]]
    _extended: dict[Tensor, tuple[Tensor, int]]  # next states that grow in place: of which, where

    @abstractmethod
    def _region(self, region: nodes.Region, slots: Sequence[int]) -> None: ...

    @abstractmethod
    def _scalar(self, value: Dim) -> Expr: ...

    @abstractmethod
    def _fail_unless(
        self, holds: Expr, kind: str, message: str, values: Sequence[Expr]
    ) -> None: ...

    @abstractmethod
    def _slot(self, x: Tensor) -> int: ...

    @abstractmethod
    def _reserve(self, slot: int, size: Expr, keep: Dim = 0) -> Expr: ...

    @abstractmethod
    def _address(self, x: Tensor) -> Expr: ...

    @abstractmethod
    def _adopt(self, x: Tensor, slot: int) -> None: ...

    @abstractmethod
    def _copy(self, source: Tensor, into: Tensor, node: nodes.Node) -> None: ...

    def _learn(
        self, cells: Mapping[Var, Var], declared: Sequence[Tensor], actual: Sequence[Tensor]
    ) -> None:
        """Note the actual sizes of the dimensions that are symbols in `cells`."""
        for x, y in zip(declared, actual, strict=False):
            for dim, size in zip(x.shape, y.shape, strict=True):
                if isinstance(dim, Var) and dim in cells:
                    self._b.assign(cells[dim], self._scalar(size))

    def _if(self, node: nodes.If) -> None:
        b, slots = self._b, [self._slot(x) for x in node.outputs]
        cells = {symbol: b.variable(0, symbol.name) for symbol in node.symbols}
        for arm, region in zip(
            (b.when(self._scalar(node.condition)), b.otherwise()), node.regions, strict=True
        ):
            with arm:
                self._region(region, slots)
                self._learn(cells, node.outputs, region.results)
        for symbol, cell in cells.items():
            b.define(symbol, cell)
        for x, slot in zip(node.outputs, slots, strict=True):
            self._adopt(x, slot)

    def _loop(self, node: nodes.Loop) -> None:
        b, context, (region,) = self._b, self._context, node.regions
        count = len(node.states)
        slots = [self._slot(x) for x in node.outputs]
        spares = [self._slots.acquire(x.size * x.dtype.itemsize) for x in region.results]
        cells = {symbol: b.variable(0, symbol.name) for symbol in node.symbols}
        varying = [v for v in node.symbols if any(v in x.shape for x in node.states)]
        trips = b.variable(0, "trips")
        self._learn(cells, node.states, node.operands)
        with b.block():
            for symbol in varying:
                b.define(symbol, cells[symbol])
            self._reserved = {}
            for initial, state, slot in zip(node.operands, node.states, slots, strict=False):
                self._addresses[state] = self._reserve(slot, size_in_bytes(state))
                self._copy(initial, state, node)
        with b.forever():
            b.define(node.counter, trips)
            for symbol in varying:
                b.define(symbol, cells[symbol])
            for state, slot in zip(node.states, slots, strict=False):
                self._adopt(state, slot)
            b.break_if((trips >= node.limit) | ~self._scalar(node.states[0][()]))
            b.return_if(
                b.call("atomic.load", words(context).address_of(Context.CANCEL)) > 0,
                Status.CANCELLED,
            )
            poll = b.let(field(context, Context.POLL))
            with b.when(~equal(poll, 0)):
                b.return_if(~equal(b.call(poll, context), 0), Status.CANCELLED)
            self._extended |= {
                x: (state, slot)
                for x, state, slot in zip(region.results, node.states, slots, strict=False)
                if self._extends(region, x, state)
            }
            self._region(region, spares)
            for stack, item, slot in zip(
                node.outputs[count:], region.results[count:], slots[count:], strict=True
            ):
                self._append(node, cells, stack, item, slot)
            self._learn(cells, node.states, region.results)
            for state, result, slot, spare in zip(
                node.states, region.results, slots, spares, strict=False
            ):
                if result is not state and result not in self._extended:
                    self._swap(slot, spare)
            b.assign(trips, trips + 1)
        for stack in node.outputs[count:]:
            if isinstance(stack.shape[0], Var) and stack.shape[0] in cells:
                b.assign(cells[stack.shape[0]], trips)
        for symbol, cell in cells.items():
            b.define(symbol, cell)
        for x, slot in zip(node.outputs, slots, strict=True):
            self._reserved = {}
            self._addresses[x] = self._reserve(slot, size_in_bytes(x))
        for spare in spares:
            self._slots.release(spare)

    def _extends(self, region: nodes.Region, result: Tensor, state: Tensor) -> bool:
        """Whether the next state is this one and then more, in memory too."""
        is_row_major = all(self._views.order(x) == list(range(x.rank)) for x in (result, state))
        return is_row_major and any(
            isinstance(node, nodes.Concat)
            and (node.outputs[0], node.operands[0]) == (result, state)
            and all(dim == 1 for dim in state.shape[: node.axis])
            for node in region.nodes
        )

    def _grow(self, x: Tensor) -> None:
        """Make room for `x` behind the state that it extends, so that appending stays linear."""
        state, slot = self._extended[x]
        self._slots.holds(slot, x.size * x.dtype.itemsize)
        address = self._reserve(slot, size_in_bytes(x), size_in_bytes(state))
        self._addresses[x] = self._addresses[state] = address

    def _append(
        self, node: nodes.Loop, cells: Mapping[Var, Var], stack: Tensor, item: Tensor, slot: int
    ) -> None:
        for dim, size in zip(stack.shape[1:], map(self._scalar, item.shape), strict=True):
            if isinstance(dim, Var) and dim in cells:
                message = literal(
                    f"{', '.join(node.origins)}: a scan output changes its shape between trips"
                )
                self._fail_unless(
                    equal(node.counter, 0) | equal(cells[dim], size), "run", message, ()
                )
                self._b.assign(cells[dim], size)
        size = size_in_bytes(item)
        self._reserved = {}
        address = self._reserve(slot, (node.counter + 1) * size, node.counter * size)
        self._b.call("memcpy", address + node.counter * size, self._address(item), size)

    def _swap(self, one: int, other: int) -> None:
        a, b = slot_record(self._context, one), slot_record(self._context, other)
        for name in (Slot.ADDRESS, Slot.CAPACITY):
            kept = self._b.let(a[name])
            self._b.store(a, name, b[name])
            self._b.store(b, name, kept)
