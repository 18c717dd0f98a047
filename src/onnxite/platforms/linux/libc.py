"""The C library of this process."""

from __future__ import annotations

import ctypes
from functools import cache

from onnxite.errors import UnsupportedError


@cache
def libc() -> ctypes.CDLL:
    """With all else that the process has loaded globally, such as Python's own functions."""
    return ctypes.CDLL(None)


@cache
def libm() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libm.so.6")
    except OSError as error:
        raise UnsupportedError(f"compiled code needs Linux with glibc: {error}") from error
