"""Linux with glibc."""

from __future__ import annotations

import sys

from onnxite.platforms.interface import Linking, Platform, SystemCalls
from onnxite.platforms.linux import cpu, files, loader, memory, resources, threads


def _system_calls(arch: str) -> SystemCalls:
    from onnxite.platforms.linux import system_calls

    return system_calls.for_arch(arch)


def _linking() -> Linking:
    from onnxite.platforms.linux import linking

    return linking


LINUX = Platform(
    name="linux",
    title="Linux",
    triple="{arch}-unknown-linux-gnu",
    arches=("x86_64", "aarch64"),
    is_current=lambda: sys.platform == "linux",
    loader=loader,
    cpu=cpu,
    memory=memory,
    resources=resources,
    threads=threads,
    files=files,
    system_calls=_system_calls,
    linking=_linking,
)
