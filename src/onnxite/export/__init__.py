"""A program as a C library that needs only the system's own libraries."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from onnxite import platforms
from onnxite.driver.guard import Output, check_outputs
from onnxite.errors import InputError
from onnxite.export import c_files, ownership
from onnxite.export.interface import Interface
from onnxite.export.staging import staged
from onnxite.export.templates import public_functions
from onnxite.export.toolchain import Toolchain
from onnxite.runtime import abi, artifact, fleet
from onnxite.runtime.program import Program


def _build(program: Program, interface: Interface, toolchain: Toolchain, folder: Path) -> None:
    platform = platforms.named(program.platform)
    name, linking = interface.name, platform.linking()
    # Libraries whose runtimes are the same code name them alike, and so share one thread pool.
    runtime = f"{abi.RUNTIME_TABLE}_{hashlib.sha256(program.runtime).hexdigest()[:12]}"
    builds = fleet.builds(program)
    entries = [f"{abi.ENTRY}{i}_{name}" for i in range(len(builds))]
    stamp = ownership.stamp_of(program.weights.data)
    objects = {
        f"kernels{i or ''}.o": linking.linkable(build.code, abi.ENTRY, entries[i], shared=False)
        for i, build in enumerate(builds)
    }
    objects["runtime.o"] = linking.linkable(
        program.runtime, abi.RUNTIME_TABLE, runtime, shared=True
    )
    texts = {
        f"{name}.h": c_files.header(interface, program),
        "example.c": c_files.example(interface, program),
        "glue.c": c_files.glue(interface, program, entries=entries, runtime=runtime, stamp=stamp),
    }
    for file, content in (objects | {n: text.encode() for n, text in texts.items()}).items():
        (folder / file).write_bytes(content)
    with (folder / f"{name}.weights").open("wb") as weights:
        weights.writelines([program.weights.data, stamp.encode()])

    functions = public_functions(name, platform, has_state=bool(program.plan.states))
    linking.link(toolchain, folder, name, [*objects], [*sorted(functions), runtime])


def destinations(
    directory: Path, name: str, reads: Iterable[Path] = (), platform: str = platforms.DEFAULT
) -> list[Path]:
    """The files that an export may write. An example that the user has edited is left to them."""
    if platform in platforms.GUESTS:
        raise InputError("WebAssembly is exported alone, and from a model's own file")
    if os.path.exists(directory) and not os.path.isdir(directory):
        raise InputError(f"cannot write to {str(directory)!r}: it is not a folder")
    example, system = directory / "example.c", platforms.named(platform)
    linking, is_shared = system.linking(), partial(ownership.is_shared_library, name, system)
    tests: dict[Path, Callable[[Path], bool]] = {
        directory / f"{name}.weights": ownership.is_weights,
        **{
            directory / x.format(name=name): ownership.is_static_library
            for x in linking.STATIC_LIBRARIES
        },
        **{directory / x.format(name=name): is_shared for x in linking.SHARED_LIBRARIES},
        directory / f"{name}.h": partial(ownership.is_unedited, "header.h", system),
        example: partial(ownership.began_as_example, system),
    }
    check_outputs([Output(path, partial(test, path)) for path, test in tests.items()], reads)
    if os.path.exists(example) and not ownership.is_unedited("example.c", system, example):
        del tests[example]
    return list(tests)


def export(program: Program, directory: Path, name: str, *, musl: bool = False) -> list[Path]:
    """Write the library's files and return their paths. None appears until all are built."""
    interface = Interface.of(program.plan, name)
    paths = destinations(directory, name, platform=program.platform)
    artifact.check_weights(program)
    toolchain = Toolchain.find(program.arch, program.platform, musl=musl)
    with staged(directory, paths) as scratch:
        _build(program, interface, toolchain, scratch)
    return paths
