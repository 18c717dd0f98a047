"""The schedule of a `Handwritten` node: its statements as written, their formulas evaluated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxite.cpu.description import Cpu
from onnxite.cpu.schedule import Schedule
from onnxite.graph import nodes
from onnxite.loops import Buffer, Builder, ir, lane
from onnxite.lowering.operands import Operands
from onnxite.symbolic import TRUE, Dim, Expr, Var, extent_of, substitute


def _in_vectors(b: Builder, loop: ir.For, cpu: Cpu) -> None:
    lanes, count = cpu.lanes(), loop.stop

    def trips(at: Expr, tail: Expr) -> None:
        known = {loop.var: at}
        for stmt in loop.body:
            emitter = cpu.emitter(b)
            with emitter.scope(tail):
                if isinstance(stmt, ir.Assign):
                    (known[stmt.var],) = emitter.values([substitute(stmt.value, known)])
                    continue
                assert isinstance(stmt, ir.Store) and stmt.mask is TRUE
                place = [substitute(e, known) for e in (stmt.index, stmt.value)]
                index, value = emitter.values(place)
                b.store(stmt.buffer, index, value, tail)

    with b.loop(count // lanes) as vector:
        trips(vector * lanes + lane(lanes), TRUE)
    if count % lanes != 0:
        with b.when(count % lanes > 0):
            rest = count // lanes * lanes + lane(lanes)
            trips(rest, rest < count)


def _copy(b: Builder, body: Sequence[ir.Stmt], cpu: Cpu) -> None:
    # Memory changes between statements, so each expression is evaluated afresh.
    evaluate = lambda expr: cpu.emitter(b).values([expr])[0]
    for stmt in body:
        if isinstance(stmt, ir.For) and stmt.is_independent and stmt.stop.hi > 1:
            _in_vectors(b, stmt, cpu)
            continue
        (shell,) = ir.map_statements([ir.emptied(stmt)], evaluate)
        for block in b.reopen(stmt, shell):
            _copy(b, block, cpu)


@dataclass(frozen=True)
class HandwrittenFormula:
    outputs: tuple[tuple[Buffer, Buffer], ...]  # as the statements name each, and the parameter
    task: Var
    work: Expr
    body: tuple[ir.Stmt, ...]

    @classmethod
    def of(cls, node: nodes.Handwritten, operands: Operands) -> HandwrittenFormula:
        outputs = tuple(zip(node.buffers, map(operands.buffer, node.outputs), strict=True))
        return cls(outputs, node.task, node.work, node.map(operands.lower).body)

    def schedule(self, cpu: Cpu, threads: Dim) -> Schedule:
        def emit(b: Builder, begin: Expr, end: Expr, _: Expr) -> None:
            for own, given in self.outputs:
                assert isinstance(own.address, Var)
                b.define(own.address, given.address)
            with b.over(self.task, begin, end):
                _copy(b, self.body, cpu)

        tasks = extent_of(self.task)
        work = tasks * self.work
        return Schedule(tasks, work, work, f"loops as written, for {tasks} task(s)", emit)
