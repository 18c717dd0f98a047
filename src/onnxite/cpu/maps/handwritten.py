"""The schedule of a `Kernel`: its statements as written, with their formulas evaluated."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite.cpu.schedule import Schedule
from onnxite.dtypes import float32
from onnxite.graph import nodes
from onnxite.loops import Buffer, Builder, ir
from onnxite.lowering.emitter import Emitter
from onnxite.lowering.operands import Operands
from onnxite.symbolic import Expr, Var, extent_of
from onnxite.target import Target


def _copy(b: Builder, body: Sequence[ir.Stmt], lanes: int) -> None:
    # Memory changes between statements, so each expression is evaluated afresh.
    evaluate = lambda expr: Emitter(b, lanes).values([expr])[0]
    for stmt in body:
        (shell,) = ir.map_statements([ir.emptied(stmt)], evaluate)
        for block in b.reopen(stmt, shell):
            _copy(b, block, lanes)


def handwritten(node: nodes.Handwritten, operands: Operands, target: Target) -> Schedule:
    outputs: list[Buffer] = [operands.buffer(x) for x in node.outputs]
    body = node.map(operands.lower).body

    def emit(b: Builder, begin: Expr, end: Expr, _: Expr) -> None:
        for own, given in zip(node.buffers, outputs, strict=True):
            assert isinstance(own.address, Var)
            b.define(own.address, given.address)
        with b.over(node.task, begin, end):
            _copy(b, body, target.lanes(float32))

    tasks = extent_of(node.task)
    work = tasks * node.work
    return Schedule(tasks, work, work, f"loops as written, for {tasks} task(s)", emit)
