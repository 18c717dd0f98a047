"""Ask an x86-64 CPU about itself. What a system says may be absent, or be an emulator's host's."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache

from onnxite.platforms.interface import CodePages

# void cpuid(uint32 registers[4]), whose argument is in RDX. It takes EAX and ECX from there too.
_CPUID = bytes.fromhex(
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "418b00"  # mov eax, [r8]
    "418b4808"  # mov ecx, [r8 + 8]
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "4189500c"  # mov [r8 + 12], edx
    "5b"  # pop rbx
    "c3"  # ret
)
_UP_TO_RDX = 3  # arguments: it is the second on Windows, and the third elsewhere
# uint32 xcr0(void)
_XCR0 = bytes.fromhex(
    "31c9"  # xor ecx, ecx
    "0f01d0"  # xgetbv
    "c3"  # ret
)


@cache
def _function(memory: CodePages, code: bytes, arity: int) -> Callable[..., int]:
    pages = memory.code_pages(len(code))
    pages.raw = code
    memory.make_executable(ctypes.addressof(pages), len(code))
    function = ctypes.CFUNCTYPE(ctypes.c_uint32, *[ctypes.c_void_p] * arity)(
        ctypes.addressof(pages)
    )
    vars(function)["pages"] = pages  # they are unmapped along with the function
    return function


def cpuid(memory: CodePages, leaf: int, subleaf: int) -> list[int]:
    registers = (ctypes.c_uint32 * 4)(leaf, 0, subleaf, 0)
    _function(memory, _CPUID, _UP_TO_RDX)(*[registers] * _UP_TO_RDX)
    return list(registers)


def xcr0(memory: CodePages) -> int:
    return _function(memory, _XCR0, 0)()
