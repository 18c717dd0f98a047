"""What this CPU can run, as it says itself. An exported library asks from the same table.

/proc/cpuinfo may be absent, or describe the host of an emulator; and importing LLVM to ask would
slow every start.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from onnxite.errors import UnsupportedError

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM = 0x06, 0xE6
_AT_HWCAP = 16


class Cpuid(NamedTuple):
    """A bit of what the instruction `cpuid` gives."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    state: int = 0  # bits of XCR0: the registers that the kernel must keep across a switch


class Hwcap(NamedTuple):
    """A bit of `getauxval(AT_HWCAP)`."""

    bit: int


# By LLVM's names.
FEATURES: dict[str, Cpuid | Hwcap] = {
    "sse3": Cpuid(1, 0, _ECX, 0),
    "ssse3": Cpuid(1, 0, _ECX, 9),
    "fma": Cpuid(1, 0, _ECX, 12, _YMM),
    "cx16": Cpuid(1, 0, _ECX, 13),
    "sse4.1": Cpuid(1, 0, _ECX, 19),
    "sse4.2": Cpuid(1, 0, _ECX, 20),
    "movbe": Cpuid(1, 0, _ECX, 22),
    "popcnt": Cpuid(1, 0, _ECX, 23),
    "avx": Cpuid(1, 0, _ECX, 28, _YMM),
    "f16c": Cpuid(1, 0, _ECX, 29, _YMM),
    "bmi": Cpuid(7, 0, _EBX, 3),
    "avx2": Cpuid(7, 0, _EBX, 5, _YMM),
    "bmi2": Cpuid(7, 0, _EBX, 8),
    "avx512f": Cpuid(7, 0, _EBX, 16, _ZMM),
    "avx512dq": Cpuid(7, 0, _EBX, 17, _ZMM),
    "avx512cd": Cpuid(7, 0, _EBX, 28, _ZMM),
    "avx512bw": Cpuid(7, 0, _EBX, 30, _ZMM),
    "avx512vl": Cpuid(7, 0, _EBX, 31, _ZMM),
    "avx512vnni": Cpuid(7, 0, _ECX, 11, _ZMM),
    "avxvnni": Cpuid(7, 1, _EAX, 4, _YMM),
    "lzcnt": Cpuid(0x8000_0001, 0, _ECX, 5),
    "neon": Hwcap(1),
    "dotprod": Hwcap(20),
}
_HAS_XGETBV = Cpuid(1, 0, _ECX, 27)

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


def make_executable(address: int, size: int) -> None:
    mprotect, protection = ctypes.CDLL(None).mprotect, mmap.PROT_READ | mmap.PROT_EXEC
    if mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), protection):
        raise UnsupportedError("this system does not let the process make memory executable")


def _function(code: bytes, *arguments: type) -> Callable[..., int]:
    memory = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE)
    memory.write(code)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    make_executable(address, len(code))
    function = ctypes.CFUNCTYPE(ctypes.c_uint32, *arguments)(address)
    vars(function)["memory"] = memory  # it is unmapped along with the function
    return function


def _x86_features() -> frozenset[str]:
    cpuid = _function(_CPUID, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)

    @cache  # a hypervisor traps each one
    def registers(leaf: int, subleaf: int) -> list[int]:
        cpuid(leaf, subleaf, found := (ctypes.c_uint32 * 4)())
        return list(found)

    def is_set(test: Cpuid) -> bool:
        last_leaf = registers(test.leaf & 0x8000_0000, 0)[_EAX]
        word = registers(test.leaf, test.subleaf)[test.register]
        return test.leaf <= last_leaf and bool(word >> test.bit & 1)

    kept = _function(_XCR0)() if is_set(_HAS_XGETBV) else 0
    return frozenset(
        name
        for name, test in FEATURES.items()
        if isinstance(test, Cpuid) and is_set(test) and kept & test.state == test.state
    )


def _arm_features() -> frozenset[str]:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    bits = getauxval(_AT_HWCAP)
    return frozenset(
        name for name, test in FEATURES.items() if isinstance(test, Hwcap) and bits >> test.bit & 1
    )


@cache
def host_features() -> frozenset[str]:
    """Those of `FEATURES` that this process can use."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return frozenset()
    ask = {"x86_64": _x86_features, "aarch64": _arm_features}.get(os.uname().machine)
    return ask() if ask else frozenset()
