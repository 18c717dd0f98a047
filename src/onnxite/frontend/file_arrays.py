"""Arrays that stay in their files, and are read a part at a time.

They are not mapped: a mapping's pages would count as the compile's memory, and one whose file is
truncated meanwhile would crash the process.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import ModelError
from onnxite.graph.deferred import Box, Deferred, sizes_of, within

_SHORTEST_GAP = 4096  # bytes; to read through a shorter one costs less than another call


def version_of(found: os.stat_result) -> str:
    return f"{found.st_dev}:{found.st_ino}:{found.st_size}:{found.st_mtime_ns}"


class Place(NamedTuple):
    """Where a tensor's data starts, in one version of a file."""

    tensor: str
    path: bytes
    version: str
    offset: int

    def fill(self, rows: Array, starts: Sequence[int]) -> None:
        """Read each row of bytes from its start."""
        label = repr(os.fsdecode(self.path))
        changed = ModelError(f"{label} changed while it was being compiled")
        try:
            with open(self.path, "rb", buffering=0) as file:
                for row, start in zip(rows, starts, strict=True):
                    file.seek(self.offset + start)
                    while (count := file.readinto(row.data)) != len(row):
                        if not count:
                            raise changed
                        row = row[count:]
                if version_of(os.fstat(file.fileno())) != self.version:
                    raise changed
        except OSError as error:
            raise ModelError(
                f"tensor {self.tensor!r}: {label} cannot be read: {error.strerror}"
            ) from None


class FileArray(Deferred):
    def __init__(self, place: Place, shape: Sequence[int], dtype: Any) -> None:
        super().__init__(shape, dtype, self._read)
        self._place = place

    def _reshaped(self, shape: Sequence[int]) -> Deferred:
        return FileArray(self._place, shape, self.dtype)

    def _read(self, box: Box) -> Array:
        shape, wide = self.shape, list(box)
        steps = [math.prod(shape[d + 1 :]) * self.dtype.itemsize for d in range(len(shape))]
        cut = max(len(shape) - 1, 0)  # each call reads a span of this axis, and all after it
        while cut and (shape[cut] - sizes_of(box)[cut]) * steps[cut] < _SHORTEST_GAP:
            wide[cut] = slice(0, shape[cut])
            cut -= 1
        starts = [box[cut].start * steps[cut] if box else 0]
        for span, step in zip(box[:cut], steps, strict=False):
            starts = [
                n + m for n in starts for m in range(span.start * step, span.stop * step, step)
            ]
        part = np.empty(sizes_of(tuple(wide)), self.dtype)
        self._place.fill(part.reshape(len(starts), -1).view(np.uint8), starts)
        return part[within(box, tuple(wide))] if box else part
