"""Speed and error in narrower arithmetic, beside float32 and beside each peer's own way to it."""

import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engines import OURS
from benchmarks.measure import Effort
from benchmarks.process import EngineError, EngineProcess
from benchmarks.report import machine
from benchmarks.workloads import ZooModel, relative_rms
from benchmarks.zoo import quantized

_TRANSFORMERS = "minilm", "distilbert", "vit-base", "smollm2-135m"
_CONVOLUTIONAL = "resnet50", "mobilenetv2"
_OTHERS = "inception_v1", "silero-vad", "ocr-det", "ocr-rec", "piper"


class Entrant(NamedTuple):
    engine: str
    path: Path
    options: dict[str, Any]


class Way(NamedTuple):
    models: tuple[str, ...]
    options: Callable[[ZooModel], dict[str, Any]]
    peers: Callable[[ZooModel], list[Entrant]]


def _quantized(model: ZooModel, quantize: Callable[[Path, Path], object]) -> Path:
    """Made once, and kept beside the model."""
    path = model.path.with_name(f"{quantize.__name__}.onnx")
    if not path.exists():
        quantize(model.path.parent, unfinished := path.with_suffix(".part"))
        unfinished.replace(path)
    return path


def _calibrated(model: ZooModel) -> dict[str, Any]:
    return {"precision": "int8", "calibration": quantized.calibration_pictures(model.path.parent)}


def _on_qdq(model: ZooModel) -> list[Entrant]:
    path = _quantized(model, quantized.static_int8)
    return [Entrant(engine, path, {}) for engine in ("onnxruntime", "openvino")]


WAYS = {
    "bf16": Way(
        (*_TRANSFORMERS, *_CONVOLUTIONAL, *_OTHERS),
        lambda _: {"precision": "bf16"},
        lambda model: [Entrant("openvino", model.path, {"exact": False})],
    ),
    "int8": Way(
        _TRANSFORMERS,
        lambda _: {"precision": "int8"},
        lambda model: [Entrant("onnxruntime", _quantized(model, quantized.dynamic_int8), {})],
    ),
    "calibrated": Way(_CONVOLUTIONAL, _calibrated, _on_qdq),
    "int4": Way(_TRANSFORMERS, lambda _: {"precision": "int4"}, lambda _: []),
}


def _error(process: EngineProcess, model: ZooModel) -> float:
    """The relative RMS error of the first output, over all data sets."""
    got, want = [], []
    for workload in map(model.workload, model.sets):
        process.call("feed", workload.feeds)
        got.append(process.call("outputs")[0].ravel())
        want.append(next(iter(workload.expected.values())).ravel())
    if [*map(len, got)] != [*map(len, want)]:
        return float("inf")
    return relative_rms([np.concatenate(want)], [np.concatenate(got)])


def _race(
    entrants: Sequence[Entrant], model: ZooModel, threads: int, data_set: int, effort: Effort
) -> list[tuple[float, float]]:
    """The milliseconds and the error of each. A peer that refuses the model is left out."""
    with ExitStack() as stack:
        errors: dict[EngineProcess, float] = {}
        for engine, path, options in entrants:
            process = stack.enter_context(EngineProcess())
            try:
                process.call("load", engine, str(path), threads, options)
                errors[process] = _error(process, model)
            except EngineError as error:
                if engine == OURS:
                    raise
                print(f"{engine} on {model.name}: {error}", file=sys.stderr)
                continue
            process.call("feed", model.workload(data_set).feeds)
        times: dict[EngineProcess, list[float]] = {process: [] for process in errors}
        for _ in range(effort.rounds):
            for process, own in times.items():
                turn = process.call("time", effort.seconds)
                own += turn[1:] or turn
        return [(1000 * statistics.median(times[p]), error) for p, error in errors.items()]


def report(
    way: Way, models: Sequence[ZooModel], threads: Sequence[int], data_set: int, effort: Effort
) -> None:
    print(f"{machine()}.\n")
    print(
        "| Model | Threads | ms | Over our f32 | Over the faster peer | Error | The peers' least |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    for model in models:
        ours = [Entrant(OURS, model.path, options) for options in (way.options(model), {})]
        for count in threads:
            (ms, error), (wide, _), *peers = _race(
                [*ours, *way.peers(model)], model, count, data_set, effort
            )
            lead = f"{min(time for time, _ in peers) / ms:.2f}x" if peers else ""
            theirs = f"{min(error for _, error in peers):.2g}" if peers else ""
            cells = (
                model.name,
                count,
                f"{ms:.3g}",
                f"{wide / ms:.2f}x",
                lead,
                f"{error:.2g}",
                theirs,
            )
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
