"""The tools, flags and file names of a C library."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path

from onnxite.platforms.elf import joining, reading
from onnxite.platforms.interface import Tools

STATIC_LIBRARIES: tuple[str, ...] = ("lib{name}.a",)
SHARED_LIBRARIES: tuple[str, ...] = ("lib{name}.so",)
SYSTEM_LIBRARIES: tuple[str, ...] = ("c", "m", "dl", "rt", "gcc", "pthread")
ADVICE = "Link with -l{name}; for the static library add -lm -pthread."
EXAMPLE_LIBRARIES = "lib{name}.a -lm -pthread"

CROSS_COMPILER = "{arch}-linux-gnu-gcc"
CROSS_ARCHIVER = "{arch}-linux-gnu-ar"
ZIG_TARGET = "{arch}-linux-gnu.2.17"  # the oldest glibc that the library is to run on
MUSL: tuple[str, str] | None = "{arch}-linux-musl-gcc", "{arch}-linux-musl"

exported_functions, linkable, joined = reading.exported_functions, reading.renamed, joining.joined


def system_glue() -> str:
    return "\n".join((files(__package__) / x).read_text() for x in ("glue.h", "resources.h"))


def link(
    tools: Tools, folder: Path, name: str, objects: Sequence[str], exported: Iterable[str]
) -> None:
    """All but the `exported` functions are hidden already."""
    members, shared = ["glue.o", *objects], f"lib{name}.so"
    tools.cc(folder, "-O2", "-g0", "-fPIC", "-c", "glue.c", "-o", "glue.o")
    tools.ar(folder, "rcs", f"lib{name}.a", *members)
    # `nodelete`: the pool's threads and its fork handler outlive a dlclose.
    flags = f"-Wl,-soname,{shared}", "-Wl,-z,nodelete", "-Wl,-z,defs", "-lm", "-pthread"
    tools.cc(folder, "-shared", "-s", *members, "-o", shared, *flags)
