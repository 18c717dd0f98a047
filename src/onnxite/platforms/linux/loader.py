"""Code is bound to glibc, and to all else that the process has loaded globally."""

from __future__ import annotations

from onnxite.platforms.elf.image import ElfImage
from onnxite.platforms.linux import memory
from onnxite.platforms.linux.libc import libc, libm


def load(code: bytes) -> ElfImage:
    return ElfImage(code, memory, (libc(), libm()))
