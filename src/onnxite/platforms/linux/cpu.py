"""Ask about the processor.

/proc/cpuinfo may be absent, or describe the host of an emulator, so the CPU itself is asked. The
machine code for that follows the System V calling convention.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from onnxite.platforms.linux.libc import libc
from onnxite.platforms.linux.memory import make_executable

_AT_HWCAP, _AT_HWCAP2 = 16, 26

# void cpuid(leaf, subleaf, uint32 registers[4])
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "4889d7"  # mov rdi, rdx
    "0fa2"  # cpuid
    "8907"  # mov [rdi], eax
    "895f04"  # mov [rdi + 4], ebx
    "894f08"  # mov [rdi + 8], ecx
    "89570c"  # mov [rdi + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)
# uint32 xcr0(void)
_XCR0 = bytes.fromhex(
    "31c9"  # xor ecx, ecx
    "0f01d0"  # xgetbv
    "c3"  # ret
)


@cache
def _function(code: bytes, *arguments: type) -> Callable[..., int]:
    memory = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE)
    memory.write(code)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    make_executable(address, len(code))
    function = ctypes.CFUNCTYPE(ctypes.c_uint32, *arguments)(address)
    vars(function)["memory"] = memory  # it is unmapped along with the function
    return function


def arch() -> str:
    return os.uname().machine


def cpuid(leaf: int, subleaf: int) -> list[int]:
    ask = _function(_CPUID, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)
    ask(leaf, subleaf, registers := (ctypes.c_uint32 * 4)())
    return list(registers)


def xcr0() -> int:
    return _function(_XCR0)()


def hwcap() -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", libc()))
    return int(getauxval(_AT_HWCAP) | getauxval(_AT_HWCAP2) << 64)


def cache_bytes(level: int) -> int | None:
    """It only chooses between right answers, so an emulator's host's size does no harm."""
    for entry in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            found, kind, size = ((entry / n).read_text().strip() for n in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) * 1024 or None
        except (OSError, ValueError):
            continue
    return None
