"""Code is bound to the universal C runtime, to Python and to the system."""

from __future__ import annotations

import ctypes

from onnxite.platforms.elf.image import ElfImage
from onnxite.platforms.windows import memory
from onnxite.platforms.windows.api import library

_LIBRARIES = "ucrtbase", "kernel32", "ntdll", "advapi32"


def load(code: bytes) -> ElfImage:
    return ElfImage(code, memory, (*map(library, _LIBRARIES), ctypes.pythonapi))
