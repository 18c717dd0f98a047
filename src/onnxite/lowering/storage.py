"""The entry's statements that give tensors their memory, and the addresses that result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnxite.graph import Graph, Tensor, nodes
from onnxite.loops import Builder
from onnxite.lowering.memory import Slots, Views, Weights, size_in_bytes
from onnxite.lowering.records import call_runtime, field, slot_record, swap_blocks
from onnxite.lowering.states import Keeper
from onnxite.runtime.abi import Context, Slot, Status, Table
from onnxite.symbolic import TRUE, Dim, Expr, equal
from onnxite.target.costs import Costs

Mortal = Mapping[Tensor, int]  # tensors that nothing later reads, and their slots


class Storage:
    def __init__(self, b: Builder, context: Expr, inputs: Expr, graph: Graph, costs: Costs) -> None:
        self._b, self._context, self.keeper = b, context, Keeper(b, context, inputs, graph)
        self.views, self.weights = Views(graph), Weights()
        self._outputs = len(graph.returned)
        self.slots = Slots(self._outputs, costs.memory)
        self.addresses: dict[Tensor, Expr] = {}
        # A loop's next states that grow in place: the state that each extends, and its slot.
        self.extensions: dict[Tensor, tuple[Tensor, int]] = {}
        self._assigned: dict[Tensor, int] = {}  # results, whose slots their regions' owners hold
        self._held: dict[Tensor, int] = {}
        self._mortal: Mortal = {}  # of the node being written
        self._reserved: dict[int, tuple[Expr, Expr]] = {}  # a slot's latest size and address
        self._sizes: dict[object, Expr] = {}  # in bytes, by shape and type
        self._weights_address = b.let(field(context, Context.WEIGHTS), "weights")

    def in_order(
        self, region: nodes.Region, slots: Sequence[int], given: Mortal
    ) -> Iterator[nodes.Node]:
        """The nodes, with each slot freed after its last use. The results end up in `slots`.

        The region may use up the tensors that it is `given`.
        """
        self._assigned.update(zip(region.results, slots, strict=False))
        dying, inherited = defaultdict(list), defaultdict[nodes.Node, dict[Tensor, int]](dict)
        for x, user in self.views.last_uses(region).items():
            if x in given and x not in region.results:
                inherited[user][x] = given[x]
            elif x not in self._held:  # or else it belongs to an outer region
                dying[user].append(x)
        self.forget_sizes()
        for node in region.nodes:
            own = {x: self._held[x] for x in dying.get(node, ()) if x in self._held}
            self._mortal = own | inherited.get(node, {})
            yield node
            for x in dying.get(node, ()):
                if x in self._held:
                    self.slots.release(self._held.pop(x))
        self.forget_sizes()

    @property
    def mortal(self) -> Mortal:
        """What the node that is being written is the last to use."""
        return self._mortal

    def take_over(self, x: Tensor, slot: int, source: Tensor, others: Iterable[Tensor]) -> bool:
        """Give `x` the very block of `source`, in place of a copy, if that is mortal and holds
        none of the `others` that the node uses. A caller gets no such block: it may be far too big.
        """
        views, block = self.views, self.views[source].root
        if block not in self._mortal or not views.is_whole(source) or slot < self.slots.scratch:
            return False
        if any(views[y].root is block for y in others):
            return False
        self.swap(self._mortal[block], slot)
        self.forget_sizes()
        self.addresses[views[x].root] = self.addresses[block]
        return True

    def forget_sizes(self) -> None:
        """Where paths meet, nothing is known of what the slots hold."""
        self._reserved = {}

    def address(self, x: Tensor) -> Expr:
        if x.constant is not None:
            return self._weights_address + self.weights.offset(x)
        if x in self.keeper:
            return self.keeper.block(x)
        view = self.views[x]
        return self.addresses[view.root] + view.offset * x.dtype.itemsize

    def slot(self, x: Tensor) -> int:
        x = self.views[x].root
        if x not in self._assigned and x not in self._held:
            self._held[x] = self.slots.acquire(x.size * x.dtype.itemsize)
        slot = self._assigned[x] if x in self._assigned else self._held[x]
        self.slots.holds(slot, x.size * x.dtype.itemsize)
        return slot

    def reserve(self, slot: int, size: Expr, keep: Dim = 0) -> Expr:
        """The address of so many bytes in the slot, whose first `keep` stay as they were."""
        earlier, b = self._reserved.get(slot), self._b
        if earlier is not None and keep == 0 and (size <= earlier[0]) is TRUE:
            return earlier[1]
        function = Table.RESERVE_OUTPUT if slot < self._outputs else Table.RESERVE
        address = call_runtime(b, self._context, function, self._context, slot, size, keep)
        b.return_if(equal(address, 0), Status.OUT_OF_MEMORY)
        self._reserved[slot] = size, address
        return address

    def allocate(self, x: Tensor) -> None:
        root = self.views[x].root
        if root in self.addresses:
            return
        if root not in self.extensions:
            if (kind := (root.shape, root.dtype)) not in self._sizes:
                self._sizes[kind] = size_in_bytes(root)
            self.addresses[root] = self.reserve(self.slot(root), self._sizes[kind])
            return
        state, slot = self.extensions[root]  # behind the state, so that appending stays linear
        self.slots.holds(slot, root.size * root.dtype.itemsize)
        address = self.reserve(slot, size_in_bytes(root), size_in_bytes(state))
        self.addresses[root] = self.addresses[state] = address

    def adopt(self, x: Tensor, slot: int) -> None:
        """The tensor is whatever other code has left in the slot."""
        self._reserved.pop(slot, None)
        block = slot_record(self._context, slot)[Slot.ADDRESS]
        self.addresses[x] = self._b.let_index(block, "block")

    def swap(self, one: int, other: int) -> None:
        swap_blocks(self._b, slot_record(self._context, one), slot_record(self._context, other))
