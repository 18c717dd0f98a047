"""What every part of a model's entry is written with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxite.dtypes import float32
from onnxite.graph import Graph
from onnxite.loops import Builder, parameter
from onnxite.lowering.emitter import Emitter
from onnxite.lowering.kernel import KernelWriter
from onnxite.lowering.launches import Launches, Order
from onnxite.lowering.operands import Operands
from onnxite.lowering.records import words
from onnxite.lowering.storage import Storage
from onnxite.runtime.abi import Context
from onnxite.runtime.program import CheckInfo
from onnxite.symbolic import TRUE, Dim, Expr, Var, as_index, const


class EntryWriter:
    def __init__(self, graph: Graph, back_end: KernelWriter[Any], order: Order) -> None:
        self.b, self.context = Builder(), parameter("context")
        self.inputs = parameter("inputs")
        self._target, self._costs = back_end.target, back_end.costs
        self.storage = Storage(self.b, self.context, self.inputs, graph, back_end.costs)
        self.launches = Launches(self.b, self.context, self.storage, graph, back_end, order)
        self.checks: list[CheckInfo] = []

    def scalar(self, value: Dim) -> Expr:
        """A formula, evaluated here in the entry."""
        b, operands = self.b, Operands(self.storage.views, self._target)
        lowered = operands.lower(value if isinstance(value, Expr) else as_index(value))
        if not lowered.reads:
            return lowered
        result = b.variable(const(0, lowered.dtype), "value")
        with b.block():
            for x, buffer in operands.buffers.items():
                assert isinstance(buffer.address, Var)
                b.define(buffer.address, self.storage.address(x))
            emitter = Emitter(b, self._target.lanes(float32), self._costs)
            b.assign(result, emitter.values([lowered])[0])
        return b.let(result)

    def fail_unless(self, holds: Expr, kind: str, message: str, values: Sequence[Expr]) -> None:
        if holds is TRUE:
            return
        self.checks.append(CheckInfo(kind, message))
        with self.b.when(~holds):
            for position, value in enumerate(values):
                self.b.store(words(self.context), Context.VALUES + position, self.scalar(value))
            self.b.return_if(True, len(self.checks))
