"""What a kernel's formula gives the task that runs it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from onnxite.cpu.description import Cpu
from onnxite.loops import Builder, Function
from onnxite.symbolic import INT_MAX, Dim, Expr, Var, as_dim, as_index, select

# It may shape units, never arithmetic.
THREADS = Var("threads", bounds=(1, 2**31), estimate=1, standard=True)
# The launcher defines it for a task that mentions it, so no count of units or bytes may use it.
HAS_MATRICES = Var("has_matrices", bounds=(0, 1), estimate=1, standard=True)
# The address of a kernel's `common` memory, which the launcher defines likewise.
COMMON = Var("common", bounds=(0, INT_MAX), standard=True)


class Routine(Protocol):
    """A function that many kernels call. For one target, its name says all that it does."""

    @property
    def name(self) -> str: ...

    def function(self, cpu: Cpu) -> Function: ...


class TaskBuilder(Builder):
    """Notes the routines that its statements call."""

    def __init__(self) -> None:
        super().__init__()
        self.routines: dict[str, Routine] = {}

    def call_routine(self, routine: Routine, *args: Dim) -> Var:
        self.routines[routine.name] = routine
        return self.call(routine.name, *args)


@dataclass(frozen=True)
class Schedule:
    """Work cut into `units` that may run in any order, on any thread, with the same result."""

    units: Dim
    cycles: Dim  # a rough total, which decides whether to wake other threads
    flops: Dim
    note: str
    emit: Callable[[TaskBuilder, Expr, Expr, Expr], None]  # (builder, begin, end, scratch address)
    scratch: Dim = 0  # bytes for each thread
    common: Dim = 0  # bytes for all of them together
    cleared: Dim = 0  # so many of those start as zeros


def either(condition: Expr, then: Schedule, otherwise: Schedule) -> Schedule:
    def emit(b: TaskBuilder, begin: Expr, end: Expr, scratch: Expr) -> None:
        with b.when(condition):
            then.emit(b, begin, end, scratch)
        with b.otherwise():
            otherwise.emit(b, begin, end, scratch)

    return Schedule(
        units=as_index(select(condition, then.units, otherwise.units)),
        cycles=as_index(select(condition, then.cycles, otherwise.cycles)),
        flops=otherwise.flops,
        note=f"{otherwise.note}\nor if {condition}, {then.note}",
        emit=emit,
        scratch=as_dim(select(condition, then.scratch, otherwise.scratch)),
    )


class Formula(Protocol):
    """What a kernel computes, over flat memory. It is plain data, and holds no tensor or node."""

    def schedule(self, cpu: Cpu, threads: Dim) -> Schedule: ...
