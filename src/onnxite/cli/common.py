"""The options, inputs and output that the commands share."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import onnxite
from onnxite.api import compile_with
from onnxite.cli.precision import Narrowing, describe_widened
from onnxite.driver.guard import Output, check_outputs
from onnxite.errors import InputError
from onnxite.tools import feeds, sources, tensors


class Exit(IntEnum):
    MISMATCH = 1
    USAGE = 2
    BAD_MODEL = 3
    UNSUPPORTED = 4
    RUN_FAILED = 5
    BUG = 70


Location = Annotated[
    str, typer.Argument(metavar="MODEL", help="An .onnx or .oxt file, or hf:OWNER/REPO/FILE.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="A .npy, .npz or .pb file, or a data set's folder. Inputs not given are made up.",
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="A symbolic dimension of made-up inputs."),
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of made-up inputs.")]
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


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, (np.ndarray, np.generic)):
        return _strict(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def say_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(_strict(report), indent=2))


def parse_pairs(specs: Sequence[str] | None, pattern: str, form: str) -> dict[str, str]:
    pairs = {}
    for spec in specs or ():
        if not (match := re.fullmatch(rf"(.+)=\s*({pattern})\s*", spec, re.ASCII)):
            raise InputError(f"expected {form}, got {spec!r}")
        pairs[match[1]] = match[2]
    return pairs


def parse_shapes(specs: Sequence[str] | None) -> dict[str, list[int | str | None]] | None:
    def dim(text: str) -> int | str | None:
        return int(text) if text.isdigit() else None if text in ("?", "-1") else text

    size = r"(?:\d+|-1|\?|(?!x\d)[A-Za-z_]\w*)"
    pairs = parse_pairs(specs, rf"\[?(?:{size}(?:\s*,\s*{size})*)?\]?", "--shape INPUT=1,3,h,w")
    return {n: [dim(d) for d in re.findall(r"[-\w?]+", text)] for n, text in pairs.items()} or None


def check_named(
    outputs: Sequence[Path | None], source: Path, inputs: Sequence[str] | None, narrowing: Narrowing
) -> None:
    """Refuse any of these options' files that must not be written."""
    reads = chain(sources.files_of(source), tensors.files_of(inputs or ()), narrowing.files())
    check_outputs([Output(path) for path in outputs if path is not None], reads)


def open_model(
    path: Path,
    narrowing: Narrowing,
    threads: int | None = None,
    shapes: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    **keeping: Any,
) -> onnxite.Model:
    if sources.is_artifact(path):
        if shapes or outputs or keeping or narrowing.is_asked:
            raise InputError(
                "an artifact is compiled already: "
                "its shapes, outputs, state and precision cannot change"
            )
        return onnxite.load(path, threads=threads)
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


def run_once(
    model: onnxite.Model, inputs: Sequence[str] | None, dims: Sequence[str] | None, seed: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs that the options mean, and their outputs. Made-up ones are announced."""
    given = tensors.read_inputs(inputs or (), feeds.input_names(model))
    sizes = {name: int(size) for name, size in parse_pairs(dims, r"\d+", "--dim NAME=SIZE").items()}
    fed, results = feeds.complete(model, given, sizes, seed)
    if made := [f"{name}{list(x.shape)}" for name, x in fed.items() if name not in given]:
        more = f" and {len(made) - 4} more" * (len(made) > 4)
        complain(f"made up, with seed {seed}: {', '.join(made[:4])}{more}")
    return fed, results
