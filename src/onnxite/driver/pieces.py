"""The pieces of a program's code: each is found in the cache, or compiled by whoever is free.

A piece's code depends on its request alone, so it is the same whoever compiles it.
"""

from __future__ import annotations

import pickle
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, Self

from onnxite.driver.workers import Worker, most_workers
from onnxite.errors import OnnxiteError

_PIECES_PER_WORKER = 8  # that wait, and so pay for its start
_IN_FLIGHT = 2  # for each worker: its next piece must not wait for this process's lock


class Piece(NamedTuple):
    code: bytes
    needs: dict[str, bytes]  # the requests for the routines that it calls, by name
    facts: bytes  # a pickle, which only the compiling thread may open, since it holds expressions


class Store(Protocol):
    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, answer: bytes) -> None: ...


def request(kind: str, *arguments: Any) -> bytes:
    """For the function of that name in `piecework`."""
    return pickle.dumps((kind, arguments), pickle.HIGHEST_PROTOCOL)


class Pieces:
    def __init__(self, store: Store | None = None) -> None:
        self._store, self._changed = store, threading.Condition()
        self._requests: dict[str, bytes] = {}  # of those that are not done, the oldest first
        self._waiting: deque[str] = deque()  # those that nobody has taken
        self._unstarted: list[str] = []  # those that a worker holds, and has not come to
        self._done: dict[str, Piece] = {}
        self._workers: list[tuple[Worker, threading.Thread]] = []
        self._room, self._is_over = most_workers(), False
        self._failure: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
        for worker, _ in self._workers:
            worker.kill()
        for worker, feeder in self._workers:
            feeder.join()
            worker.close()

    def hire(self) -> None:
        """Start one more worker, if there may be one. A compile can do without."""
        if len(self._workers) >= self._room:
            return
        worker = None
        try:
            worker = Worker()
            feeder = threading.Thread(target=self._feed, args=(worker,), daemon=True)
            feeder.start()
            self._workers.append((worker, feeder))
        except (OSError, RuntimeError):
            self._room = 0
            if worker:
                worker.kill()
                worker.close()

    def add(self, name: str, make_request: Callable[[], bytes]) -> None:
        """The name says all that the piece is."""
        with self._changed:
            self._add(name, make_request)
        if len(self._waiting) >= _PIECES_PER_WORKER * (len(self._workers) + 1):
            self.hire()

    def finish(self, compiled: Callable[[bytes], bytes]) -> dict[str, Piece]:
        """All that were added, and all that those need. `compiled` answers a request here."""
        while name := self._own_turn():
            if (text := self._requests.get(name)) is not None:
                self._note(name, compiled(text))
        return self._done

    def _add(self, name: str, make_request: Callable[[], bytes]) -> None:
        if name in self._done or name in self._requests:
            return
        if answer := self._store and self._store.read(name):
            self._take_in(name, answer)
        else:
            self._requests[name] = make_request()
            self._waiting.append(name)
            self._changed.notify_all()

    def _take_in(self, name: str, answer: bytes) -> None:
        piece = self._done[name] = Piece(*pickle.loads(answer))
        for routine, text in piece.needs.items():
            self._add(routine, text.__bytes__)

    def _note(self, name: str, answer: bytes) -> None:
        with self._changed:
            is_new = self._requests.pop(name, None) is not None
            if is_new:
                self._take_in(name, answer)
            self._changed.notify_all()
        if is_new and self._store:
            self._store.write(name, answer)

    def _own_turn(self) -> str | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._failure or self._waiting or self._unstarted or not self._requests
            )
            if self._failure:
                raise OnnxiteError(self._failure)
            if self._waiting:
                return self._waiting.popleft()
            return self._unstarted.pop() if self._unstarted else None

    def _feed(self, worker: Worker) -> None:
        held: deque[str] = deque()
        with suppress(Exception):  # whatever it is, the compile must not wait for what is held
            if not worker.is_ready():
                return
            while (batch := self._workers_turn(held)) is not None:
                for text in batch:
                    worker.send(text)
                answer, name = worker.receive(), held[0]
                if answer:
                    self._note(name, answer)
                with self._changed:
                    if held.popleft() in self._requests:
                        self._unstarted.append(name)
                        self._changed.notify_all()
        if held and not self._is_over:
            with self._changed:
                self._failure = (
                    f"a process that was compiling {held[0]} died with status {worker.kill()}, "
                    "perhaps for lack of memory; ONNXITE_COMPILE_WORKERS=0 compiles without them"
                )
                self._changed.notify_all()

    def _workers_turn(self, held: deque[str]) -> list[bytes] | None:
        """The requests to send, whose names it adds to those `held`. None at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_over or self._waiting or held)
            batch = []
            while self._waiting and len(held) < _IN_FLIGHT:
                held.append(name := self._waiting.popleft())
                self._unstarted.append(name)
                batch.append(self._requests[name])
            if held and held[0] in self._unstarted:
                self._unstarted.remove(held[0])
            return None if self._is_over else batch
