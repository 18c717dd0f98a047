"""`python -m onnxite.ort`: run a program that was written for ONNX Runtime, with no edit."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxite.errors import OnnxiteError
from onnxite.ort import install


class _Once(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            parser.error(f"{flag} is given twice")
        setattr(namespace, self.dest, value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m onnxite.ort",
        "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGUMENTS]",
        "Run a program that was written for ONNX Runtime on Onnxite.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("--compare", action="store_true", help="run each call on both, and end with a table")
    add("--threads", action=_Once, type=int, metavar="N", help="for sessions that name none")
    add("--precision", action=_Once, metavar="NAME", help="f32, bf16, int8 or int4")
    add("--artifacts", action=_Once, metavar="DIR", help="a folder to fill, or to start from")
    add("--target", action=_Once, metavar="CPU", help="what to compile for")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    add("script", nargs=argparse.REMAINDER, default=[], help="a script, and its arguments")
    return parser


def main() -> None:
    parser = _parser()
    options = vars(parser.parse_args())
    module, script = options.pop("module", []), options.pop("script")
    if not (command := [*module, *script[script[:1] == ["--"] :]]):
        parser.error("name a script or a module")
    try:
        text = b"" if module else Path(command[0]).read_bytes()
        install(**options)
    except (OSError, OnnxiteError) as error:
        parser.error(str(error))
    sys.argv[:] = command
    # It stays, as with `python SCRIPT`, since threads and exit handlers may outlive its body.
    program = sys.modules["__main__"] = ModuleType("__main__")
    if module:
        vars(runpy)["_run_module_as_main"](command[0])  # what `python -m` itself calls
        return
    program.__file__ = os.path.abspath(command[0])
    sys.path[: not sys.flags.safe_path] = [os.path.dirname(os.path.realpath(command[0]))]
    exec(compile(text, program.__file__, "exec", dont_inherit=True), vars(program))


if __name__ == "__main__":
    main()
