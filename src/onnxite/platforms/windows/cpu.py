"""Ask about the processor."""

from __future__ import annotations

import ctypes
import struct
import sys
from functools import partial

from onnxite.platforms import x86
from onnxite.platforms.windows import memory
from onnxite.platforms.windows.api import BOOL, DWORD, POINTER, function

# SYSTEM_LOGICAL_PROCESSOR_INFORMATION: the relationship; and a cache's level, size and type.
_INFORMATION = struct.Struct("<8xI4xB3xII4x")
_RELATION_CACHE, _CACHE_INSTRUCTION = 2, 1

cpuid, xcr0 = partial(x86.cpuid, memory), partial(x86.xcr0, memory)


def arch() -> str:
    """That of Python, which may be emulated."""
    return "x86_64" if "(AMD64)" in sys.version else "arm64" if "(ARM64)" in sys.version else "x86"


def hwcap() -> int:
    return 0


def cache_bytes(level: int) -> int | None:
    ask = function("kernel32", "GetLogicalProcessorInformation", BOOL, POINTER, POINTER)
    ask(None, ctypes.byref(size := DWORD()))
    ask(records := ctypes.create_string_buffer(size.value), ctypes.byref(size))
    for relation, found, capacity, kind in _INFORMATION.iter_unpack(records.raw):
        if (relation, found) == (_RELATION_CACHE, level) and kind != _CACHE_INSTRUCTION:
            return int(capacity) or None
    return None
