"""Calls in processes of their own, so that a crash or a hang is a result like any other."""

from __future__ import annotations

import ctypes
import faulthandler
import gc
import os
import resource
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

_M_PERTURB = -6  # of glibc's mallopt
_PR_SET_PDEATHSIG = 1


class Death(NamedTuple):
    how: str
    stage: str  # the last that the call announced


Announce = Callable[[str], None]


class Worker:
    """Calls `function(task, announce)` on one task at a time."""

    def __init__(self, function: Callable[[Any, Announce], Any], seconds: float) -> None:
        self._seconds, self.is_alive = seconds, True
        self.connection, other = Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _serve(function, other)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        other.close()

    def start(self, task: Any) -> None:
        self.task, self._stage, self.deadline = task, "", time.monotonic() + self._seconds
        self.connection.send(task)

    def poll(self) -> list[Any]:
        """The result, if it has come."""
        try:
            while self.connection.poll():
                is_result, content = self.connection.recv()
                if is_result:
                    return [content]
                self._stage = content
        except (EOFError, OSError):
            code = os.waitstatus_to_exitcode(self.close())
            how = signal.Signals(-code).name if code < 0 else f"exit {code}"
            return [Death(f"crash ({how})", self._stage)]
        if time.monotonic() < self.deadline:
            return []
        self.close()
        return [Death("hang", self._stage)]

    def close(self) -> int:
        self.is_alive = False
        os.kill(self._pid, signal.SIGKILL)
        self.connection.close()
        return os.waitpid(self._pid, 0)[1]


def _serve(function: Callable[[Any, Announce], Any], connection: Connection) -> None:
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    libc.mallopt(_M_PERTURB, 0x81)  # new memory reads as huge numbers, never as zeros
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.freeze()
    gc.set_threshold(20_000)
    while True:
        result = function(connection.recv(), lambda stage: connection.send((False, stage)))
        connection.send((True, result))


def each(
    function: Callable[[Any, Announce], Any], tasks: Iterable[Any], jobs: int, seconds: float
) -> Iterator[tuple[Any, Any]]:
    """Each task with its result, or with a `Death` if it crashed or took over `seconds`."""
    pending, busy, idle = iter(tasks), [], []
    try:
        while True:
            while len(busy) < jobs and (task := next(pending, None)) is not None:
                busy.append(idle.pop() if idle else Worker(function, seconds))
                busy[-1].start(task)
            if not busy:
                return
            soonest = min(worker.deadline for worker in busy)
            wait([worker.connection for worker in busy], max(soonest - time.monotonic(), 0))
            for worker in list(busy):
                for result in worker.poll():
                    busy.remove(worker)
                    idle += [worker] * worker.is_alive
                    yield worker.task, result
    finally:
        for worker in (*busy, *idle):
            worker.close()


def isolated(function: Callable[[Announce], Any], seconds: float) -> Any:
    ((_, result),) = each(lambda _, announce: function(announce), [0], 1, seconds)
    return result
