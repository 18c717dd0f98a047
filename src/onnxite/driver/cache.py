"""Compiled programs on disk, under a key that covers all that went into them.

The key is made of the contents of files, so a copy of a model finds the same entry. A hit imports
neither `onnx` nor the compiler.
"""

from __future__ import annotations

import dataclasses
import os
import re
import stat
import sys
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from onnxite import driver, platforms
from onnxite.driver.contents import (
    NOTE_SUFFIX,
    Contents,
    Identity,
    ModelFiles,
    data_names,
    digest_of,
    digests_of,
)
from onnxite.driver.draft import Draft
from onnxite.driver.kernel_cache import SUFFIX, KernelCache
from onnxite.dtypes import Array
from onnxite.errors import OnnxiteError, UnsupportedError
from onnxite.platforms.interface import TEMPORARY_SUFFIX
from onnxite.runtime import artifact
from onnxite.runtime.program import Program
from onnxite.target import host

DEFAULT_LIMIT = 8 << 30
_SECOND = 10**9
_ABANDONED = 3600 * _SECOND  # a temporary file this old has lost its writer
_BLOCK = 4096
_WORTH_A_THREAD = 32 << 20  # bytes of weights
_MOST_PIECES = 4096  # every compile lists them
_ENTRY = ".oxt"
_SUFFIXES = "|".join(map(re.escape, (_ENTRY, NOTE_SUFFIX, SUFFIX)))
_OUR_NAMES = rf"[0-9a-f]{{64}}({_SUFFIXES})|\.[0-9a-f]{{16}}\{TEMPORARY_SUFFIX}"
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = ("llvmlite", "ml_dtypes", "numpy", "onnx")


_writers: list[threading.Thread] = []  # of entries; the process waits for them before it ends


class _UncacheableError(Exception):
    pass


_UNCACHEABLE = _UncacheableError, OSError, TypeError, ValueError, OnnxiteError


class Usage(NamedTuple):
    directory: Path
    models: int
    size: int
    limit: int
    is_refused: bool  # since others may write there


def directory() -> Path:
    if chosen := os.environ.get("ONNXITE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return platforms.current().files.cache_home() / "onnxite"


def _folder() -> Path:
    """With all that this process has put there."""
    with suppress(IndexError):
        while True:
            _writers.pop().join()
    return directory() / "models"


def _limit() -> int:
    chosen = os.environ.get("ONNXITE_CACHE_BYTES", "")
    return int(chosen) if chosen.isdecimal() else DEFAULT_LIMIT


def _is_private(folder: Path) -> bool:
    """Entries are native code, so they are trusted only where nobody else can have put them."""
    return platforms.current().files.is_private(folder)


def private_folder() -> Path | None:
    """Where the entries are, made if need be. None if it cannot be used."""
    with suppress(OSError, ValueError, UnsupportedError):
        folder = _folder()
        for level in (folder.parent, folder):
            if not level.is_dir():
                level.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    platforms.current().files.make_private(level)
        if _is_private(folder):
            return folder
    return None


def _spelled(value: Any) -> str:
    """Text that is the same in every process for equal values, and differs for others."""
    if value is None or isinstance(value, (int, float, str, bytes)):
        return repr(value)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, (set, frozenset)):
        return f"{{{','.join(sorted(map(_spelled, value)))}}}"
    if isinstance(value, (tuple, list)):
        return f"[{','.join(map(_spelled, value))}]"
    raise _UncacheableError


def _sources(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


def _release(library: str) -> Any:
    """What tells a library's versions apart, without the cost of importing it."""
    spec = find_spec(library)
    if spec is None or spec.origin is None:
        raise _UncacheableError
    beside = os.listdir(os.path.dirname(os.path.dirname(spec.origin)))
    return {name for name in beside if name.startswith(f"{library}-")} or Identity.of(spec.origin)


def _digests(source: Any) -> tuple[str, ...]:
    """Of a model in memory."""
    if hasattr(source, "SerializeToString"):
        from google.protobuf.message import EncodeError

        with suppress(EncodeError):  # over 2 GB
            source = source.SerializeToString()
    if not isinstance(source, bytes) or data_names(source):
        raise _UncacheableError
    return digests_of(source)


@cache
def _intact_mark() -> int:
    """Nanoseconds that, in an entry's `mtime`, say it was whole at some time since this boot.

    Any write removes the mark, and a power cut, which may have lost part of the file, voids it. A
    marked entry's weights need not be read through, nor need a new one wait for the disk.
    """
    boot = platforms.current().files.boot_id() or os.urandom(16)
    return zlib.crc32(boot) % (_SECOND - 1) + 1


def _mark_used(path: Path) -> None:
    now = time.time_ns()
    with suppress(OSError):
        os.utime(path, ns=(now, now - now % _SECOND - _SECOND + _intact_mark()))


def _files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """What the cache wrote. Whatever else lies there, or in a folder it refuses, is the user's."""
    found = []
    with suppress(OSError):
        for path in folder.iterdir() if _is_private(folder) else ():
            with suppress(OSError):  # another process has just removed it
                if re.fullmatch(_OUR_NAMES, path.name) and stat.S_ISREG(
                    (x := path.lstat()).st_mode
                ):
                    found.append((path, x))
    return found


def _trim(folder: Path, room: int) -> None:
    """Keep the most recently used files that fit."""
    pieces = 0
    for path, found in sorted(_files(folder), key=lambda file: -file[1].st_atime_ns):
        if path.suffix == TEMPORARY_SUFFIX:
            is_kept = time.time_ns() - found.st_mtime_ns < _ABANDONED
        elif path.suffix == SUFFIX and (pieces := pieces + 1) > _MOST_PIECES:
            is_kept = False
        else:
            room -= max(found.st_size, _BLOCK)
            is_kept = room >= 0
        if not is_kept:
            with suppress(OSError):  # another program may hold it
                platforms.current().files.remove(path)


class Shelf:
    """What this version of the compiler keeps in the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._compiler = folder, Contents(list(_sources(_PACKAGE)), folder)
        self._version = self._compiler.digest, [*map(_release, _LIBRARIES)], sys.version

    @classmethod
    def of(cls, folder: Path | None) -> Shelf | None:
        with suppress(*_UNCACHEABLE):
            return None if folder is None else cls(folder)
        return None

    def key(self, *parts: Any) -> str:
        return digest_of(_spelled((parts, self._version)).encode())

    def is_current(self) -> bool:
        """Whether the code that runs is the code that the keys name."""
        is_older = max(file.ctime for file in self._compiler.files) < driver.IMPORTED
        return is_older and self._compiler.look_untouched()

    def entry(self, source: Any, options: Any) -> Entry | None:
        """`source` is `ModelFiles`, bytes or a ModelProto. `options` is all else that decides the
        program, as plain values, collections and dataclasses. Anything else has no entry.
        """
        with suppress(*_UNCACHEABLE):
            return Entry(self, source, options)
        return None

    def kernels(self, *options: Any) -> KernelCache | None:
        """Those of another version would not fit this one's entry."""
        return KernelCache(self.folder, self.key(*options)) if self.is_current() else None

    def keep(self, kernels: KernelCache, entry: Entry | None, program: Program) -> None:
        """It takes over the entry's `close`. A large one is finished while the model runs."""

        def write() -> None:
            try:
                has_grown = kernels.flush()
                if (entry and entry.write(program)) or has_grown:
                    with suppress(OSError):
                        _trim(self.folder, _limit())
            finally:
                if entry:
                    entry.close()

        if entry and program.weights.size >= _WORTH_A_THREAD:
            with suppress(RuntimeError):  # the process may start no more threads
                (writer := threading.Thread(target=write, daemon=False)).start()
                _writers.append(writer)
                return
        write()


class Entry:
    """The place of one compile's program. Trouble with the disk means only that it stays empty."""

    def __init__(self, shelf: Shelf, source: Any, options: Any) -> None:
        self._read = source if isinstance(source, ModelFiles) else None
        self._shelf, self._known = shelf, () if self._read else _digests(source)
        self._options = _spelled((options, host()))
        self._draft: Draft | None = None

    @cached_property
    def _path(self) -> Path:
        digests = self._read.digests if self._read else self._known
        return self._shelf.folder / f"{self._shelf.key(digests, self._options)}{_ENTRY}"

    def read(self) -> Program | None:
        """In an empty cache there is no need to wait for the digests."""
        is_waiting = self._read and not all(files.is_ready for files in self._read)
        if is_waiting and not any(path.suffix == _ENTRY for path, _ in _files(self._shelf.folder)):
            return None
        with suppress(OSError, ValueError, OnnxiteError):
            is_intact = self._path.stat().st_mtime_ns % _SECOND == _intact_mark()
            program = artifact.read(self._path, verify_weights=not is_intact)
            _mark_used(self._path)
            return program
        return None

    def follow(self, weights: Array, filled: int) -> None:
        """Start on the weights of the program to come. Whoever lets it must call `close`."""
        if weights.size < _limit():
            self._draft = self._draft or Draft(self._path)
            self._draft.extend(weights, filled)

    def close(self) -> None:
        if self._draft:
            self._draft.drop()

    def write(self, program: Program) -> bool:
        """Unless its compile may have read other files than the key names. Says whether it did."""
        is_untouched = all(files.look_untouched() for files in self._read or ())
        if is_untouched and program.weights.size < _limit():
            with suppress(OSError, OnnxiteError):
                if not (self._draft and self._draft.finish(program)):
                    artifact.write(program, self._path, durable=False)
                _mark_used(self._path)
                return True
        return False


def usage() -> Usage:
    files = _files(_folder())
    is_refused = False
    with suppress(OSError):
        is_refused = not _is_private(_folder())
    models = sum(path.suffix == _ENTRY for path, _ in files)
    return Usage(
        directory(), models, sum(found.st_size for _, found in files), _limit(), is_refused
    )


def clear() -> None:
    """Processes that have an entry loaded keep it."""
    for path, _ in _files(_folder()):
        try:
            with suppress(FileNotFoundError):
                platforms.current().files.remove(path)
        except OSError as error:
            raise OnnxiteError(f"cannot remove {str(path)!r}: {error.strerror}") from error
