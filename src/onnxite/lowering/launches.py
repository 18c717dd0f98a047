"""The entry's calls of kernels. Each is ordered once, however many nodes it serves."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from onnxite.graph import Graph, Tensor, nodes
from onnxite.graph.primitives import axes_of
from onnxite.loops import Builder
from onnxite.lowering.kernel import Kernel, KernelWriter
from onnxite.lowering.operands import Operands
from onnxite.lowering.storage import Storage
from onnxite.runtime.abi import Status
from onnxite.runtime.program import KernelInfo
from onnxite.symbolic import Dim, Expr, Var, as_index, equal, substitute
from onnxite.symbolic.shapes import sum_of

Order: TypeAlias = Callable[[Kernel[Any], tuple[Var, ...]], None]  # with the symbols that it takes


_STAND_IN = re.compile(r"⟨\d+⟩")


def hide_names(symbols: Sequence[Var]) -> None:
    """Those of a copy of a kernel, which will serve calls that have other symbols."""
    for position, symbol in enumerate(symbols):
        if not symbol.standard:
            symbol.name = f"⟨{position}⟩"


class KernelFacts(NamedTuple):
    """What is known once it has been scheduled."""

    note: str
    symbols: tuple[Var, ...]
    flops: Dim
    density: int


def _symbols(graph: Graph) -> set[Var]:
    """The variables that the entry defines."""
    every = [*graph.body.walk()]
    loops = [node for node in every if isinstance(node, nodes.Loop)]
    given = (*graph.fed, *[state.given for state in graph.states])
    found = {dim for x in given for dim in x.shape if isinstance(dim, Var)}
    return found.union([nodes.MAX_MEMORY], [x.counter for x in loops], *[x.binds for x in every])


class Launches:
    def __init__(
        self,
        b: Builder,
        context: Expr,
        storage: Storage,
        graph: Graph,
        back_end: KernelWriter[Any],
        order: Order,
    ) -> None:
        self._b, self._context, self._storage, self._back_end = b, context, storage, back_end
        self._order, self._symbols = order, _symbols(graph)
        self.names: dict[str, None] = {}
        self._calls: list[tuple[KernelInfo, tuple[Var, ...]]] = []  # with their symbols

    def launch(self, node: nodes.Node, reported: nodes.Node | None = None) -> None:
        """A profile names the `reported` node, which is by default the node itself."""
        b, storage, target = self._b, self._storage, self._back_end.target
        operands, reported = Operands(storage.views, target), reported or node
        formula = self._back_end.formula_of(node, operands)
        traffic = operands.traffic(node.outputs)
        kernel = Kernel(formula, tuple(operands.buffers.values()), target, traffic)
        symbols = tuple(v for v in kernel.canonical.parts if v in self._symbols)
        if kernel.name not in self.names:
            self.names[kernel.name] = None
            self._order(kernel, symbols)
        fixed = self._context, len(self._calls), storage.slots.scratch
        status = b.call(kernel.name, *fixed, *map(storage.address, operands.buffers), *symbols)
        b.return_if(~equal(status, Status.OK), status)
        result = ", ".join(x.type for x in reported.outputs)
        self._calls.append((KernelInfo(kernel.name, "", reported.origins, result), symbols))

    def copy(self, source: Tensor, into: Tensor, reported: nodes.Node) -> None:
        if 0 not in source.shape:
            axes = axes_of(source.shape)
            self.launch(nodes.Compute(outputs=(into,), axes=axes, body=source[axes]), reported)

    def calls(self, facts: Mapping[str, KernelFacts]) -> tuple[KernelInfo, ...]:
        @cache
        def note(name: str, symbols: tuple[Var, ...]) -> str:
            names = {own.name: v.name for own, v in zip(facts[name].symbols, symbols, strict=True)}
            return _STAND_IN.sub(lambda match: names[match[0]], facts[name].note)

        return tuple(
            x._replace(schedule=note(x.function, symbols), density=facts[x.function].density)
            for x, symbols in self._calls
        )

    def flops(self, facts: Mapping[str, KernelFacts]) -> Expr:
        def of_call(own: KernelFacts, symbols: tuple[Var, ...]) -> Expr:
            return substitute(as_index(own.flops), dict(zip(own.symbols, symbols, strict=True)))

        counts = Counter((call.function, symbols) for call, symbols in self._calls)
        return sum_of(of_call(facts[name], symbols) * n for (name, symbols), n in counts.items())
