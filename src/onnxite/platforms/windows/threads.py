"""The calling thread's floating-point environment and stack."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from onnxite.platforms.windows.api import DWORD, POINTER, SIZE, function

_MCW_EM, _MCW_RC, _MCW_DN = 0x8001F, 0x300, 0x3000000  # masked traps, rounding and denormals
_CONTROLS = _MCW_EM | _MCW_RC | _MCW_DN


@contextmanager
def default_float_mode() -> Iterator[None]:
    control = function("ucrtbase", "_control87", DWORD, DWORD, DWORD)
    callers = control(0, 0)
    control(_MCW_EM, _CONTROLS)
    try:
        yield
    finally:
        control(callers, _CONTROLS)


def stack_bytes() -> int | None:
    limits = function("kernel32", "GetCurrentThreadStackLimits", None, POINTER, POINTER)
    limits(ctypes.byref(low := SIZE()), ctypes.byref(high := SIZE()))
    return high.value - low.value
