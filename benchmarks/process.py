"""An engine in a process of its own, stopped whenever it is not its turn."""

import multiprocessing
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

import psutil

PATIENCE_SECONDS = 600
SAMPLING_SECONDS = 0.005


class EngineError(Exception):
    """The engine refused, crashed, hung or gave a wrong answer."""


class EngineProcess:
    def __init__(self, worker: str = "benchmarks.worker") -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # Its own process group: should we be killed, the kernel hangs up on a stopped
            # orphan, where it would otherwise stay for ever.
            self._child = subprocess.Popen(
                [sys.executable, "-m", worker, str(theirs.fileno())],
                cwd=Path(__file__).parent.parent,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=0,
            )
        self.pid = self._child.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        self._child.wait()
        self._connection.close()

    def call(self, method: str, *arguments: object) -> Any:
        """Let the process run for one method of `Worker`."""
        self._send(method, arguments)
        return self._receive()

    def resident_bytes(self, seconds: float) -> int:
        """The most resident memory seen while the model runs for `seconds`."""
        self._send("time", (seconds,))
        deadline = time.monotonic() + PATIENCE_SECONDS
        watched = psutil.Process(self.pid)
        most, done = 0, False
        while not done and time.monotonic() < deadline:
            done = self._connection.poll(SAMPLING_SECONDS)
            most = max(most, watched.memory_info().rss)
        self._receive(patience=0)
        return most

    def _send(self, method: str, arguments: tuple[object, ...]) -> None:
        self._child.send_signal(signal.SIGCONT)
        try:
            self._connection.send((method, arguments))
        except OSError:
            raise self._crash() from None

    def _receive(self, patience: float = PATIENCE_SECONDS) -> Any:
        if not self._connection.poll(patience):
            self._child.kill()
            raise EngineError(f"no answer in {PATIENCE_SECONDS} s")
        try:
            succeeded, value = self._connection.recv()
        except (EOFError, OSError):
            raise self._crash() from None
        self._child.send_signal(signal.SIGSTOP)
        if not succeeded:
            raise EngineError(value)
        return value

    def _crash(self) -> EngineError:
        status = self._child.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return EngineError(f"crashed: {cause}")
