"""The one native function of a model: its kernels, sizes, memory, checks, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.loops import Builder, Function, Module, parameter
from onnxite.lowering.boundary import bind_inputs, call_host, ports
from onnxite.lowering.control import LoopWriter, write_if
from onnxite.lowering.kernel import KernelWriter
from onnxite.lowering.launches import KernelFacts, Order
from onnxite.lowering.memory import Weights
from onnxite.lowering.records import call_runtime, enter_float_mode, field, words
from onnxite.lowering.storage import Mortal
from onnxite.lowering.writer import EntryWriter
from onnxite.runtime.abi import ENTRY, Context, Table
from onnxite.runtime.program import KEEPER, HostCall, Plan
from onnxite.symbolic import Expr, find, show


class Lowered(NamedTuple):
    module: Module  # the entry alone
    kernels: Sequence[str]
    plan: Callable[[Mapping[str, KernelFacts]], Plan]
    weights: Weights


class _Nodes:
    """Writes each kind of node."""

    def __init__(self, w: EntryWriter, body: nodes.Region) -> None:
        self._w, self.host_calls = w, list[HostCall]()
        draws = [node for node in body.walk() if isinstance(node, nodes.Draw)]
        self._draws = {node: w.b.variable(0, "draws") for node in draws if node.repeatable}
        if not all(node.repeatable for node in draws):
            call_runtime(w.b, w.context, Table.RESEED, w.context)

    def region(self, region: nodes.Region, slots: Sequence[int], given: Mortal) -> None:
        """Its results end up in `slots`."""
        w = self._w
        for node in w.storage.in_order(region, slots, given):
            match node:
                case nodes.Bind():
                    w.b.define(node.symbol, w.scalar(node.value))
                case nodes.Check():
                    w.fail_unless(w.scalar(node.condition), node.kind, node.message, node.values)
                case nodes.If():
                    write_if(w, node, self.region)
                case nodes.Loop():
                    LoopWriter(w, node).write(self.region)
                case nodes.Host():
                    self.host_calls.append(call_host(w, node, len(self.host_calls)))
                case nodes.Draw():
                    self._draw(node)
                case nodes.Concat():
                    self._concat(node)
                case nodes.Update():
                    w.storage.keeper.grow(node)
                    w.launches.launch(node)
                case _:
                    self._kernel(node)

    def _kernel(self, node: nodes.Node) -> None:
        storage, x = self._w.storage, node.outputs[0]
        if node in storage.views.idle:
            return
        source = storage.views.reshaped(node)
        if source is not None and storage.take_over(x, storage.slot(x), source, ()):
            return
        copied = node.operands if isinstance(node, nodes.Handwritten) else ()
        for source, x in zip(copied, node.outputs, strict=False):
            self._start_as_copy(x, source, node)
        for x in node.outputs:
            storage.allocate(x)
        # An empty tensor has strides of 0, which no schedule expects.
        if any(0 not in x.shape for x in node.outputs):
            self._w.launches.launch(node)

    def _start_as_copy(self, x: Tensor, source: Tensor, node: nodes.Node) -> None:
        storage = self._w.storage
        if storage.views[source].root is storage.views[x].root:
            return
        others = [*node.operands, *[read.tensor for read in find(Read, *node.expressions)]]
        others.remove(source)
        is_alike = storage.views.order(x) == storage.views.order(source)
        if not (is_alike and storage.take_over(x, storage.slot(x), source, others)):
            storage.allocate(x)
            self._w.launches.copy(source, x, node)

    def _concat(self, node: nodes.Concat) -> None:
        storage, (joined,) = self._w.storage, node.outputs
        storage.allocate(joined)
        if 0 in joined.shape:
            return
        positions = accumulate((part.shape[node.axis] for part in node.operands), initial=0)
        parts = list(zip(node.operands, positions, strict=False))
        for part, position in parts[1:] if joined in storage.extensions else parts:
            place = storage.views.place_for(part, joined, node.axis, position)
            if place is not part:
                self._w.launches.copy(part, place, node)

    def _draw(self, node: nodes.Draw) -> None:
        w, (result,) = self._w, node.outputs
        if node.repeatable:
            count: Expr = self._draws[node]
            w.b.assign(self._draws[node], count + 1)
        else:
            count = w.b.let(field(w.context, Context.SEED) + 1, "seed")
            w.b.store(words(w.context), Context.SEED, count)
        w.storage.allocate(result)
        w.b.store(words(w.b.let(w.storage.address(result))), 0, count)


def _commit_states(w: EntryWriter, graph: Graph, renewed: Mapping[Tensor, int]) -> None:
    """Nothing can fail any more. `renewed` has the slots of the results that replace states."""
    keeper, replacements = w.storage.keeper, iter(renewed.items())
    for number, state in enumerate(graph.states):
        if (shape := state.final) is None:
            x, slot = next(replacements)
            keeper.exchange(number, slot)
            shape = x.shape
        keeper.note_shape(number, [*map(w.scalar, shape)])


def lower(graph: Graph, back_end: KernelWriter[Any], order: Order) -> Lowered:
    """`order` hears of each kernel as soon as it is first called."""
    w, shapes = EntryWriter(graph, back_end, order), parameter("shapes")
    body = _Nodes(w, graph.body)
    w.b.define(nodes.MAX_MEMORY, field(w.context, Context.MAX_MEMORY))
    bind_inputs(w, graph)
    renewed = {x: w.storage.slots.acquire(x.size) for x in graph.outputs[len(graph.returned) :]}
    body.region(graph.body, [*range(len(graph.returned)), *renewed.values()], {})
    for position, dim in enumerate(dim for x in graph.returned for dim in x.shape):
        w.b.store(words(shapes), position, w.scalar(dim))
    _commit_states(w, graph, renewed)
    entry = Function(ENTRY, (w.context, w.inputs, shapes), w.b.body, exported=True)
    plan = Plan(
        signature=graph.signature,
        inputs=(*ports(graph.fed), *[KEEPER] * bool(graph.states)),
        outputs=ports(graph.returned),
        states=tuple(state.info for state in graph.states),
        slots=len(w.storage.slots),
        checks=tuple(w.checks),
        host_calls=tuple(body.host_calls),
        strings=graph.strings,
        kernels=(),
        peak_memory=w.storage.slots.peak(),
    )
    launches = w.launches

    def completed(facts: Mapping[str, KernelFacts]) -> Plan:
        return replace(plan, kernels=launches.calls(facts), flops=show(launches.flops(facts)))

    return Lowered(Module([entry]), [*launches.names], completed, w.storage.weights)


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
