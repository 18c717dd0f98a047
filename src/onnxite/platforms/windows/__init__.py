"""Windows 10 or later, on x86-64."""

from __future__ import annotations

import sys

from onnxite.platforms.interface import Linking, Platform, SystemCalls
from onnxite.platforms.windows import cpu, files, loader, memory, resources, threads


def _system_calls(_: str) -> SystemCalls:
    from onnxite.platforms.windows import system_calls

    return system_calls.CALLS


def _linking() -> Linking:
    from onnxite.platforms.windows import linking

    return linking


WINDOWS = Platform(
    name="windows",
    title="Windows",
    triple="{arch}-pc-windows-elf",
    arches=("x86_64",),
    is_current=lambda: sys.platform == "win32",
    loader=loader,
    cpu=cpu,
    memory=memory,
    resources=resources,
    threads=threads,
    files=files,
    system_calls=_system_calls,
    linking=_linking,
)
