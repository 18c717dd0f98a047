"""Objects to one object, and to a module, with the linker in Zig's wheel."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Container, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from onnxite.errors import UnsupportedError
from onnxite.platforms.web.system_calls import IMPORTS

PAGE_BYTES = 1 << 16
MOST_PAGES = 1 << 16
STACK_BYTES = 1 << 20  # of each thread
FIRST_PAGES = 2 * STACK_BYTES // PAGE_BYTES  # the first thread's stack, and then the static data

_MATH = (
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp", "expm1", "fmod",
    "log", "log1p", "pow", "sin", "sinh", "tan", "tanh",
)  # fmt: skip
# All that JavaScript provides. A call of anything else fails here, and not in a user's page.
_PROVIDED = (*IMPORTS, "free", "malloc", *_MATH, *(f"{x}f" for x in _MATH))


def require_linker() -> None:
    if find_spec("ziglang") is None:
        raise UnsupportedError("WebAssembly needs Onnxite's `link` extra: pip install ziglang")


def _link(objects: Sequence[bytes], *flags: str) -> bytes:
    require_linker()
    with tempfile.TemporaryDirectory() as scratch:
        folder, names = Path(scratch), [f"{number}.o" for number in range(len(objects))]
        for name, code in zip(names, objects, strict=True):
            (folder / name).write_bytes(code)
        (folder / "provided").write_text("\n".join(_PROVIDED))
        # In a file, since a command line has a limit. A mismatch of signatures is only a warning.
        (folder / "arguments").write_text("\n".join([*names, *flags, "--fatal-warnings"]))
        command = sys.executable, "-m", "ziglang", "wasm-ld", "@arguments", "-o", "linked"
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            raise UnsupportedError(f"linking WebAssembly failed:\n{done.stderr.strip()}")
        return (folder / "linked").read_bytes()


def joined(objects: Sequence[bytes], _: Container[str], /) -> bytes:
    """Nothing need be hidden: a module holds one model, and exports only what it is told to."""
    return _link(objects, "--relocatable")


def module(objects: Sequence[bytes], exported: Iterable[str]) -> bytes:
    """It imports a shared memory, so that the same file serves one thread and many."""
    return _link(
        objects,
        *(f"--export={name}" for name in (*exported, "__stack_pointer")),
        "--export-table",
        "--no-entry",
        "--strip-all",
        "--allow-undefined-file=provided",
        "--import-memory",
        "--shared-memory",
        f"--initial-memory={FIRST_PAGES * PAGE_BYTES}",
        f"--max-memory={MOST_PAGES * PAGE_BYTES}",
        "--stack-first",  # so an overflow traps, and no data has a low address
        f"-zstack-size={STACK_BYTES}",
    )
