"""Ask about the processor."""

from __future__ import annotations

import ctypes
import os
from functools import partial
from pathlib import Path

from onnxite.platforms import x86
from onnxite.platforms.linux import memory
from onnxite.platforms.linux.libc import libc

_AT_HWCAP, _AT_HWCAP2 = 16, 26

cpuid, xcr0 = partial(x86.cpuid, memory), partial(x86.xcr0, memory)


def arch() -> str:
    return os.uname().machine


def hwcap() -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", libc()))
    return int(getauxval(_AT_HWCAP) | getauxval(_AT_HWCAP2) << 64)


def cache_bytes(level: int) -> int | None:
    """It only chooses between right answers, so an emulator's host's size does no harm."""
    for entry in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            found, kind, size = ((entry / n).read_text().strip() for n in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) * 1024 or None
        except (OSError, ValueError):
            continue
    return None
