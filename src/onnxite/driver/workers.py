"""Processes that compile pieces of a program, while this one does other things.

A worker is a new interpreter that runs nothing of the user's. So it needs no `__main__` guard, may
serve a daemonic process, and inherits no thread's locks. It ends when its input does.
"""

from __future__ import annotations

import gc
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from onnxite import driver, platforms

_MOST_WORKERS = 7  # the rest of a compile is serial, so more would only take memory
_SIZE_BYTES = 8
_START = """
import gc, sys
gc.disable()
sys.path[:] = sys.argv[2:]
from onnxite.driver import piecework
piecework.work(int(sys.argv[1]))
"""
_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def most_workers() -> int:
    name = os.path.basename(sys.executable or "").lower()
    if getattr(sys, "frozen", False) or not name.startswith("python"):  # a program that embeds it
        return 0
    if (chosen := os.environ.get("ONNXITE_COMPILE_WORKERS", "")).isdecimal():
        return int(chosen)
    here = platforms.find()
    return min(here.resources.default_threads() - 1, _MOST_WORKERS) if here else 0


def _greeting() -> bytes:
    return f"{os.path.realpath(__file__)!a}\n".encode()


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(len(message).to_bytes(_SIZE_BYTES) + message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    size = int.from_bytes(head := pipe.read(_SIZE_BYTES))
    if len(head) < _SIZE_BYTES or len(message := pipe.read(size)) < size:
        raise EOFError
    return message


class Worker:
    """It says that it is ready, and then answers in order. An empty answer means that it failed."""

    def __init__(self) -> None:
        paths = [*(path for path in sys.path if isinstance(path, str)), _PACKAGES]
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-S", "-c", _START, str(driver.IMPORTED), *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            # Ctrl-C is for the parent, which then ends it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        assert process.stdin and process.stdout
        self._requests, self._answers = process.stdin, process.stdout

    def is_ready(self) -> bool:
        """Waits for it to start. It is of no use if it has found another copy of the package."""
        return self._answers.readline() == _greeting()

    def send(self, request: bytes) -> None:
        _send(self._requests, request)

    def receive(self) -> bytes:
        return _receive(self._answers)

    def kill(self) -> int:
        """Gives its exit status, which is another if it had ended by itself."""
        self._process.kill()
        return self._process.wait()

    def close(self) -> None:
        for pipe in (self._requests, self._answers):
            with suppress(OSError):
                pipe.close()


def _read_requests(pipe: IO[bytes], put: Callable[[bytes], None]) -> None:
    """Always reading, so that the parent never blocks on a full pipe while an answer waits."""
    with suppress(EOFError):
        while True:
            put(_receive(pipe))
    os._exit(0)


def _last_change() -> int:
    """Of the compiler's code, as this process has found it."""
    ours = (x for name, x in sys.modules.items() if name.startswith(("onnxite", "llvmlite")))
    files = filter(None, (getattr(module, "__file__", None) for module in ours))
    return max(platforms.nearest().files.changed_ns(os.stat(file)) for file in files)


def serve(compiled: Callable[[bytes], bytes], parents_import: int) -> None:
    """It ends at once if the package has been upgraded under its parent."""
    if _last_change() >= parents_import:
        return
    answers, requests = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[bytes]()
    os.dup2(2, 1)  # whatever a library prints is no answer
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a DLL that loads would wait for it
    threading.Thread(target=_read_requests, args=(pipe, requests.put), daemon=True).start()
    gc.freeze()
    answers.write(_greeting())
    answers.flush()
    while True:
        try:
            answer = compiled(requests.get())
        except Exception:  # the parent does it again, and so raises the error itself
            answer = b""
        _send(answers, answer)
        gc.collect(0)
