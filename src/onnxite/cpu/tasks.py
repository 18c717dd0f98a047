"""A kernel's code: a task that runs some of its units, and a launcher that shares those out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxite.cpu.description import Cpu
from onnxite.cpu.native.pool import MAX_THREADS
from onnxite.cpu.schedule import COMMON, HAS_MATRICES, THREADS, Routine, Schedule, TaskBuilder
from onnxite.dtypes import int64
from onnxite.loops import Builder, Function, address_of, parameter
from onnxite.loops.ir import MOST_STACK, Allocate, Stmt, free_variables, stack_bytes
from onnxite.lowering.kernel import Kernel
from onnxite.lowering.records import call_runtime, field
from onnxite.runtime.abi import Context, Status, Table
from onnxite.symbolic import INT_MAX, Dim, Expr, Var, as_index, equal, minimum


class Task(NamedTuple):
    """`function(closure, begin, end, thread)`, which depends on its kernel alone."""

    function: Function
    routines: tuple[Routine, ...]
    schedule: Schedule
    captured: list[Var]  # what the closure holds
    scratch: Var  # the one of those that is the address of all threads' scratch memory
    scratch_each: Dim  # bytes


def _off_stack(b: Builder, body: Sequence[Stmt], room: Expr) -> Expr:
    """Copy the statements, with what they allocate laid out from `room` on. Gives its end."""
    for stmt in body:
        if isinstance(stmt, Allocate):
            b.define(stmt.address, room)
            room += stmt.padded_size
        else:
            for block in b.reopen(stmt):
                room = _off_stack(b, block, room)
    return room


def task_of(name: str, schedule: Schedule) -> Task:
    scratch, closure = parameter("scratch"), parameter("closure")
    begin, end, thread = (Var(name, bounds=(0, INT_MAX)) for name in ("begin", "end", "thread"))
    params = closure, begin, end, thread
    b, each = TaskBuilder(), schedule.scratch
    own = b.let(scratch + thread * each, "scratch") if each != 0 else as_index(0)
    schedule.emit(b, begin, end, own)
    body = b.body
    if (allocated := stack_bytes(body)) > MOST_STACK:
        moved = Builder()
        _off_stack(moved, body, moved.let(scratch + THREADS * each + thread * allocated))
        body, each = moved.body, each + allocated
    prologue, captured = Builder(), [v for v in free_variables(body) if v not in params]
    for position, var in enumerate(captured):
        prologue.define(var, field(closure, position))
    function = Function(name, params, prologue.body + body, note=schedule.note)
    return Task(function, tuple(b.routines.values()), schedule, captured, scratch, each)


def _is_brief(schedule: Schedule, cpu: Cpu) -> Expr:
    """Such a kernel is not shared among threads, nor stopped."""
    return as_index(schedule.cycles) < cpu.costs.worth_sharing


def launcher_of(
    kernel: Kernel[object], name: str, symbols: Sequence[Var], task: Task, cpu: Cpu
) -> Function:
    """The function that `lowering.kernel.KernelCode` describes."""
    b, schedule = Builder(), task.schedule
    context, number, slot = map(parameter, ("context", "number", "slot"))
    b.define(THREADS, minimum(field(context, Context.THREADS), MAX_THREADS))
    b.return_if(as_index(schedule.units) <= 0, Status.OK)
    profiled, started = field(context, Context.PROFILE) > 0, b.variable(0, "started")
    with b.when(profiled):
        b.assign(started, call_runtime(b, context, Table.CLOCK))
    if task.scratch_each != 0:
        wanted = (slot, THREADS * task.scratch_each + schedule.common, 0)
        b.define(task.scratch, call_runtime(b, context, Table.RESERVE, context, *wanted))
        b.return_if(equal(task.scratch, 0), Status.OUT_OF_MEMORY)
    if COMMON in task.captured:
        b.define(COMMON, task.scratch + THREADS * task.scratch_each)
        b.call("memset", COMMON, 0, schedule.cleared)
    if HAS_MATRICES in task.captured:
        b.define(HAS_MATRICES, call_runtime(b, context, Table.ALLOW_MATRICES))
    closure = b.stack(int64, len(task.captured), "closure")
    for position, var in enumerate(task.captured):
        b.store(closure, position, var)
    with b.when(_is_brief(schedule, cpu)):
        b.call(task.function.name, closure.address, 0, schedule.units, 0)
    with b.otherwise():
        shared = (address_of(task.function.name), closure.address, schedule.units)
        status = call_runtime(b, context, Table.PARALLEL, context, *shared, schedule.cycles)
        b.return_if(~equal(status, Status.OK), status)
    with b.when(profiled):
        figures = (number, started, schedule.flops, kernel.traffic)
        call_runtime(b, context, Table.RECORD, context, *figures)

    addresses = [x.address for x in kernel.buffers if isinstance(x.address, Var)]
    return Function(name, (context, number, slot, *addresses, *symbols), b.body, exported=True)
