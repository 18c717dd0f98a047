"""What artifacts and the cache rely on."""

from __future__ import annotations

import os
import stat
import struct
from contextlib import suppress
from pathlib import Path

from onnxite.platforms.interface import FilePath

# From linux/fiemap.h: a request for no extents of the whole file, with FIEMAP_FLAG_SYNC.
_FS_IOC_FIEMAP, _WRITE_BACK = 0xC020660B, struct.pack("QQIIII", 0, 2**64 - 1, 1, 0, 0, 0)


KEEPS_WRITERS_OUT = False

replace, remove = os.replace, os.unlink


def open_to_keep(path: FilePath) -> int:
    return os.open(path, os.O_RDONLY)


def changed_ns(found: os.stat_result) -> int:
    return found.st_ctime_ns


def cache_home() -> Path:
    # Not through platformdirs, whose import takes longer than a hit.
    chosen = os.environ.get("XDG_CACHE_HOME", "")
    return Path(chosen if os.path.isabs(chosen) else os.path.expanduser("~/.cache"))


def make_private(folder: Path) -> None:
    folder.mkdir(0o700)


def is_private(folder: Path) -> bool:
    outer, inner = folder.parent.stat().st_mode, folder.lstat()
    is_replaceable = outer & stat.S_IWOTH and not outer & stat.S_ISVTX
    return not is_replaceable and inner.st_uid == os.geteuid() and not inner.st_mode & 0o077


def boot_id() -> bytes | None:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return None


def make_writes_show(path: str) -> bool:
    """A write through a mapping changes `ctime` only if it faults, which it does once the page has
    been written back to a disk. `fsync` would succeed where there is none, as on tmpfs or an
    overlay of it. This request writes back too, and only a file system with blocks knows it.
    """
    import fcntl  # not every system that imports this module has it

    try:
        with open(path, "rb") as file:
            fcntl.ioctl(file, _FS_IOC_FIEMAP, _WRITE_BACK)
    except OSError:
        return False
    return True
