"""The options that narrow a model, which every command that compiles takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from onnxite.calibration.feeds import LabelledFeeds
from onnxite.dtypes import PRECISIONS
from onnxite.tools import sources, tensors

Precision = Annotated[
    str | None,
    typer.Option(metavar="NAME", help=f"Of the products: {', '.join(PRECISIONS)}. By default f32."),
]
Calibration = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE", help="Typical inputs: a file for each run, or a folder of them."),
]
MaxError = Annotated[
    float | None,
    typer.Option(
        min=0, metavar="E", help="Keep layers wider until the calibration's error is within this."
    ),
]


class Narrowing(NamedTuple):
    precision: str | None = None
    calibration: Sequence[str] | None = None
    max_error: float | None = None

    @property
    def is_asked(self) -> bool:
        return self != Narrowing() and self != Narrowing(calibration=[])

    def files(self) -> Iterator[Path]:
        return tensors.files_of(tensors.each_run(self.calibration or ()))

    def feeds(self, model: Path) -> Iterator[LabelledFeeds]:
        names = sources.required_inputs(model)
        for spec in tensors.each_run(self.calibration or ()):
            yield LabelledFeeds(repr(spec), tensors.read_inputs([spec], names))

    def arguments(self, model: Path) -> dict[str, Any]:
        return {
            "precision": "f32" if self.precision is None else self.precision,
            "calibration": self.feeds(model) if self.calibration else None,
            "max_error": self.max_error,
        }


def describe_widened(widened: Mapping[str, str]) -> str:
    return "\n".join(f"kept at {precision}: {name}" for name, precision in widened.items())
