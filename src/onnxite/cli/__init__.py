"""The `onnxite` command. Each subcommand is a thin layer over the library."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

import onnxite
from onnxite.cli import bench, chat, deploy, inspect, profile, run, verify
from onnxite.cli.common import Command, Exit, complain
from onnxite.errors import InputError, ModelError, OnnxiteError, UnsupportedError

_EXITS = {
    InputError: Exit.USAGE,
    ModelError: Exit.BAD_MODEL,
    UnsupportedError: Exit.UNSUPPORTED,
    OnnxiteError: Exit.RUN_FAILED,
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run.run, inspect.inspect, verify.verify, bench.bench, profile.profile, chat.chat):
    app.command(cls=Command)(command)
deploy.register(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onnxite {onnxite.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile ONNX models to native code.

    MODEL is an .onnx file, a folder that holds model.onnx, an .oxt artifact, or
    hf:OWNER/REPO[@REVISION][/FILE].

    \b
    Examples:
      onnxite run model.onnx -i photo.jpg
      onnxite verify hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx
      onnxite profile model.onnx --html report.html

    \b
    Exit codes:
      0 done              2 bad option or input   4 unsupported model   70 a bug in Onnxite
      1 outputs differ    3 bad model             5 the run failed
    """


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="onnxite")
    except OnnxiteError as error:
        complain(f"error: {error}")
        sys.exit(next(code for kind, code in _EXITS.items() if isinstance(error, kind)))
    except MemoryError:
        complain("error: out of memory")
        sys.exit(Exit.RUN_FAILED)
    except Exception as error:
        if os.environ.get("ONNXITE_TRACEBACK"):
            raise
        complain(f"internal error: {type(error).__name__}: {error}")
        complain("This is a bug in Onnxite. Set ONNXITE_TRACEBACK=1 to see where it happened.")
        sys.exit(Exit.BUG)
