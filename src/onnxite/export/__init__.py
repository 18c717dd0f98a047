"""A program as a C library that needs only libc, libm and POSIX threads."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from onnxite.driver.guard import Output, check_outputs
from onnxite.errors import InputError
from onnxite.export import c_files, ownership
from onnxite.export.interface import Interface
from onnxite.export.symbols import renamed
from onnxite.export.toolchain import Toolchain
from onnxite.runtime import abi, artifact
from onnxite.runtime.program import Program


def _build(program: Program, interface: Interface, toolchain: Toolchain, folder: Path) -> None:
    name = interface.name
    # Libraries whose runtimes are the same code name them alike, and so share one thread pool.
    runtime = f"{abi.RUNTIME_TABLE}_{hashlib.sha256(program.runtime).hexdigest()[:12]}"
    entry = f"{abi.ENTRY}_{name}"
    stamp = ownership.stamp_of(program.weights.data)
    objects = {
        "kernels.o": renamed(program.code, abi.ENTRY, entry, shared=False),
        "runtime.o": renamed(program.runtime, abi.RUNTIME_TABLE, runtime, shared=True),
    }
    texts = {
        f"{name}.h": c_files.header(interface, program),
        "example.c": c_files.example(interface),
        "glue.c": c_files.glue(interface, program, entry=entry, runtime=runtime, stamp=stamp),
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


def destinations(directory: Path, name: str, reads: Iterable[Path] = ()) -> list[Path]:
    """The files that an export may write. An example that the user has edited is left to them."""
    if os.path.exists(directory) and not os.path.isdir(directory):
        raise InputError(f"cannot write to {str(directory)!r}: it is not a folder")
    example = directory / "example.c"
    tests: dict[Path, Callable[[Path], bool]] = {
        directory / f"{name}.weights": ownership.is_weights,
        directory / f"lib{name}.a": ownership.is_static_library,
        directory / f"lib{name}.so": ownership.is_shared_library,
        directory / f"{name}.h": partial(ownership.is_unedited, "header.h"),
        example: ownership.began_as_example,
    }
    check_outputs([Output(path, partial(test, path)) for path, test in tests.items()], reads)
    if os.path.exists(example) and not ownership.is_unedited("example.c", example):
        del tests[example]
    return list(tests)


def export(program: Program, directory: Path, name: str) -> list[Path]:
    """Write the library's files and return their paths. None appears until all are built."""
    interface, toolchain = Interface.of(program.plan, name), Toolchain.find(program.arch)
    paths = destinations(directory, name)
    artifact.check_weights(program)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=directory) as scratch:
            _build(program, interface, toolchain, Path(scratch))
            for path in paths:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, Path(scratch, path.name))
                os.replace(Path(scratch, path.name), path)
    except OSError as error:
        raise InputError(f"cannot write to {str(directory)!r}: {error.strerror}") from error
    return paths
