"""What surrounds a compile, so that it does not depend on the thread that asks for it.

One runs at a time in a process: expressions are interned in shared tables, and LLVM's target
machines are not thread-safe. Little is lost, since a compile holds the GIL or llvmlite's lock
throughout. A fork waits for the compile under way, so that no child inherits those tables, or a
module, half made.

It runs in the default floating-point mode, since what it folds is stored. And it needs more stack
than some threads have: BLAS and LLVM both overflow 64 kB.
"""

from __future__ import annotations

import contextvars
import ctypes
import logging  # noqa: F401 (see below)
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")

_STACK_BYTES = 8 << 20  # as a main thread has
_Opaque = ctypes.c_int64 * 16  # room for a `fenv_t` or a `pthread_attr_t`
_FE_DFL_ENV = ctypes.c_void_p(-1)


@cache
def _libc() -> ctypes.CDLL | None:
    """With libm. Where there is none, a model is refused later."""
    with suppress(OSError):
        return ctypes.CDLL("libm.so.6") if sys.platform == "linux" else None
    return None


@contextmanager
def default_float_mode() -> Iterator[None]:
    """Round to nearest, keep denormals and trap on nothing. A new thread inherits this."""
    with ExitStack() as undo:
        if libc := _libc():
            libc.fegetenv(callers := _Opaque())
            undo.callback(libc.fesetenv, callers)
            libc.fesetenv(_FE_DFL_ENV)
        yield


def _has_small_stack() -> bool:
    attributes, size, thread = _Opaque(), ctypes.c_size_t(), ctypes.c_ulong(threading.get_ident())
    process = _libc() and ctypes.CDLL(None)
    if not process or process.pthread_getattr_np(thread, attributes):
        return False
    process.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    process.pthread_attr_destroy(attributes)
    return size.value < _STACK_BYTES // 2


@contextmanager
def meanwhile(work: Callable[[], _Result]) -> Iterator[list[_Result]]:
    """Within a compile, run `work` on a thread during the block. The list then holds its result.

    An executor would not do: it takes a lock that a fork holds while waiting for this compile, and
    it refuses work once the main thread has ended.
    """
    results: list[_Result] = []
    errors: list[BaseException] = []

    def attempt() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(attempt,))
    programs_choice = threading.stack_size(_STACK_BYTES)
    try:
        with suppress(RuntimeError):  # the process may start no more threads
            thread.start()
    finally:
        threading.stack_size(programs_choice)
    try:
        yield results
    finally:
        if thread.is_alive():
            thread.join()
    if errors:
        raise errors.pop()
    if not results:
        results.append(work())


class _Compiling:
    """Surrounds every compile, and may nest."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._exits: list[ExitStack] = []
        self._deputy: int | None = None  # a thread that works for the holder, while that waits

    def acquire(self) -> None:
        if threading.get_ident() != self._deputy:
            self._lock.acquire()

    def release(self) -> None:
        if threading.get_ident() != self._deputy:
            self._lock.release()

    def __enter__(self) -> None:
        with ExitStack() as undo:
            self.acquire()
            undo.callback(self.release)
            undo.enter_context(default_float_mode())
            self._exits.append(undo.pop_all())

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()

    def run(self, work: Callable[[], _Result]) -> _Result:
        """`work()` as a compile, on another thread if this one has little stack."""

        def as_deputy() -> _Result:
            before, self._deputy = self._deputy, threading.get_ident()
            try:
                return work()
            finally:
                self._deputy = before

        with self:
            if not _has_small_stack():
                return work()
            with meanwhile(as_deputy) as results:
                pass
            return results[0]


compiling = _Compiling()

# Handlers run newest first, so `logging` is imported above: a fork must not hold its lock while it
# waits for a compile that may log.
if hasattr(os, "register_at_fork"):  # Windows has none, and is refused when a model is compiled
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )
