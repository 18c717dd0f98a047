"""An artifact whose weights a thread writes as they are packed, leaving little to wait for."""

from __future__ import annotations

import queue
import threading
import zlib
from contextlib import suppress
from pathlib import Path

from onnxite.dtypes import Array
from onnxite.errors import OnnxiteError
from onnxite.runtime import artifact
from onnxite.runtime.program import HUGE_PAGE, Program

_FEWEST_BYTES = 8 << 20  # at a time: for each part the thread must wait for the GIL


class _DroppedError(Exception):
    pass


class Draft:
    """It takes for granted that all else fits in the one huge page before the weights."""

    def __init__(self, path: Path) -> None:
        self._path, self._sent, self._is_written = path, 0, False
        self._parts = queue.SimpleQueue["Array | Program | None"]()
        self._thread = threading.Thread(target=self._write, daemon=True)

    def extend(self, weights: Array, filled: int) -> None:
        """So many bytes of the weights are final."""
        if filled - self._sent >= _FEWEST_BYTES:
            if not self._sent:
                with suppress(RuntimeError):  # the process may start no more threads
                    self._thread.start()
            self._parts.put(weights[self._sent : filled])
            self._sent = filled

    def finish(self, program: Program) -> bool:
        """Says whether the artifact is now in its place."""
        self._parts.put(program.weights[self._sent :])
        self._end(program)
        return self._is_written

    def drop(self) -> None:
        """Unless it is finished."""
        self._end(None)

    def _end(self, program: Program | None) -> None:
        self._parts.put(program)
        if self._thread.is_alive():
            self._thread.join()

    def _write(self) -> None:
        with suppress(OnnxiteError, _DroppedError):
            with artifact.replacing(self._path, durable=False) as file:
                file.seek(HUGE_PAGE)
                checksum = 0
                while not isinstance(part := self._parts.get(), Program | None):
                    checksum = zlib.crc32(part.data, checksum)
                    file.write(part.data)
                if part is None or len(front := artifact.front(part, checksum)) != HUGE_PAGE:
                    raise _DroppedError
                file.seek(0)
                file.write(front)
            self._is_written = True
