"""A pattern behind each block that compiled code allocates, which shows a store past its end.

The checked build tests what we ask of LLVM; this tests what LLVM made of it. Without a pattern, a
few stray bytes land in malloc's slack, unseen.
"""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p
from functools import cache

from onnxite.platforms.elf import image
from onnxite.runtime import executable

_FENCE = bytes(range(0xA1, 0xE1))
_Allocate, _Free = (
    CFUNCTYPE(c_int, POINTER(c_size_t), c_size_t, c_size_t),
    CFUNCTYPE(None, c_size_t),
)


class Fences:
    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        self._memalign, self._free = _Allocate(("posix_memalign", libc)), _Free(("free", libc))
        self.functions = {"posix_memalign": _Allocate(self._fenced), "free": _Free(self._release)}
        self._sizes: dict[int, int] = {}  # by address
        self._overrun: list[int] = []

    def _fenced(self, result: ctypes._Pointer[c_size_t], alignment: int, size: int) -> int:
        error = self._memalign(result, alignment, size + len(_FENCE))
        if not error:
            ctypes.memmove(result[0] + size, _FENCE, len(_FENCE))
            self._sizes[result[0]] = size
        return error

    def _release(self, address: int) -> None:
        self._inspect(address)
        self._free(address)

    def _inspect(self, address: int) -> None:
        size = self._sizes.pop(address, None)
        if size is not None and ctypes.string_at(address + size, len(_FENCE)) != _FENCE:
            self._overrun.append(size)

    def overrun(self) -> list[int]:
        """The sizes of the broken blocks, among those allocated since the last call."""
        for address in list(self._sizes):
            self._inspect(address)
        found, self._overrun = self._overrun, []
        return found


@cache
def install() -> Fences:
    """For every model that this process loads from now on, so call it in a worker."""
    fences, real = Fences(), image._external
    own = {name: ctypes.cast(call, c_void_p).value for name, call in fences.functions.items()}
    image._external = lambda name, libraries: own.get(name) or real(name, libraries)
    executable._shared.clear()
    return fences
