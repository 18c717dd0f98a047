"""`onnxite profile`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxite.cli import common
from onnxite.cli.given import Dims, Given, Inputs, Mean, Seed, Std, Texts
from onnxite.cli.precision import Calibration, MaxError, Narrowing, Precision
from onnxite.model import Model
from onnxite.profiling.report import html_report, loops_by_kernel
from onnxite.runtime.artifact import write_atomically
from onnxite.tools import sources


def _loops(model: Model, feeds: dict[str, Any]) -> str:
    """The loops of the very code that serves these feeds. An artifact has none."""
    from onnxite.driver import compiler

    variants = model._variants
    if variants.recipe is None:
        return ""
    recipe = variants.recipe.with_shapes(variants.overrides_of(model._execute(feeds, None)[0]))
    return compiler.stage_text(recipe.graph(), recipe.options, "loops")


def profile(
    source: common.Location,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with a roofline plot.")
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace.")
    ] = None,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="How many kernels to list.")] = 20,
    seconds: Annotated[
        float, typer.Option(min=0, max=1e6, metavar="S", help="How long to run.")
    ] = 1.0,
    inputs: Inputs = None,
    texts: Texts = None,
    mean: Mean = None,
    std: Std = None,
    dims: Dims = None,
    seed: Seed = 0,
    shapes: common.Shapes = None,
    precision: Precision = None,
    calibration: Calibration = None,
    max_error: MaxError = None,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Time each fused kernel, against this machine's measured peaks.

    \b
    Examples:
      onnxite profile model.onnx --html report.html
      onnxite profile model.onnx --dim sequence=128 --trace trace.json
    """
    path, narrowing = sources.locate(source), Narrowing(precision, calibration, max_error)
    given = Given(inputs, texts, mean, std, dims, seed)
    common.check_named([trace, html], path, given.files(path), narrowing)
    model = common.open_model(path, narrowing, threads, shapes)
    feeds = given.run_once(model, path)[0]
    loops = "" if html is None else _loops(model, feeds)
    found = model._profile(feeds, seconds)
    if trace is not None:
        write_atomically(trace, [json.dumps(found.chrome_trace()).encode()])
    if html is not None:
        page = html_report(found, source, loops_by_kernel(loops))
        write_atomically(html, [page.encode(errors="replace")])
    common.say_json(found.to_json()) if as_json else common.say(found.table(top))
