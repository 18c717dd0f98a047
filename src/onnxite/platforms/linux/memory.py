"""The protection and size of pages, and the C library's heap."""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress

from onnxite.errors import UnsupportedError
from onnxite.platforms.linux.libc import libc


def make_executable(address: int, size: int) -> None:
    protection = mmap.PROT_READ | mmap.PROT_EXEC
    if libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), protection):
        raise UnsupportedError("this system does not let the process make memory executable")


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)


def return_free_memory() -> None:
    with suppress(AttributeError):  # only glibc has it
        libc().malloc_trim(0)
