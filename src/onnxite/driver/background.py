"""A second thread within a compile."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

_Result = TypeVar("_Result")

STACK_BYTES = 8 << 20  # as a main thread has


@contextmanager
def in_background(work: Callable[[], _Result]) -> Iterator[list[_Result]]:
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
    programs_choice = threading.stack_size(STACK_BYTES)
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
