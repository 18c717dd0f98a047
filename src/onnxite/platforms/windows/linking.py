"""The tools, flags and file names of a DLL."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path

from onnxite.platforms.elf import joining, reading
from onnxite.platforms.interface import Tools
from onnxite.platforms.windows import coff

# A static library would need the C runtime of the compiler that made it.
STATIC_LIBRARIES: tuple[str, ...] = ()
SHARED_LIBRARIES: tuple[str, ...] = ("{name}.dll", "{name}.lib")
SYSTEM_LIBRARIES: tuple[str, ...] = ("advapi32", "kernel32", "ntdll", "ucrtbase")
ADVICE = "Link with {name}.lib, and keep {name}.dll beside the program. Paths are in UTF-8."
EXAMPLE_LIBRARIES = "{name}.lib"

CROSS_COMPILER = "{arch}-w64-mingw32ucrt-gcc"
CROSS_ARCHIVER = "{arch}-w64-mingw32ucrt-ar"
ZIG_TARGET = "{arch}-windows-gnu"
MUSL: tuple[str, str] | None = None

exported_functions, joined = coff.exported_functions, joining.joined


def linkable(code: bytes, old: str, new: str, *, shared: bool) -> bytes:
    """Each DLL has its own copy of every function."""
    return coff.from_elf(reading.renamed(code, old, new, shared=False))


def system_glue() -> str:
    return (files(__package__) / "glue.h").read_text()


def link(
    tools: Tools, folder: Path, name: str, objects: Sequence[str], exported: Iterable[str]
) -> None:
    (folder / "exports.def").write_text("\n".join(["EXPORTS", *exported, ""]))
    sources = "glue.c", *objects, "exports.def"
    flags = "-O2", "-g0", "-s", "-shared", f"-Wl,--out-implib,{name}.lib"
    tools.cc(folder, *flags, *sources, "-o", f"{name}.dll", "-ladvapi32", "-lntdll")
