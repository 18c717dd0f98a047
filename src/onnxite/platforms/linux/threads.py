"""The calling thread's floating-point environment and stack."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from onnxite.errors import UnsupportedError
from onnxite.platforms.linux.libc import libc, libm

_Opaque = ctypes.c_int64 * 16  # room for a `fenv_t` or a `pthread_attr_t`
_FE_DFL_ENV = ctypes.c_void_p(-1)


@contextmanager
def default_float_mode() -> Iterator[None]:
    with ExitStack() as undo:
        with suppress(UnsupportedError):  # without glibc, a model is refused when it is loaded
            libm().fegetenv(callers := _Opaque())
            undo.callback(libm().fesetenv, callers)
            libm().fesetenv(_FE_DFL_ENV)
        yield


def stack_bytes() -> int | None:
    attributes, size, thread = _Opaque(), ctypes.c_size_t(), ctypes.c_ulong(threading.get_ident())
    if libc().pthread_getattr_np(thread, attributes):
        return None
    libc().pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc().pthread_attr_destroy(attributes)
    return size.value
