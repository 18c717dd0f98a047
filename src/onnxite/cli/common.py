"""The options, inputs and output that the commands share."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import onnxite
from onnxite.api import compile_with
from onnxite.cli.precision import Narrowing, describe_widened
from onnxite.driver.guard import Output, check_outputs
from onnxite.driver.settings import RunSettings
from onnxite.driver.variants import Variants
from onnxite.errors import InputError
from onnxite.runtime import artifact
from onnxite.tools import sources
from onnxite.tools.files.writing import for_json


class Command(TyperCommand):
    """It refuses two values for an option that takes one, of which Typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if (
                not (option.multiple or getattr(option, "is_flag", True))
                and given.count(option) > 1
            ):
                raise InputError(f"{option.opts[0]} is given twice, and takes one value")
        return super().parse_args(ctx, args)


class Exit(IntEnum):
    MISMATCH = 1
    USAGE = 2
    BAD_MODEL = 3
    UNSUPPORTED = 4
    RUN_FAILED = 5
    BUG = 70


Location = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An .onnx or .oxt file, or hf:OWNER/REPO[@REVISION][/FILE]."
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=1,3,h,w", help="Compile for this shape of an input."),
]
Threads = Annotated[
    int | None, typer.Option("--threads", "-t", min=1, metavar="N", help="By default, all cores.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _printable(text: str) -> str:
    """A model's names must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], text)


def say(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(_printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end)


def complain(text: str) -> None:
    print(_printable(text), file=sys.stderr)


def say_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(for_json(report), indent=2))


def parse_pairs(specs: Sequence[str] | None, pattern: str, form: str) -> dict[str, str]:
    pairs = {}
    for spec in specs or ():
        if not (match := re.fullmatch(rf"(.+)=\s*({pattern})\s*", spec, re.ASCII)):
            raise InputError(f"expected {form}, got {spec!r}")
        if match[1] in pairs:
            raise InputError(f"{form.split()[0]} gives {match[1]!r} twice")
        pairs[match[1]] = match[2]
    return pairs


def parse_shapes(specs: Sequence[str] | None) -> dict[str, list[int | str | None]] | None:
    def dim(text: str) -> int | str | None:
        return int(text) if text.isdigit() else None if text in ("?", "-1") else text

    size = r"(?:\d+|-1|\?|(?!x\d)[A-Za-z_]\w*)"
    pairs = parse_pairs(specs, rf"\[?(?:{size}(?:\s*,\s*{size})*)?\]?", "--shape INPUT=1,3,h,w")
    return {n: [dim(d) for d in re.findall(r"[-\w?]+", text)] for n, text in pairs.items()} or None


def check_named(
    outputs: Sequence[Path | None], source: Path, inputs: Iterable[Path], narrowing: Narrowing
) -> None:
    """Refuse any of these options' files that must not be written."""
    reads = chain(sources.files_of(source), inputs, narrowing.files())
    check_outputs([Output(path) for path in outputs if path is not None], reads)


def open_model(
    path: Path,
    narrowing: Narrowing,
    threads: int | None = None,
    shapes: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    *,
    any_cpu: bool = False,
    **keeping: Any,
) -> onnxite.Model:
    if artifact.is_artifact(path):
        if shapes or outputs or keeping or narrowing.is_asked:
            raise InputError(
                "an artifact is compiled already: "
                "its shapes, outputs, state and precision cannot change"
            )
        program = artifact.read_guarded(path, verify_weights=False, any_cpu=any_cpu)
        return onnxite.Model(Variants(program, None, RunSettings(threads)))
    model = compile_with(
        path,
        threads=threads,
        shapes=parse_shapes(shapes),
        outputs=outputs or None,
        keep_recipe=True,
        **narrowing.arguments(path),
        **keeping,
    )
    if model.widened:
        complain(describe_widened(model.widened))
    return model
