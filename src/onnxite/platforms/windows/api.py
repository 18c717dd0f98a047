"""The system's libraries in this process. Importing this needs none of them."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

BOOL, DWORD, POINTER = ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p
SIZE, TEXT = ctypes.c_size_t, ctypes.c_wchar_p
THIS_PROCESS = -1

_ctypes: Any = ctypes  # with the names that it has only on Windows


@cache
def library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name, use_last_error=True)


@cache
def function(home: str, name: str, result: type | None, *parameters: type) -> Callable[..., Any]:
    return ctypes.CFUNCTYPE(result, *parameters, use_last_error=True)((name, library(home)))


def failure(path: str | os.PathLike[str], code: int | None = None) -> OSError:
    """As Python would raise it. The code is by default that of the last call."""
    code = _ctypes.get_last_error() if code is None else code
    return OSError(None, _ctypes.FormatError(code).strip(), os.fspath(path), code)
