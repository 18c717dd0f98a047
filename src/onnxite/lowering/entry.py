"""The one native function of a model: its kernels, sizes, memory, checks, branches and loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from onnxite.dtypes import float32, int64
from onnxite.graph import Graph, Tensor, nodes
from onnxite.graph.tracer import literal
from onnxite.loops import Buffer, Builder, Function, Module, parameter
from onnxite.lowering.control import ControlFlow
from onnxite.lowering.emitter import Emitter
from onnxite.lowering.kernels import Kernels, Launch
from onnxite.lowering.memory import Slots, Views, Weights, size_in_bytes
from onnxite.lowering.records import (
    call_runtime,
    enter_float_mode,
    field,
    slot_record,
    words,
)
from onnxite.runtime import abi
from onnxite.runtime.abi import Context, Slot, Status, Table
from onnxite.runtime.program import CheckInfo, HostCall, KernelInfo, Plan, Port
from onnxite.symbolic import MAX_SIZE, TRUE, Dim, Expr, Var, all_of, as_index, const, equal, show
from onnxite.symbolic.shapes import sum_of
from onnxite.target import Target


def _ports(tensors: Sequence[Tensor]) -> tuple[Port, ...]:
    return tuple(Port(x.dtype.name, x.rank) for x in tensors)


def in_own_float_mode(module: Module) -> Module:
    """A model's module, with an entry that sets the run's mode and restores the caller's."""
    (entry,) = (function for function in module.functions if function.exported)
    b = Builder()
    callers = enter_float_mode(b, entry.params[0])
    status = b.call("run", *entry.params)
    b.call("float_mode.restore", callers)
    b.return_if(True, status)
    others = [function for function in module.functions if function is not entry]
    run = replace(entry, name="run", exported=False)
    return replace(module, functions=[*others, run, replace(entry, body=b.body)])


class Entry(ControlFlow):
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._lanes = graph, target.lanes(float32)
        self._b, self._context = Builder(), parameter("context")
        self._views, self._slots = Views(graph), Slots(len(graph.outputs))
        self._kernels = Kernels(self._views, target, self._slots.scratch)
        self.weights = Weights()
        self._addresses: dict[Tensor, Expr] = {}
        self._assigned: dict[Tensor, int] = {}  # results, whose slots their regions' owners hold
        self._held: dict[Tensor, int] = {}
        self._reserved: dict[int, tuple[Expr, Expr]] = {}  # a slot's latest size and address
        self._extended = {}
        self._checks: list[CheckInfo] = []
        self._host_calls: list[HostCall] = []
        self._launched: list[KernelInfo] = []
        self._flops: list[Dim] = []

        b, inputs, shapes = self._b, parameter("inputs"), parameter("shapes")
        self._weights_address = b.let(field(self._context, Context.WEIGHTS), "weights")
        draws = [node for node in graph.body.walk() if isinstance(node, nodes.Draw)]
        self._draws = {node: b.variable(0, "draws") for node in draws if node.repeatable}
        if not all(node.repeatable for node in draws):
            call_runtime(b, self._context, Table.RESEED, self._context)
        b.define(nodes.MAX_MEMORY, field(self._context, Context.MAX_MEMORY))
        self._bind_inputs(inputs)
        self._region(graph.body, range(len(graph.outputs)))
        for position, dim in enumerate(dim for x in graph.outputs for dim in x.shape):
            b.store(words(shapes), position, self._scalar(dim))
        entry = Function(abi.ENTRY, (self._context, inputs, shapes), b.body, exported=True)
        self.module = Module([*self._kernels.functions, entry])
        self.plan = Plan(
            graph.signature,
            _ports(graph.inputs),
            _ports(graph.outputs),
            len(self._slots),
            tuple(self._checks),
            tuple(self._host_calls),
            graph.strings,
            tuple(self._launched),
            self._slots.peak(),
            show(sum_of(self._flops)),
        )

    def _bind_inputs(self, inputs: Expr) -> None:
        b = self._b
        sources: dict[Var, Tensor] = {}
        for position, x in enumerate(self._graph.inputs):
            self._addresses[x] = b.let(field(inputs, 2 * position), "input")
            shape = b.let(field(inputs, 2 * position + 1), "shape")
            given = [b.let(field(shape, d), "dim") for d in range(x.rank)]
            got = ", ".join(f"{{{d}}}" for d in range(min(x.rank, abi.ERROR_VALUES - 1)))
            message = literal(f"input {x.name!r}: expected {x.type}, got {x.dtype}") + f"[{got}]"
            quoted = given[: abi.ERROR_VALUES - 1]
            pairs = list(zip(x.shape, given, strict=True))
            sizes = (
                equal(n, dim) if isinstance(dim, int) else (n >= 0) & (n <= MAX_SIZE)
                for dim, n in pairs
            )
            self._fail_unless(all_of(sizes), "input", message, quoted)
            for dim, n in pairs:
                if isinstance(dim, Var) and dim not in sources:
                    sources[dim] = x
                    b.define(dim, n)
                elif isinstance(dim, Var):
                    clash = (
                        literal(f", where {dim} is ")
                        + f"{{{len(quoted)}}}"
                        + literal(f" in {sources[dim].name!r}")
                    )
                    self._fail_unless(equal(n, dim), "assumption", message + clash, [*quoted, dim])

    def _fail_unless(self, holds: Expr, kind: str, message: str, values: Sequence[Expr]) -> None:
        if holds is TRUE:
            return
        self._checks.append(CheckInfo(kind, message))
        with self._b.when(~holds):
            for position, value in enumerate(values):
                self._b.store(words(self._context), Context.VALUES + position, self._scalar(value))
            self._b.return_if(True, len(self._checks))

    def _scalar(self, value: Dim) -> Expr:
        """A formula, evaluated here in the entry."""
        operands = self._kernels.operands()
        lowered = operands.lower(value if isinstance(value, Expr) else as_index(value))
        if not lowered.reads:
            return lowered
        result = self._b.variable(const(0, lowered.dtype), "value")
        with self._b.block():  # since the parameters' names recur
            for x, buffer in operands.buffers.items():
                assert isinstance(buffer.address, Var)
                self._b.define(buffer.address, self._address(x))
            self._b.assign(result, Emitter(self._b, self._lanes).values([lowered])[0])
        return self._b.let(result)

    def _address(self, x: Tensor) -> Expr:
        if x.constant is not None:
            return self._weights_address + self.weights.offset(x)
        view = self._views[x]
        return self._addresses[view.root] + view.offset * x.dtype.itemsize

    def _slot(self, x: Tensor) -> int:
        if x not in self._assigned and x not in self._held:
            self._held[x] = self._slots.acquire(x.size * x.dtype.itemsize)
        slot = self._assigned[x] if x in self._assigned else self._held[x]
        self._slots.holds(slot, x.size * x.dtype.itemsize)
        return slot

    def _reserve(self, slot: int, size: Expr, keep: Dim = 0) -> Expr:
        earlier = self._reserved.get(slot)
        if earlier is not None and keep == 0 and (size <= earlier[0]) is TRUE:
            return earlier[1]
        address = call_runtime(
            self._b, self._context, Table.RESERVE, self._context, slot, size, keep
        )
        self._b.return_if(equal(address, 0), Status.OUT_OF_MEMORY)
        self._reserved[slot] = size, address
        return address

    def _allocate(self, x: Tensor) -> None:
        root = self._views[x].root
        if root not in self._addresses and root in self._extended:
            self._grow(root)
        elif root not in self._addresses:
            self._addresses[root] = self._reserve(self._slot(root), size_in_bytes(root))

    def _adopt(self, x: Tensor, slot: int) -> None:
        """The tensor is whatever the slot holds now."""
        self._addresses[x] = self._b.let_index(
            slot_record(self._context, slot)[Slot.ADDRESS], "block"
        )

    def _call(self, launch: Launch, node: nodes.Node) -> None:
        addresses = map(self._address, launch.tensors)
        status = self._b.call(
            launch.function, self._context, len(self._launched), *addresses, *launch.symbols
        )
        if launch.can_fail:
            self._b.return_if(~equal(status, Status.OK), status)
        self._flops.append(launch.flops)
        result = ", ".join(x.type for x in node.outputs)
        self._launched.append(KernelInfo(launch.function, launch.note, node.origins, result))

    def _copy(self, source: Tensor, into: Tensor, node: nodes.Node) -> None:
        if 0 not in source.shape:
            self._call(self._kernels.copy(source, into), node)

    def _region(self, region: nodes.Region, slots: Sequence[int]) -> None:
        """Its results end up in `slots`."""
        self._assigned.update(zip(region.results, slots, strict=False))
        last_uses, dying = self._views.last_uses(region), defaultdict(list)
        for x, user in last_uses.items():
            if x not in self._held:  # or else it belongs to an outer region
                dying[user].append(x)
        self._reserved = {}
        for node in region.nodes:
            self._node(node)
            for x in dying.get(node, ()):
                if x in self._held:
                    self._slots.release(self._held.pop(x))
        self._reserved = {}

    def _node(self, node: nodes.Node) -> None:
        match node:
            case nodes.Bind():
                self._b.define(node.symbol, self._scalar(node.value))
            case nodes.Check():
                self._fail_unless(
                    self._scalar(node.condition), node.kind, node.message, node.values
                )
            case nodes.If():
                self._if(node)
            case nodes.Loop():
                self._loop(node)
            case nodes.Draw():
                self._draw(node)
            case nodes.Host():
                self._host(node)
            case nodes.Concat():
                self._concat(node)
            case _:
                for x in node.outputs:
                    self._allocate(x)
                copied = node.operands if isinstance(node, nodes.Handwritten) else ()
                for source, x in zip(copied, node.outputs, strict=False):
                    self._copy(source, x, node)
                # An empty tensor has strides of 0, which no schedule expects.
                if any(0 not in x.shape for x in node.outputs):
                    self._call(self._kernels.launch(node), node)

    def _concat(self, node: nodes.Concat) -> None:
        (joined,) = node.outputs
        self._allocate(joined)
        positions = accumulate((part.shape[node.axis] for part in node.operands), initial=0)
        parts = list(zip(node.operands, positions, strict=False))
        for part, position in parts[1:] if joined in self._extended else parts:
            place = self._views.place_for(part, joined, node.axis, position)
            if place is not part:
                self._copy(part, place, node)

    def _draw(self, node: nodes.Draw) -> None:
        b, (result,) = self._b, node.outputs
        if node.repeatable:
            count: Expr = self._draws[node]
            b.assign(self._draws[node], count + 1)
        else:
            count = b.let(field(self._context, Context.SEED) + 1, "seed")
            b.store(words(self._context), Context.SEED, count)
        self._allocate(result)
        b.store(words(b.let(self._address(result))), 0, count)

    def _record(self, values: Sequence[Dim]) -> Buffer:
        record = self._b.stack(int64, len(values), "record")
        for position, value in enumerate(values):
            self._b.store(record, position, self._scalar(value))
        return record

    def _host(self, node: nodes.Host) -> None:
        b, slots = self._b, [self._slot(x) for x in node.outputs]
        inputs = [
            word
            for x in node.operands
            for word in (self._address(x), self._record(x.shape).address)
        ]
        dims = [dim for x in node.outputs for dim in x.shape]
        # The callback checks the dimensions that are given, and fills in those that are -1.
        shapes = self._record([-1 if dim in node.symbols else dim for dim in dims])
        arguments = (
            len(self._host_calls),
            self._record(inputs).address,
            self._record(slots).address,
        )
        status = b.call(
            field(self._context, Context.HOST), self._context, *arguments, shapes.address
        )
        b.return_if(~equal(status, Status.OK), status)
        for position, dim in enumerate(dims):
            if isinstance(dim, Var) and dim in node.symbols:
                b.define(dim, shapes[position])
        for x, slot in zip(node.outputs, slots, strict=True):
            self._reserved.pop(slot, None)
            self._adopt(x, slot)
        origin = ", ".join(node.origins)
        self._host_calls.append(
            HostCall(
                node.name, node.attributes, _ports(node.operands), _ports(node.outputs), origin
            )
        )
