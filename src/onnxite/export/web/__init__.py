"""A model as a JavaScript module with WebAssembly, for a page, a worker or Node."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from onnxite.driver.guard import Output, check_outputs
from onnxite.driver.recipe import Recipe
from onnxite.errors import InputError
from onnxite.export import ownership
from onnxite.export.staging import staged
from onnxite.export.web import description, seals, texts
from onnxite.platforms.web import linking
from onnxite.runtime import abi
from onnxite.runtime.program import Program

PAGE = "{name}.html"
_PLAIN, _RELAXED, _WEIGHTS = "{name}.wasm", "{name}.relaxed.wasm", "{name}.weights"
_SCRIPT, _TYPES, _MODULE_TYPES = "{name}.mjs", "{name}.d.ts", "{name}.d.mts"
_IS_OURS: dict[str, Callable[[Path], bool]] = {
    _WEIGHTS: ownership.is_weights,
    _PLAIN: seals.is_intact,
    _RELAXED: seals.is_intact,
    _SCRIPT: seals.is_intact,
    _TYPES: seals.is_intact,
    _MODULE_TYPES: seals.is_intact,
    PAGE: seals.has_seal,
}


def destinations(directory: Path, name: str, reads: Iterable[Path] = ()) -> list[Path]:
    """The files that an export may write. A page that the user has edited is left to them."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]*", name):
        raise InputError(f"a module's name is letters, digits, _ and -, which {name!r} is not")
    if os.path.exists(directory) and not os.path.isdir(directory):
        raise InputError(f"cannot write to {str(directory)!r}: it is not a folder")
    tests = {directory / file.format(name=name): test for file, test in _IS_OURS.items()}
    check_outputs([Output(path, partial(test, path)) for path, test in tests.items()], reads)
    page = directory / PAGE.format(name=name)
    return [path for path in tests if path != page or not page.exists() or seals.is_intact(page)]


def _module(program: Program) -> bytes:
    code = linking.module([program.code, program.runtime], [abi.ENTRY, abi.RUNTIME_TABLE])
    return seals.sealed_module(code)


def export(recipe: Recipe, directory: Path, name: str) -> list[Path]:
    """Write the files and return their paths. None appears until all are built.

    An engine refuses a whole module for one instruction that it lacks, so there are two: with
    relaxed SIMD and without. They share the weights.
    """
    paths = destinations(directory, name)
    linking.require_linker()
    program = recipe.build()
    facts, stamp = description.of(program), ownership.stamp_of(program.weights.data)
    modules = {_PLAIN: _module(program)}
    del program  # and its weights
    program = recipe.only_for(recipe.options.target.relaxed).build()
    assert (facts, stamp) == (description.of(program), ownership.stamp_of(program.weights.data))
    modules[_RELAXED] = _module(program)

    def module_file(file: str) -> dict[str, str]:
        return {"file": file.format(name=name), "seal": seals.seal_of(modules[file])}

    weights = {"file": _WEIGHTS.format(name=name), "size": program.weights.size, "stamp": stamp}
    facts |= {"plain": module_file(_PLAIN), "relaxed": module_file(_RELAXED), "weights": weights}
    contents = modules | {
        _SCRIPT: seals.sealed_text(texts.script(facts), "// {}"),
        _TYPES: seals.sealed_text(texts.types(facts), "// {}"),
        # TypeScript looks here for the types of an .mjs file.
        _MODULE_TYPES: seals.sealed_text(f'export * from "./{name}.js";\n', "// {}"),
        PAGE: seals.sealed_text(texts.page(name), "<!-- {} -->"),
    }
    with staged(directory, paths) as scratch:
        for file, content in contents.items():
            (scratch / file.format(name=name)).write_bytes(content)
        with (scratch / _WEIGHTS.format(name=name)).open("wb") as opened:
            opened.writelines([program.weights.data, stamp.encode()])
    return paths
