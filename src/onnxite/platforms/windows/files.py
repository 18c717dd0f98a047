"""Files that may be replaced and removed while they are open or mapped, as they may elsewhere."""

from __future__ import annotations

import errno
import importlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from onnxite.platforms.interface import FilePath, temporary_beside
from onnxite.platforms.windows import access
from onnxite.platforms.windows.api import BOOL, DWORD, POINTER, TEXT, failure, function

_GENERIC_READ, _DELETE = 0x80000000, 0x10000
_SHARE_READ_AND_DELETE, _SHARE_ALL = 0x5, 0x7
_OPEN_EXISTING, _DELETE_ON_CLOSE = 3, 0x4000000
_INVALID_HANDLE = 2**64 - 1

KEEPS_WRITERS_OUT = True

is_private, make_private = access.is_private, access.make_private


def cache_home() -> Path:
    chosen = os.environ.get("LOCALAPPDATA", "")
    return Path(chosen if os.path.isabs(chosen) else os.path.expanduser("~/AppData/Local"))


def boot_id() -> bytes | None:
    return None


def changed_ns(found: os.stat_result) -> int:
    """Python's `ctime` is here the time of creation."""
    return found.st_mtime_ns


def make_writes_show(path: str) -> bool:
    """A program may set every time of a file back."""
    return False


def _handle(path: FilePath, rights: int, sharing: int, flags: int) -> int:
    parameters = TEXT, DWORD, DWORD, POINTER, DWORD, DWORD, POINTER
    create = function("kernel32", "CreateFileW", POINTER, *parameters)
    handle: int = create(os.fsdecode(path), rights, sharing, None, _OPEN_EXISTING, flags, None)
    if handle == _INVALID_HANDLE:
        raise failure(path)
    return handle


def open_to_keep(path: FilePath) -> int:
    if stat.S_ISDIR(os.stat(path).st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    handle = _handle(path, _GENERIC_READ, _SHARE_READ_AND_DELETE, 0)
    descriptor: int = importlib.import_module("msvcrt").open_osfhandle(handle, os.O_RDONLY)
    return descriptor


def _set_aside(path: FilePath) -> str:
    """A file that is open may keep its name until it is closed, but it can be given another."""
    aside = temporary_beside(path)
    os.rename(path, aside)
    return aside


def _remove_when_closed(path: str) -> None:
    with suppress(OSError):
        handle = _handle(path, _DELETE, _SHARE_ALL, _DELETE_ON_CLOSE)
        function("kernel32", "CloseHandle", BOOL, POINTER)(handle)


def replace(new: FilePath, old: FilePath) -> None:
    try:
        os.replace(new, old)
    except PermissionError:
        if not (os.path.isfile(old) and os.access(old, os.W_OK)):
            raise
        aside = _set_aside(old)
        try:
            os.replace(new, old)
        except BaseException:
            os.rename(aside, old)
            raise
        _remove_when_closed(aside)


def remove(path: FilePath) -> None:
    _remove_when_closed(_set_aside(path))
