"""What the native runtime asks of Linux, in the loop IR."""

from __future__ import annotations

from onnxite.dtypes import int64
from onnxite.loops import Builder
from onnxite.loops.externs import INT, POINTER, SIZE, Prototype
from onnxite.platforms.interface import SystemCalls
from onnxite.symbolic import Expr, as_index, equal, select

_LONG = _THREAD = SIZE  # `long` and `pthread_t` are as wide as a pointer
_LIBC = {
    "__register_atfork": Prototype(INT, (POINTER, POINTER, POINTER, POINTER)),
    "clock_gettime": Prototype(INT, (INT, POINTER)),
    "getpid": Prototype(INT, ()),
    "madvise": Prototype(INT, (POINTER, SIZE, INT)),
    "posix_memalign": Prototype(INT, (POINTER, SIZE, SIZE)),
    "pthread_attr_destroy": Prototype(INT, (POINTER,)),
    "pthread_attr_init": Prototype(INT, (POINTER,)),
    "pthread_attr_setstacksize": Prototype(INT, (POINTER, SIZE)),
    "pthread_cond_signal": Prototype(INT, (POINTER,)),
    "pthread_cond_wait": Prototype(INT, (POINTER, POINTER)),
    "pthread_create": Prototype(INT, (POINTER, POINTER, POINTER, POINTER)),
    "pthread_getaffinity_np": Prototype(INT, (_THREAD, SIZE, POINTER)),
    "pthread_join": Prototype(INT, (_THREAD, POINTER)),
    "pthread_mutex_lock": Prototype(INT, (POINTER,)),
    "pthread_mutex_unlock": Prototype(INT, (POINTER,)),
    "pthread_setaffinity_np": Prototype(INT, (_THREAD, SIZE, POINTER)),
    "pthread_sigmask": Prototype(INT, (INT, POINTER, POINTER)),
    "sched_getaffinity": Prototype(INT, (INT, SIZE, POINTER)),
    "sched_yield": Prototype(INT, ()),
    "sigdelset": Prototype(INT, (POINTER, INT)),
    "sigfillset": Prototype(INT, (POINTER,)),
    "syscall": Prototype(_LONG, (_LONG,), variadic=_LONG),
}

_STACK_BYTES = 8 << 20
_OPAQUE_WORDS = 16  # room for a `pthread_attr_t` or a `sigset_t`
_SIG_SETMASK = 2
_FAULTS = (4, 5, 7, 8, 11, 31)  # SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV, SIGSYS: a thread's own
_AFFINITY_WORDS = 128  # 8,192 CPUs, the most that Linux is built for
_HUGE_PAGE = 2 << 20
_MADV_DONTNEED, _MADV_HUGEPAGE = 4, 14
_CLOCK_MONOTONIC = 1
_GETRANDOM = {"x86_64": 318, "aarch64": 278}  # by number, since glibc before 2.25 has no wrapper
_GRND_NONBLOCK = 1
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def _start_thread(b: Builder, handle: Expr, function: Expr, argument: Expr) -> None:
    """It is born with the process's signals blocked, so that they go to the program's threads."""
    attributes, blocked, callers = (b.stack(int64, _OPAQUE_WORDS).address for _ in range(3))
    b.call("pthread_attr_init", attributes)
    b.call("pthread_attr_setstacksize", attributes, _STACK_BYTES)
    b.call("sigfillset", blocked)
    for fault in _FAULTS:
        b.call("sigdelset", blocked, fault)
    b.call("pthread_sigmask", _SIG_SETMASK, blocked, callers)
    error = b.call("pthread_create", handle, attributes, function, argument)
    b.call("pthread_sigmask", _SIG_SETMASK, callers, 0)
    b.call("pthread_attr_destroy", attributes)
    b.return_if(equal(error, 0), 1)


def _join_thread(b: Builder, thread: Expr) -> None:
    b.call("pthread_join", thread, 0)


def _widen_affinity(b: Builder, thread: Expr) -> None:
    """Let a worker also run wherever its caller or the main thread may.

    The main thread's mask is the process's, which `taskset` sets. So a pinned caller does not pin
    the workers, and they never run where none of the program's threads could.
    """
    size = _AFFINITY_WORDS * int64.itemsize
    own, other = (b.stack(int64, _AFFINITY_WORDS) for _ in range(2))
    b.return_if(~equal(b.call("pthread_getaffinity_np", thread, size, own.address), 0), 0)
    gained = b.variable(0, "gained")
    for task in (0, b.call("getpid")):
        failed = b.call("sched_getaffinity", task, size, other.address)
        with b.when(equal(failed, 0)), b.loop(_AFFINITY_WORDS) as i:
            b.assign(gained, gained | (other[i] & ~own[i]))
            b.store(own, i, own[i] | other[i])
    with b.when(~equal(gained, 0)):
        b.call("pthread_setaffinity_np", thread, size, own.address)


def _yield_core(b: Builder) -> None:
    b.call("sched_yield")


def _call_after_fork(b: Builder, function: Expr) -> None:
    b.call("__register_atfork", 0, 0, function, 0)


# All zeros is how glibc and musl both initialise a mutex and a condition.


def _lock(b: Builder, mutex: Expr) -> None:
    b.call("pthread_mutex_lock", mutex)


def _unlock(b: Builder, mutex: Expr) -> None:
    b.call("pthread_mutex_unlock", mutex)


def _await_notice(b: Builder, condition: Expr, mutex: Expr) -> None:
    b.call("pthread_cond_wait", condition, mutex)


def _notify(b: Builder, condition: Expr) -> None:
    b.call("pthread_cond_signal", condition)


def _allocate(b: Builder, size: Expr, alignment: Expr, stays: Expr) -> None:
    """glibc maps a block that is aligned to a huge page afresh each time, and reuses any other."""
    block, is_huge = b.stack(int64, 1), size >= _HUGE_PAGE
    alignment = select(is_huge & (stays > 0), _HUGE_PAGE, alignment)
    b.return_if(~equal(b.call("posix_memalign", block.address, alignment, size), 0), 0)
    skipped = b.let(-as_index(block[0]) % _HUGE_PAGE)
    with b.when(size - skipped >= _HUGE_PAGE):
        b.call("madvise", as_index(block[0]) + skipped, size - skipped, _MADV_HUGEPAGE)
    b.return_if(True, block[0])


def _deallocate(b: Builder, block: Expr, size: Expr) -> None:
    skipped = b.let(-block % _HUGE_PAGE)
    whole = b.let((size - skipped) // _HUGE_PAGE * _HUGE_PAGE)
    with b.when(whole > 0):  # `free` alone may leave the pages resident
        b.call("madvise", block + skipped, whole, _MADV_DONTNEED)
    b.call("free", block)


def _clock_ns(b: Builder) -> None:
    time = b.stack(int64, 2)
    b.call("clock_gettime", _CLOCK_MONOTONIC, time.address)
    b.return_if(True, time[0] * 10**9 + time[1])


def _process_id(b: Builder) -> None:
    b.return_if(True, b.call("getpid"))


def for_arch(arch: str) -> SystemCalls:
    def fill_random(b: Builder, address: Expr, size: Expr) -> None:
        got = b.call("syscall", _GETRANDOM[arch], address, size, _GRND_NONBLOCK)
        b.return_if(equal(got, size), 1)

    def request_matrices(b: Builder) -> None:
        if arch == "x86_64":
            error = b.call("syscall", _ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA)
            b.return_if(equal(error, 0), 1)

    return SystemCalls(
        externs=_LIBC,
        start_thread=_start_thread,
        join_thread=_join_thread,
        widen_affinity=_widen_affinity,
        yield_core=_yield_core,
        call_after_fork=_call_after_fork,
        lock=_lock,
        unlock=_unlock,
        await_notice=_await_notice,
        notify=_notify,
        allocate=_allocate,
        deallocate=_deallocate,
        clock_ns=_clock_ns,
        fill_random=fill_random,
        process_id=_process_id,
        request_matrices=request_matrices,
    )
