"""The protection and size of pages, and the C library's heap."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress

from onnxite.errors import UnsupportedError
from onnxite.platforms.linux.libc import libc

_MADV_POPULATE_WRITE = 23  # since Linux 5.14
_POPULATED_AT_ONCE = 32 << 20


def private_pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def code_pages(size: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * size).from_buffer(private_pages(size))


def make_executable(address: int, size: int) -> None:
    protection = mmap.PROT_READ | mmap.PROT_EXEC
    if libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), protection):
        raise UnsupportedError("this system does not let the process make memory executable")


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)


def populate(address: int, size: int) -> None:
    for start in range(0, size, _POPULATED_AT_ONCE):  # others wait for the map's lock meanwhile
        length = ctypes.c_size_t(min(size - start, _POPULATED_AT_ONCE))
        if libc().madvise(ctypes.c_void_p(address + start), length, _MADV_POPULATE_WRITE):
            return


def return_free_memory() -> None:
    with suppress(AttributeError):  # only glibc has it
        libc().malloc_trim(0)
