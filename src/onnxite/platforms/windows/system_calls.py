"""What the native runtime asks of Windows, in the loop IR."""

from __future__ import annotations

from onnxite.dtypes import int64
from onnxite.loops import Buffer, Builder
from onnxite.loops.externs import INT, POINTER, SIZE, VOID, Prototype
from onnxite.platforms.interface import SystemCalls
from onnxite.symbolic import Expr, as_index, equal

_SYSTEM = {
    "AcquireSRWLockExclusive": Prototype(VOID, (POINTER,)),
    "CloseHandle": Prototype(INT, (POINTER,)),
    "CreateThread": Prototype(POINTER, (POINTER, SIZE, POINTER, POINTER, INT, POINTER)),
    "GetCurrentProcessId": Prototype(INT, ()),
    "QueryPerformanceCounter": Prototype(INT, (POINTER,)),
    "QueryPerformanceFrequency": Prototype(INT, (POINTER,)),
    "ReleaseSRWLockExclusive": Prototype(VOID, (POINTER,)),
    "SleepConditionVariableSRW": Prototype(INT, (POINTER, POINTER, INT, INT)),
    "SwitchToThread": Prototype(INT, ()),
    "SystemFunction036": Prototype(INT, (POINTER, INT)),  # RtlGenRandom; its result is one byte
    "WaitForSingleObject": Prototype(INT, (POINTER, INT)),
    "WakeConditionVariable": Prototype(VOID, (POINTER,)),
    "_aligned_free": Prototype(VOID, (POINTER,)),
    "_aligned_malloc": Prototype(POINTER, (SIZE, SIZE)),
}

_STACK_BYTES = 8 << 20
_STACK_SIZE_PARAM_IS_A_RESERVATION = 0x10000
_INFINITE = -1
_SECOND = 10**9


def _start_thread(b: Builder, handle: Expr, function: Expr, argument: Expr) -> None:
    flags = _STACK_SIZE_PARAM_IS_A_RESERVATION
    thread = b.call("CreateThread", 0, _STACK_BYTES, function, argument, flags, 0)
    b.store(Buffer(handle, int64), 0, thread)
    b.return_if(~equal(thread, 0), 1)


def _join_thread(b: Builder, thread: Expr) -> None:
    b.call("WaitForSingleObject", thread, _INFINITE)
    b.call("CloseHandle", thread)


def _nothing_with(b: Builder, _: Expr) -> None:
    """A thread starts with the process's affinity, and there is no fork."""


def _yield_core(b: Builder) -> None:
    b.call("SwitchToThread")


def _lock(b: Builder, mutex: Expr) -> None:
    b.call("AcquireSRWLockExclusive", mutex)


def _unlock(b: Builder, mutex: Expr) -> None:
    b.call("ReleaseSRWLockExclusive", mutex)


def _await_notice(b: Builder, condition: Expr, mutex: Expr) -> None:
    b.call("SleepConditionVariableSRW", condition, mutex, _INFINITE, 0)


def _notify(b: Builder, condition: Expr) -> None:
    b.call("WakeConditionVariable", condition)


def _allocate(b: Builder, size: Expr, alignment: Expr, _stays: Expr) -> None:
    b.return_if(True, b.call("_aligned_malloc", size, alignment))


def _deallocate(b: Builder, block: Expr, _size: Expr) -> None:
    b.call("_aligned_free", block)


def _clock_ns(b: Builder) -> None:
    readings = b.stack(int64, 2)
    b.call("QueryPerformanceCounter", readings.address)
    b.call("QueryPerformanceFrequency", readings.address_of(1))
    ticks, rate = (b.let(as_index(readings[i])) for i in range(2))
    b.return_if(True, b.let(ticks // rate) * _SECOND + b.let(b.let(ticks % rate) * _SECOND) // rate)


def _fill_random(b: Builder, address: Expr, size: Expr) -> None:
    b.return_if(~equal(b.call("SystemFunction036", address, size) % 256, 0), 1)


def _process_id(b: Builder) -> None:
    b.return_if(True, b.call("GetCurrentProcessId"))


def _request_matrices(b: Builder) -> None:
    """Windows gives a thread the registers that XCR0 lists when it first uses them."""
    b.return_if(True, 1)


CALLS = SystemCalls(
    externs=_SYSTEM,
    start_thread=_start_thread,
    join_thread=_join_thread,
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
    process_id=_process_id,
    request_matrices=_request_matrices,
)
