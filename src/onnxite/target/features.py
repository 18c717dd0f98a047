"""What this CPU can run, as it says itself. An exported library asks from the same table.

Importing LLVM to ask would slow every start.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import NamedTuple

from onnxite import platforms
from onnxite.platforms.interface import Processor

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TMM = 0x06, 0xE6, 0x60000


class Cpuid(NamedTuple):
    """A bit of what the instruction `cpuid` gives."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    state: int = 0  # bits of XCR0: the registers that the kernel must keep across a switch


class Hwcap(NamedTuple):
    """A bit of the two words in which the system lists an AArch64 CPU's features."""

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
    "avx512bf16": Cpuid(7, 1, _EAX, 5, _ZMM),
    "amx-bf16": Cpuid(7, 0, _EDX, 22, _TMM),
    "amx-int8": Cpuid(7, 0, _EDX, 25, _TMM),
    "avxvnni": Cpuid(7, 1, _EAX, 4, _YMM),
    "lzcnt": Cpuid(0x8000_0001, 0, _ECX, 5),
    "neon": Hwcap(1),
    "dotprod": Hwcap(20),
    "i8mm": Hwcap(64 + 13),
    "bf16": Hwcap(64 + 14),
}
_HAS_XGETBV = Cpuid(1, 0, _ECX, 27)


def _x86_features(cpu: Processor) -> frozenset[str]:
    registers = cache(cpu.cpuid)  # a hypervisor traps each one

    def is_set(test: Cpuid) -> bool:
        last_leaf = registers(test.leaf & 0x8000_0000, 0)[_EAX]
        word = registers(test.leaf, test.subleaf)[test.register]
        return test.leaf <= last_leaf and bool(word >> test.bit & 1)

    kept = cpu.xcr0() if is_set(_HAS_XGETBV) else 0
    return frozenset(
        name
        for name, test in FEATURES.items()
        if isinstance(test, Cpuid) and is_set(test) and kept & test.state == test.state
    )


def _arm_features(cpu: Processor) -> frozenset[str]:
    bits = cpu.hwcap()
    return frozenset(
        name for name, test in FEATURES.items() if isinstance(test, Hwcap) and bits >> test.bit & 1
    )


@cache
def host_features() -> frozenset[str]:
    """Those of `FEATURES` that this process can use."""
    here = platforms.find()
    if here is None or sys.maxsize < 2**32:
        return frozenset()
    ask = {"x86_64": _x86_features, "aarch64": _arm_features}.get(here.cpu.arch())
    return ask(here.cpu) if ask else frozenset()
