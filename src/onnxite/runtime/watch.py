"""Notice that a file of mapped weights has been written over in place, as `cp` does."""

from __future__ import annotations

import os
import weakref
import zlib

from onnxite.dtypes import Array
from onnxite.errors import ModelError


class Watch:
    """It follows the file, not its name: one that is replaced by renaming keeps its content."""

    def __init__(self, path: str, weights: Array, checksum: int) -> None:
        self._path, self._weights, self._checksum = path, weights, checksum
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = os.fstat(self._descriptor)
        self._size, self._modified = status.st_size, status.st_mtime_ns

    def check(self) -> None:
        status = os.fstat(self._descriptor)
        if status.st_size == self._size and status.st_mtime_ns == self._modified:
            return
        # The size comes first: to read past the end of a shorter file would crash.
        if status.st_size < self._size or zlib.crc32(self._weights.data) != self._checksum:
            raise ModelError(f"{self._path!r} has changed since it was loaded: load it again")
        self._size, self._modified = status.st_size, status.st_mtime_ns
