"""`onnxite bench`."""

from __future__ import annotations

import time
from enum import StrEnum
from typing import Annotated, Any

import typer

from onnxite.cli import common
from onnxite.cli.given import Dims, Given, Inputs, Mean, Seed, Std, Texts
from onnxite.cli.precision import Calibration, MaxError, Narrowing, Precision
from onnxite.errors import InputError
from onnxite.runtime import artifact
from onnxite.tools import peers, sources
from onnxite.tools.bench import race
from onnxite.tools.verify import trial


class Rival(StrEnum):
    ONNXRUNTIME = peers.Peer.ONNXRUNTIME


def bench(
    source: common.Location,
    against: Annotated[Rival | None, typer.Option(help="Time this engine too, in turns.")] = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=1e6, metavar="S", help="How long to run each engine.")
    ] = 2.0,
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
    """Time a model, alone or beside ONNX Runtime.

    \b
    Examples:
      onnxite bench model.onnx --against onnxruntime --threads 1
      onnxite bench model.oxt -i inputs.npz --json
    """
    path, narrowing = sources.locate(source), Narrowing(precision, calibration, max_error)
    given = Given(inputs, texts, mean, std, dims, seed)
    if against and artifact.is_artifact(path):
        raise InputError(f"{against} cannot run an artifact: give the model that it came from")
    start = time.perf_counter()
    model = common.open_model(path, narrowing, threads, shapes)
    loading = time.perf_counter() - start
    feeds, results = given.run_once(model, path)
    engines: dict[str, peers.Run] = {"onnxite": model.run}
    report: dict[str, Any] = {"threads": model.threads, "load_seconds": loading}
    if against:
        rival = engines[against] = peers.load(peers.Peer(against), path, threads=model.threads)
        compared = trial(against, feeds, results, rival(feeds), None)
        worst = max((found.error for found in compared.outputs.values()), default=0)
        report |= {"error": worst, "matches": not compared.wrong}
    timings = race(engines, feeds, seconds)
    report["engines"] = {name: timing._asdict() for name, timing in timings.items()}
    if against:
        report["speedup"] = timings[against].median_ms / timings["onnxite"].median_ms
    if as_json:
        common.say_json(report)
    else:
        common.say(f"ready in {loading:.2f} s; {model.threads} thread(s)")
        common.say(f"{'':12}{'median ms':>11}{'best':>11}{'90%':>11}{'runs':>9}")
        for name, t in timings.items():
            common.say(f"{name:12}{t.median_ms:11.3f}{t.best_ms:11.3f}{t.p90_ms:11.3f}{t.runs:9}")
        if against:
            common.say(f"{report['speedup']:.2f}x the speed of {against}; error {worst:.1e}")
    if against and compared.wrong and model.precision == "f32":
        common.complain(f"{compared.wrong[0]!r} differs from {against}'s: try `onnxite verify`")
        raise typer.Exit(common.Exit.MISMATCH)
