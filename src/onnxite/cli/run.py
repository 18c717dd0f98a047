"""`onnxite run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from onnxite.cli import common
from onnxite.cli.precision import Calibration, MaxError, Narrowing, Precision
from onnxite.tools import sources, tensors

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
    inputs: common.Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save as .npz; or one as .npy or .pb."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option("--tensor", metavar="NAME", help="Compute this, in place of the outputs."),
    ] = None,
    dims: common.Dims = None,
    seed: common.Seed = 0,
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
      onnxite run model.onnx -i x=image.npy -o out.npz
      onnxite run model.onnx --dim sequence=16 --tensor hidden --json
    """
    path, narrowing = sources.locate(source), Narrowing(precision, calibration, max_error)
    common.check_named([output], path, inputs, narrowing)
    model = common.open_model(path, narrowing, threads, shapes, only)
    if output is not None:
        tensors.check_destination(output, len(model.outputs))
    _, results = common.run_once(model, inputs, dims, seed)
    if output is not None:
        tensors.write_tensors(output, results)
    if as_json:
        common.say_json({"outputs": {name: _summary(value) for name, value in results.items()}})
        return
    for name, value in results.items():
        common.say(f"{name}: {_describe(value)}")
