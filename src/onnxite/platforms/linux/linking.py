"""The tools, flags and file names of a C library."""

from __future__ import annotations

from importlib.resources import files

from onnxite.platforms.linux import elf, joining

STATIC_LIBRARY = "lib{name}.a"
SHARED_LIBRARY = "lib{name}.so"
SYSTEM_LIBRARIES: tuple[str, ...] = ("c", "m", "dl", "rt", "gcc", "pthread")

CROSS_COMPILER = "{arch}-linux-gnu-gcc"
CROSS_ARCHIVER = "{arch}-linux-gnu-ar"
ZIG_TARGET = "{arch}-linux-gnu.2.17"  # the oldest glibc that the library is to run on
MUSL_COMPILER = "{arch}-linux-musl-gcc"
MUSL_ZIG_TARGET = "{arch}-linux-musl"

COMPILE_FLAGS: tuple[str, ...] = ("-fPIC",)
# `nodelete`: the pool's threads and its fork handler outlive a dlclose.
SHARED_FLAGS: tuple[str, ...] = (f"-Wl,-soname,{SHARED_LIBRARY}", "-Wl,-z,nodelete", "-Wl,-z,defs")
LIBRARY_FLAGS: tuple[str, ...] = ("-lm", "-pthread")

exported_functions, renamed, joined = elf.exported_functions, elf.renamed, joining.joined


def system_glue() -> str:
    return "\n".join((files(__package__) / x).read_text() for x in ("glue.h", "resources.h"))
