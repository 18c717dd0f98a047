"""The C compiler and archiver that link an export: the system's if it has them, else Zig's."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from onnxite import platforms
from onnxite.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    archiver: tuple[str, ...]

    @classmethod
    def find(cls, arch: str, platform: str = platforms.DEFAULT, *, musl: bool = False) -> Toolchain:
        wanted = platforms.named(platform)
        linking = wanted.linking()
        zig_target = linking.ZIG_TARGET
        if musl:
            if linking.MUSL is None:
                raise InputError(f"there is no musl on {wanted.title}")
            named, zig_target = linking.MUSL
            compiler, archiver = [named.format(arch=arch)], "ar"
        elif wanted.is_current() and wanted.cpu.arch() == arch:
            chosen, archiver = os.environ.get("CC", "").strip() or "cc", "ar"
            compiler = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        else:
            compiler = [linking.CROSS_COMPILER.format(arch=arch)]
            archiver = linking.CROSS_ARCHIVER.format(arch=arch)
        if shutil.which(compiler[0]) and shutil.which(archiver):
            return cls(tuple(compiler), (archiver,))
        if find_spec("ziglang") is None:
            raise UnsupportedError(
                f"linking for {arch} needs {compiler[0]} and {archiver}, "
                "or Onnxite's `link` extra: pip install ziglang"
            )
        zig = sys.executable, "-m", "ziglang"
        return cls((*zig, "cc", "-target", zig_target.format(arch=arch)), (*zig, "ar"))

    def cc(self, folder: Path, *arguments: str) -> None:
        _run([*self.compiler, *arguments], folder)

    def ar(self, folder: Path, *arguments: str) -> None:
        _run([*self.archiver, *arguments], folder)


def _run(command: list[str], folder: Path) -> None:
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        cause = done.stderr.strip() or f"exit status {done.returncode}"
        raise UnsupportedError(f"`{shlex.join(command)}` failed:\n{cause}")
