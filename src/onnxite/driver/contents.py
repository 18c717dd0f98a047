"""Digests of files, which tell one version of a model from another.

Reading a large model on each start would cost more than the cache saves, so a digest is noted under
its files' identities, wherever no write can leave those alone.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import stat
import threading
import time
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnxite import platforms
from onnxite.errors import OnnxiteError
from onnxite.outline import SMALLEST_FILE, leaves_folder, outline
from onnxite.runtime import artifact

NOTE_SUFFIX = ".note"
_CLOCK_STEP = 2 * 10**9  # the coarsest timestamps: two writes this close may look like one
_CHUNK = 8 << 20  # for each, a thread in the background must wait for the GIL


class Identity(NamedTuple):
    """Unlike `mtime`, `ctime` cannot be set back, where the system has such a time."""

    path: str
    device: int
    inode: int
    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, path: str) -> Identity:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "not a regular file", path)
        times = found.st_mtime_ns, platforms.nearest().files.changed_ns(found)
        return cls(path, found.st_dev, found.st_ino, found.st_size, *times)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digests_of(model: bytes) -> tuple[str]:
    """What `ModelFiles` gives for a file with these bytes."""
    return (digest_of(hashlib.sha256(model).digest()),)


def _note(notes: Path, subject: Any) -> Path:
    return notes / f"{digest_of(repr(subject).encode())}{NOTE_SUFFIX}"


def _recall(notes: Path | None, subject: Any) -> Any:
    if notes is not None:
        with suppress(OSError):
            checksum, _, text = _note(notes, subject).read_bytes().partition(b" ")
            if checksum == b"%d" % zlib.crc32(text):
                return json.loads(text)
    return None


def _remember(notes: Path | None, subject: Any, fact: Any) -> None:
    if notes is not None:
        text = json.dumps(fact).encode()
        with suppress(OnnxiteError):
            note = [b"%d " % zlib.crc32(text), text]
            artifact.write_atomically(_note(notes, subject), note, durable=False)


def _make_writes_show(path: str) -> bool:
    here = platforms.find()
    return here is not None and here.files.make_writes_show(path)


class Contents:
    """The digest of some files as they are now. `notes` is a folder to remember it in.

    Large files are read in the background, if any write meanwhile would show.
    """

    def __init__(self, paths: Sequence[str], notes: Path | None) -> None:
        now = time.time_ns()
        self.files = [Identity.of(path) for path in paths]
        subject = "written back", self.files
        are_old = all(now - file.ctime >= _CLOCK_STEP for file in self.files)
        noted = _recall(notes, subject) if are_old and paths else None
        self._writes_show = bool(noted) or (are_old and all(map(_make_writes_show, paths)))
        self._digest: str = noted or os.urandom(32).hex()  # until it is known, no other's
        self._reader = threading.Thread(
            target=self._read_behind, args=(notes, subject), daemon=True
        )
        if noted:
            return
        if self._writes_show and sum(file.size for file in self.files) >= _CHUNK:
            with suppress(RuntimeError):  # the process may start no more threads
                self._reader.start()
                return
        self._digest = self._read()
        if paths and self._writes_show and self.look_untouched():
            _remember(notes, subject, self._digest)

    @property
    def is_ready(self) -> bool:
        return not self._reader.is_alive()

    @property
    def digest(self) -> str:
        if not self.is_ready:
            self._reader.join()
        return self._digest

    def _read_behind(self, notes: Path | None, subject: Any) -> None:
        with suppress(OSError):
            digest = self._read()
            if self.look_untouched():
                self._digest = digest
                _remember(notes, subject, digest)

    def _read(self) -> str:
        digest = hashlib.sha256()
        chunk = memoryview(bytearray(min(max((x.size for x in self.files), default=0) + 1, _CHUNK)))
        for identity in self.files:
            own = hashlib.sha256()
            with open(identity.path, "rb", buffering=0) as file:
                while count := file.readinto(chunk):
                    own.update(chunk[:count])
            digest.update(own.digest())
        return digest.hexdigest()

    def look_untouched(self) -> bool:
        with suppress(OSError):
            return all(Identity.of(file.path) == file for file in self.files)
        return False

    def are_same(self) -> bool:
        with suppress(OSError):
            return (self._writes_show and self.look_untouched()) or self._read() == self.digest
        return False


def data_names(content: Any) -> list[str]:
    """Where a serialized model says that it keeps its external data."""
    if content.find(b"location") < 0 and content[:2] not in (BOM_UTF16_BE, BOM_UTF16_LE):
        return []
    from onnxite.frontend.files import named_data_files

    return sorted(named_data_files(bytes(content)))


class ModelFiles(NamedTuple):
    """A model's own file and its external data, as they were at one moment."""

    model: Contents
    data: Contents

    @classmethod
    def at(cls, path: str, notes: Path | None) -> ModelFiles | None:
        """None for what cannot be read twice, such as a pipe, or for what will not compile."""
        with suppress(OSError, TypeError, ValueError, OnnxiteError):
            path = str(Path(path).absolute())
            model = Contents([path], notes)
            names = _recall(notes, model.digest) if model.is_ready else None
            if names is None:
                with open(path, "rb") as file:
                    names = data_names(outline(file, lambda *_: b"") or artifact.mapped(path))
                if model.is_ready and model.look_untouched():
                    _remember(notes, model.digest, names)
            if not any(map(leaves_folder, names)):
                data = [os.path.join(os.path.dirname(path), name) for name in names]
                return cls(model, Contents(data, notes))
        return None

    @property
    def are_read_at_once(self) -> bool:
        """If so, a compile is of one version of them, whatever happens meanwhile."""
        return not self.data.files and self.model.files[0].size < SMALLEST_FILE

    @property
    def digests(self) -> tuple[str, ...]:
        return tuple(part.digest for part in self if part.files)

    @property
    def paths(self) -> tuple[str, ...]:
        """With where each link leads now, since it may be moved."""
        named = [file.path for part in self for file in part.files]
        return tuple(dict.fromkeys([*named, *map(os.path.realpath, named)]))
