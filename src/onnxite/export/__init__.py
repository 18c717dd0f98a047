"""A program as a C library that needs only libc, libm and POSIX threads."""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path

from onnxite.errors import InputError
from onnxite.export import sources
from onnxite.export.interface import Interface
from onnxite.export.symbols import renamed
from onnxite.export.toolchain import Toolchain
from onnxite.runtime import abi
from onnxite.runtime.program import Program

_STAMP_BYTES = 32


def _build(program: Program, interface: Interface, toolchain: Toolchain, folder: Path) -> list[str]:
    name = interface.name
    # Libraries whose runtimes are the same code name them alike, and so share one thread pool.
    runtime = f"{abi.RUNTIME_TABLE}_{hashlib.sha256(program.runtime).hexdigest()[:12]}"
    entry = f"{abi.ENTRY}_{name}"
    stamp = hashlib.sha256(program.weights.data).hexdigest()[:_STAMP_BYTES]
    objects = {
        "kernels.o": renamed(program.code, abi.ENTRY, entry, shared=False),
        "runtime.o": renamed(program.runtime, abi.RUNTIME_TABLE, runtime, shared=True),
    }
    texts = {
        f"{name}.h": sources.header(interface, program),
        "example.c": sources.example(interface),
        "glue.c": sources.glue(interface, program, entry=entry, runtime=runtime, stamp=stamp),
    }
    for file, content in (objects | {n: text.encode() for n, text in texts.items()}).items():
        (folder / file).write_bytes(content)
    with (folder / f"{name}.weights").open("wb") as weights:
        weights.writelines([program.weights.data, stamp.encode()])

    members = ["glue.o", *objects]
    toolchain.cc(folder, "-O2", "-g0", "-fPIC", "-c", "glue.c", "-o", "glue.o")
    toolchain.ar(folder, "rcs", f"lib{name}.a", *members)
    # `nodelete`: the pool's threads and its fork handler outlive a dlclose.
    linking = f"-Wl,-soname,lib{name}.so", "-Wl,-z,nodelete", "-Wl,-z,defs", "-lm", "-pthread"
    toolchain.cc(folder, "-shared", "-s", *members, "-o", f"lib{name}.so", *linking)
    return [f"{name}.weights", f"lib{name}.a", f"lib{name}.so", f"{name}.h", "example.c"]


def export(program: Program, directory: Path, name: str) -> list[Path]:
    """Write the library's files and return their paths. None appears until all are built."""
    interface, toolchain = Interface.of(program.plan, name), Toolchain.find(program.arch)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=directory) as scratch:
            files = _build(program, interface, toolchain, Path(scratch))
            for file in files:
                os.replace(Path(scratch, file), directory / file)
    except OSError as error:
        raise InputError(f"cannot write to {str(directory)!r}: {error.strerror}") from error
    return [directory / file for file in files]
