"""What surrounds a compile, so that it does not depend on the thread that asks for it.

One runs at a time in a process: expressions are interned in shared tables, and LLVM's target
machines are not thread-safe. Little is lost, since a compile holds the GIL or llvmlite's lock
throughout. A fork waits for the compile under way, so that no child inherits those tables, or a
module, half made.

It runs in the default floating-point mode, since what it folds is stored. And it needs more stack
than some threads have: BLAS and LLVM both overflow 64 kB.
"""

from __future__ import annotations

import gc
import logging  # noqa: F401 (see below)
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from onnxite import platforms
from onnxite.driver.background import in_background

_Result = TypeVar("_Result")

_OBJECTS_PER_COLLECTION = 1_000_000  # net new ones, of about 150 bytes each
_LEAST_STACK_BYTES = 1_900_000  # Python's own threads on Windows have a little more
_COMPILER = "onnxite.driver.compiler"


@contextmanager
def _collector_at_rest() -> Iterator[None]:
    """A compile makes many objects and few cycles, so the collector would search them in vain."""
    programs_choice = young, *older = gc.get_threshold()
    ours = (young and max(young, _OBJECTS_PER_COLLECTION), *older)  # 0 means never
    gc.set_threshold(*ours)
    is_first = _COMPILER not in sys.modules
    try:
        yield
    finally:
        if is_first and _COMPILER in sys.modules and not gc.get_freeze_count():
            gc.freeze()  # and back, which makes the new modules old with no search
            gc.unfreeze()
        if gc.get_threshold() == ours:
            gc.set_threshold(*programs_choice)


def _forget_algebra() -> None:
    from onnxite.symbolic import memo  # only a compile needs it

    memo.forget()


def _has_small_stack() -> bool:
    size = here.threads.stack_bytes() if (here := platforms.find()) else None
    return size is not None and size < _LEAST_STACK_BYTES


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
            undo.enter_context(platforms.default_float_mode())
            if not self._exits:
                undo.enter_context(_collector_at_rest())
                undo.callback(_forget_algebra)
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
            with in_background(as_deputy) as results:
                pass
            return results[0]


compiling = _Compiling()

# Handlers run newest first, so `logging` is imported above: a fork must not hold its lock while it
# waits for a compile that may log.
if hasattr(os, "register_at_fork"):  # not every system forks
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )
