"""What the native runtime asks of JavaScript, in the loop IR.

A page's main thread may not sleep, so a mutex is a spin lock. Only workers await a condition.
"""

from __future__ import annotations

from onnxite.loops import Builder
from onnxite.loops.externs import INT, INT64, POINTER, VOID, Prototype
from onnxite.platforms.interface import SystemCalls
from onnxite.symbolic import Expr, equal

IMPORTS = {
    "js_allocate": Prototype(POINTER, (INT64,)),
    "js_check_workers": Prototype(VOID, ()),
    "js_fill_random": Prototype(INT, (POINTER, INT)),
    "js_microseconds": Prototype(INT64, ()),
    "js_notify": Prototype(VOID, (POINTER,)),
    "js_start_thread": Prototype(INT, (POINTER, POINTER)),
    "js_wait": Prototype(VOID, (POINTER, INT)),
}


def _start_thread(b: Builder, _: Expr, function: Expr, argument: Expr) -> None:
    b.return_if(True, b.call("js_start_thread", function, argument))


def _nothing_with(b: Builder, _: Expr) -> None:
    """There is no affinity and no fork, and JavaScript ends the workers itself."""


def _zero(b: Builder) -> None:
    """There are no processes and no matrix registers."""


def _yield_core(b: Builder) -> None:
    """Nothing can yield. This wait would never end if a worker had died, so look for that."""
    b.call("js_check_workers")


def _lock(b: Builder, mutex: Expr) -> None:
    with b.forever():
        b.break_if(equal(b.call("atomic.swap", mutex, 1), 0))


def _unlock(b: Builder, mutex: Expr) -> None:
    b.call("atomic.swap", mutex, 0)


def _await_notice(b: Builder, condition: Expr, mutex: Expr) -> None:
    """A condition counts its notices, so one that comes before the sleep is not lost."""
    seen = b.call("atomic.load", condition)
    b.call("unlock", mutex)
    b.call("js_wait", condition, seen)
    b.call("lock", mutex)


def _notify(b: Builder, condition: Expr) -> None:
    b.call("atomic.add", condition, 1)
    b.call("js_notify", condition)


def _allocate(b: Builder, size: Expr, _alignment: Expr, _stays: Expr) -> None:
    """Every block has the runtime's alignment."""
    b.return_if(True, b.call("js_allocate", size))


def _deallocate(b: Builder, block: Expr, _: Expr) -> None:
    b.call("free", block)


def _clock_ns(b: Builder) -> None:
    b.return_if(True, b.call("js_microseconds") * 1000)


def _fill_random(b: Builder, address: Expr, size: Expr) -> None:
    b.return_if(True, b.call("js_fill_random", address, size))


CALLS = SystemCalls(
    externs=IMPORTS,
    start_thread=_start_thread,
    join_thread=_nothing_with,
    widen_affinity=_nothing_with,
    yield_core=_yield_core,
    call_after_fork=_nothing_with,
    lock=_lock,
    unlock=_unlock,
    await_notice=_await_notice,
    notify=_notify,
    allocate=_allocate,
    deallocate=_deallocate,
    clock_ns=_clock_ns,
    fill_random=_fill_random,
    process_id=_zero,
    request_matrices=_zero,
)
