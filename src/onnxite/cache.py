"""Compiled programs on disk, under a key that covers all that went into them.

The key is made of the contents of files, so a copy of a model finds the same entry. Reading a large
model on each start would cost more than the cache saves, so a file's digest is itself remembered,
under the file's identity. A hit imports neither `onnx` nor the compiler.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import stat
import sys
import time
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from onnxite.errors import OnnxiteError
from onnxite.runtime import artifact
from onnxite.runtime.program import Program
from onnxite.target import host

DEFAULT_LIMIT = 8 << 30
_SECOND = 10**9
_CLOCK_STEP = 2 * _SECOND  # the coarsest timestamps: two writes this close may look like one
_ABANDONED = 3600 * _SECOND  # a temporary file this old has lost its writer
_BLOCK = 4096
_ENTRY, _NOTE = ".oxt", ".note"
_PACKAGE = os.path.dirname(__file__)
_LIBRARIES = ("llvmlite", "ml_dtypes", "numpy", "onnx")
_IMPORTED = time.time_ns()


class _UncacheableError(Exception):
    pass


class Usage(NamedTuple):
    directory: Path
    models: int
    size: int
    limit: int


class _Identity(NamedTuple):
    """No write leaves all of this alone: unlike `mtime`, `ctime` cannot be set back."""

    path: str
    device: int
    inode: int
    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, path: str) -> _Identity:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise _UncacheableError
        times = found.st_mtime_ns, found.st_ctime_ns
        return cls(path, found.st_dev, found.st_ino, found.st_size, *times)


def directory() -> Path:
    # Not through platformdirs, whose import takes longer than a hit.
    if chosen := os.environ.get("ONNXITE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "onnxite")


def _folder() -> Path:
    return directory() / "models"


def _limit() -> int:
    chosen = os.environ.get("ONNXITE_CACHE_BYTES", "")
    return int(chosen) if chosen.isdecimal() else DEFAULT_LIMIT


def _private_folder() -> Path:
    """Entries are native code, so they are trusted only where nobody else can have put them."""
    folder = _folder()
    for level in (folder.parent, folder):
        level.mkdir(0o700, parents=True, exist_ok=True)
    outer, inner = folder.parent.stat().st_mode, folder.lstat()
    is_replaceable = outer & stat.S_IWOTH and not outer & stat.S_ISVTX
    if is_replaceable or inner.st_uid != os.geteuid() or inner.st_mode & 0o077:
        raise _UncacheableError
    return folder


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


def _digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def _noted(folder: Path, subject: Any, compute: Callable[[], Any]) -> Any:
    """A fact about `subject`, which is worked out only once."""
    name = _digest(repr(subject).encode())
    with suppress(OSError):
        checksum, _, text = (folder / f"{name}{_NOTE}").read_bytes().partition(b" ")
        if checksum == b"%d" % zlib.crc32(text):
            return json.loads(text)
    text = json.dumps(fact := compute()).encode()
    with suppress(OnnxiteError):
        note = [b"%d " % zlib.crc32(text), text]
        artifact.write_atomically(folder / f"{name}{_NOTE}", note, durable=False)
    return fact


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
    return {name for name in beside if name.startswith(f"{library}-")} or _Identity.of(spec.origin)


def _external_files(content: Any) -> list[str]:
    """Where a serialized model keeps its external data."""
    if content.find(b"location") < 0 and content[:2] not in (BOM_UTF16_BE, BOM_UTF16_LE):
        return []
    from onnxite.frontend.files import named_data_files

    return sorted(named_data_files(bytes(content)))


class _Key:
    """The name of the entry for a compile, and the files that it was worked out from."""

    def __init__(self, folder: Path, source: Any, options: Any) -> None:
        self._folder, self._files = folder, list[_Identity]()
        compiler = self._contents(list(_sources(_PACKAGE)))
        self._is_compiler_current = max(file.ctime for file in self._files) < _IMPORTED
        libraries = [_release(name) for name in _LIBRARIES]
        parts = self._model(source), options, host(), compiler, libraries, sys.version
        self.path = folder / f"{_digest(_spelled(parts).encode())}{_ENTRY}"

    def _contents(self, paths: Sequence[str]) -> str:
        now, files = time.time_ns(), [_Identity.of(path) for path in paths]
        self._files += files

        def compute() -> str:
            digest = hashlib.sha256()
            for path in paths:
                with open(path, "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            return digest.hexdigest()

        if any(now - file.ctime < _CLOCK_STEP for file in files):
            return compute()
        return str(_noted(self._folder, files, compute))

    def _model(self, source: Any) -> list[str]:
        if isinstance(source, (str, os.PathLike)):
            path = os.path.join(os.getcwd(), os.fsdecode(source))
            digest = self._contents([path])
            names = _noted(self._folder, digest, lambda: _external_files(artifact.mapped(path)))
            if any(os.path.isabs(name) or ".." in name.split("/") for name in names):
                raise _UncacheableError
            data = [os.path.join(os.path.dirname(path), name) for name in names]
            return [digest, self._contents(data)] if data else [digest]
        if hasattr(source, "SerializeToString"):
            from google.protobuf.message import EncodeError

            with suppress(EncodeError):  # over 2 GB
                source = source.SerializeToString()
        if not isinstance(source, bytes):
            raise _UncacheableError
        if _external_files(source):
            raise _UncacheableError
        return [_digest(hashlib.sha256(source).digest())]  # as `_contents` gives for a file

    def still_holds(self) -> bool:
        """Whether a compile that has just ended read the same files, and ran the same code."""
        return self._is_compiler_current and all(_Identity.of(f.path) == f for f in self._files)


@cache
def _seal() -> int:
    """Nanoseconds that, in an entry's `mtime`, say it was whole at some time since this boot.

    Any write breaks the seal, as does a power cut, which may have lost part of the file. A sealed
    entry's weights need not be read through, nor need a new one wait for the disk.
    """
    boot = os.urandom(16)
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return zlib.crc32(boot) % (_SECOND - 1) + 1


def _mark_used(path: Path) -> None:
    now = time.time_ns()
    with suppress(OSError):
        os.utime(path, ns=(now, now - now % _SECOND - _SECOND + _seal()))


def _files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    found = []
    with suppress(OSError):
        for path in folder.iterdir():
            if path.suffix in (_ENTRY, _NOTE, artifact.TEMPORARY_SUFFIX):
                with suppress(OSError):  # another process has just removed it
                    found.append((path, path.stat()))
    return found


def _trim(folder: Path, room: int) -> None:
    """Keep the most recently used files that fit."""
    for path, found in sorted(_files(folder), key=lambda file: -file[1].st_atime_ns):
        if path.suffix == artifact.TEMPORARY_SUFFIX:
            is_kept = time.time_ns() - found.st_mtime_ns < _ABANDONED
        else:
            room -= max(found.st_size, _BLOCK)
            is_kept = room >= 0
        if not is_kept:
            path.unlink(missing_ok=True)


def cached(source: Any, options: Any, build: Callable[[], Program]) -> Program:
    """What `build` gives for this path, bytes or ModelProto, from the cache if it is there.

    `options` is all else that decides the result, as plain values, collections and dataclasses.
    Anything else, in it or as the source, bypasses the cache, as does any trouble with the disk.
    """
    key = None
    with suppress(_UncacheableError, OSError, ValueError, OnnxiteError):
        key = _Key(_private_folder(), source, options)
        program = artifact.read(key.path, key.path.stat().st_mtime_ns % _SECOND != _seal())
        _mark_used(key.path)
        return program
    program = build()
    with suppress(_UncacheableError, OSError, OnnxiteError):
        if key is not None and program.weights.size < _limit() and key.still_holds():
            artifact.write(program, key.path, durable=False)
            _mark_used(key.path)
            _trim(key.path.parent, _limit())
    return program


def usage() -> Usage:
    files = _files(_folder())
    models = sum(path.suffix == _ENTRY for path, _ in files)
    return Usage(directory(), models, sum(found.st_size for _, found in files), _limit())


def clear() -> None:
    """Processes that have an entry loaded keep it."""
    for path, _ in _files(_folder()):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise OnnxiteError(f"cannot remove {str(path)!r}: {error.strerror}") from error
