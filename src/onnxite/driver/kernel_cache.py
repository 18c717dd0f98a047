"""Compiled pieces on disk, one by one, so that a similar model compiles only what is new."""

from __future__ import annotations

import os
import zlib
from contextlib import suppress
from pathlib import Path

from onnxite.driver.contents import digest_of
from onnxite.errors import OnnxiteError
from onnxite.runtime import artifact

SUFFIX = ".piece"
_CHECKSUM_BYTES = 4


class KernelCache:
    """Trouble with the disk means only that nothing is found."""

    def __init__(self, folder: Path, key: str) -> None:
        """The `key` covers all that decides a piece's code, but for its name."""
        self._folder, self._key = folder, key
        self._new: dict[str, bytes] = {}

    def _path(self, name: str) -> Path:
        return self._folder / f"{digest_of(f'{self._key} {name}'.encode())}{SUFFIX}"

    def read(self, name: str) -> bytes | None:
        with suppress(OSError):
            content = (path := self._path(name)).read_bytes()
            if zlib.crc32(answer := content[_CHECKSUM_BYTES:]) == int.from_bytes(
                content[:_CHECKSUM_BYTES]
            ):
                with suppress(OSError):
                    os.utime(path)  # the least recently used go first
                return answer
        return None

    def write(self, name: str, answer: bytes) -> None:
        self._new[name] = answer

    def flush(self) -> bool:
        """Says whether there was anything new."""
        for name, answer in self._new.items():
            with suppress(OSError, OnnxiteError):
                content = [zlib.crc32(answer).to_bytes(_CHECKSUM_BYTES), answer]
                artifact.write_atomically(self._path(name), content, durable=False)
        return bool(self._new)
