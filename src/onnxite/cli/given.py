"""The options that give a model its inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from onnxite.cli.common import complain, parse_pairs
from onnxite.errors import InputError
from onnxite.model import Model
from onnxite.tools import feeds, sources, tensors
from onnxite.tools.files import reading
from onnxite.tools.files.context import SIDE_FILES, Context

Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="A picture, a sound, a table, tensors, or a data set's folder. The rest is made up.",
    ),
]
Texts = Annotated[
    list[str] | None,
    typer.Option("--text", metavar="TEXT", help="For the tokenizer.json beside the model."),
]
Mean = Annotated[str | None, typer.Option(metavar="R,G,B", help="To take off a picture's values.")]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="To divide them by afterwards.")]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="A symbolic dimension of made-up inputs."),
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of made-up inputs.")]


def _numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        numbers = [float(word) for word in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"expected {flag} 0.485,0.456,0.406, got {text!r}")
    return numbers


class Given(NamedTuple):
    inputs: Sequence[str] | None
    texts: Sequence[str] | None
    mean: str | None
    std: str | None
    dims: Sequence[str] | None
    seed: int

    @property
    def is_asked(self) -> bool:
        return any((self.inputs, self.texts, self.mean, self.std, self.dims))

    def files(self, model: Path) -> Iterator[Path]:
        yield from tensors.files_of(self.inputs or ())
        yield from (
            folder / file for folder in sources.homes(model.absolute()) for file in SIDE_FILES
        )

    def run_once(self, model: Model, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs that the options mean, and their outputs. Made-up ones are announced."""
        scales = _numbers("--mean", self.mean), _numbers("--std", self.std)
        context = Context(path, model.inputs, complain, *scales)
        given = reading.read(self.inputs or (), self.texts or (), model.overridable, context)
        pairs = parse_pairs(self.dims, r"\d+", "--dim NAME=SIZE")
        sizes = {name: int(size) for name, size in pairs.items()}
        fed, results = feeds.complete(model, given, sizes, self.seed)
        if made := [f"{name}{list(x.shape)}" for name, x in fed.items() if name not in given]:
            more = f" and {len(made) - 4} more" * (len(made) > 4)
            complain(f"made up, with seed {self.seed}: {', '.join(made[:4])}{more}")
        return fed, results
