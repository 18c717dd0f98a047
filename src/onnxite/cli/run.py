"""`onnxite run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from onnxite.cli import common
from onnxite.cli.given import Dims, Given, Inputs, Mean, Seed, Std, Texts
from onnxite.cli.precision import Calibration, MaxError, Narrowing, Precision
from onnxite.tools import meanings, sources
from onnxite.tools.files import writing

_SHOWN = 6


def _summary(value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray):
        items = [_summary(item) for item in value] if isinstance(value, list) else value
        return {"value": items}
    summary = {"dtype": value.dtype.name, "shape": value.shape, "first": value.flat[:_SHOWN]}
    if value.size and not value.dtype.hasobject:
        with np.errstate(all="ignore"):
            summary |= {
                "min": value.min(),
                "mean": value.mean(dtype=np.float64),
                "max": value.max(),
            }
    return summary


def _spell(x: Any) -> str:
    return f"{x:.5g}" if isinstance(x, float) else repr(x)


def _describe(value: Any) -> str:
    if isinstance(value, list):
        shown = [f"\n  {_describe(item)}" for item in value[:_SHOWN]]
        return f"a sequence of {len(value)}{''.join(shown)}"
    if not isinstance(value, np.ndarray):
        return repr(value)
    summary = _summary(value)
    first = [*map(_spell, summary["first"].tolist()), *["..."] * (value.size > _SHOWN)]
    figures = [f"{k} {_spell(summary[k].item())}" for k in ("min", "mean", "max") if k in summary]
    spread = f"  ({', '.join(figures)})" * (bool(figures) and value.size > _SHOWN)
    return f"{value.dtype}{list(value.shape)} = {', '.join(first) or 'empty'}{spread}"


def run(
    source: common.Location,
    inputs: Inputs = None,
    texts: Texts = None,
    mean: Mean = None,
    std: Std = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Save as .csv, .json or .npz; or one as .npy or .pb.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option("--tensor", metavar="NAME", help="Compute this, in place of the outputs."),
    ] = None,
    pool: Annotated[
        meanings.Pooling | None,
        typer.Option(help="Give each text's embedding, from its tokens' vectors."),
    ] = None,
    dims: Dims = None,
    seed: Seed = 0,
    shapes: common.Shapes = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Run a model once, and summarize or save its outputs.

    \b
    Examples:
      onnxite run model.onnx -i photo.jpg
      onnxite run model.onnx -i rows.csv -o scores.csv
      onnxite run model.onnx --text "A sentence." --pool mean -o embedding.json
      onnxite run model.onnx -i x=x.npy -o out.npz
      onnxite run model.onnx --dim sequence=16 --tensor hidden --json
    """
    path, narrowing = sources.locate(source), Narrowing(precision, calibration, max_error)
    given = Given(inputs, texts, mean, std, dims, seed)
    common.check_named([output], path, given.files(path), narrowing)
    model = common.open_model(path, narrowing, threads, shapes, only)
    if output is not None:
        writing.check_destination(output, 1 if pool else len(model.outputs))
    feeds, results = given.run_once(model, path)
    if pool:
        results = {"embedding": meanings.embedding(results, feeds, pool)}
    classes = meanings.top_classes(path, results)
    if output is not None:
        writing.write(output, results)
    if as_json:
        summaries = {name: _summary(value) for name, value in results.items()}
        common.say_json({"outputs": summaries} | ({"classes": classes} if classes else {}))
        return
    for name, value in results.items():
        common.say(f"{name}: {_describe(value)}")
        for row in classes.get(name, ()):
            common.say(f"  {'; '.join(f'{chance:.1%} {label}' for label, chance in row)}")
