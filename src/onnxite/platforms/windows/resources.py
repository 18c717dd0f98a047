"""How much of the machine this process may use."""

from __future__ import annotations

import ctypes
import os

from onnxite.platforms.windows.api import BOOL, POINTER, SIZE, THIS_PROCESS, function


def default_threads() -> int:
    """A mask covers one group of up to 64 cores, so it counts only if it leaves some out."""
    ask = function("kernel32", "GetProcessAffinityMask", BOOL, POINTER, POINTER, POINTER)
    ask(THIS_PROCESS, ctypes.byref(own := SIZE()), ctypes.byref(machines := SIZE()))
    is_confined = own.value not in (0, machines.value)
    return own.value.bit_count() if is_confined else os.cpu_count() or 1


def default_memory() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, and then `ullTotalPhys`
    function("kernel32", "GlobalMemoryStatusEx", BOOL, POINTER)(status)
    return int(status[1])
