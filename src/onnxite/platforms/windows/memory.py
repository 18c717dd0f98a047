"""The protection of pages. Large ones need a privilege, and the heap keeps little for reuse."""

from __future__ import annotations

import ctypes
import mmap
import weakref

from onnxite.errors import UnsupportedError
from onnxite.platforms.windows.api import BOOL, DWORD, POINTER, SIZE, THIS_PROCESS, function

_MEM_COMMIT_AND_RESERVE, _MEM_RELEASE = 0x3000, 0x8000
_PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x04, 0x20


def code_pages(size: int) -> ctypes.Array[ctypes.c_char]:
    """Not from `mmap`, whose pages can never be made executable."""
    allocate = function("kernel32", "VirtualAlloc", POINTER, POINTER, SIZE, DWORD, DWORD)
    if not (address := allocate(None, size, _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)):
        raise MemoryError
    pages = (ctypes.c_char * size).from_address(address)
    free = function("kernel32", "VirtualFree", BOOL, POINTER, SIZE, DWORD)
    weakref.finalize(pages, free, address, 0, _MEM_RELEASE).atexit = False
    return pages


def make_executable(address: int, size: int) -> None:
    protect = function("kernel32", "VirtualProtect", BOOL, POINTER, SIZE, DWORD, POINTER)
    if not protect(address, size, _PAGE_EXECUTE_READ, ctypes.byref(DWORD())):
        raise UnsupportedError("this system does not let the process make memory executable")
    flush = function("kernel32", "FlushInstructionCache", BOOL, POINTER, POINTER, SIZE)
    flush(THIS_PROCESS, address, size)


def private_pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    pass


def populate(address: int, size: int) -> None:
    pass


def return_free_memory() -> None:
    pass
