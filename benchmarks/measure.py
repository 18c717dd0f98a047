"""Measure several engines on one model, in turns."""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from benchmarks.engines import OURS
from benchmarks.process import EngineError, EngineProcess
from benchmarks.workloads import Workload, ZooModel

MB = 1e6


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: float  # of one engine's turn


@dataclass
class Result:
    """One engine on one workload. With a `failure` it has no latency."""

    failure: str | None = None
    error: float | None = None
    latency_ms: float | None = None
    compile_s: float | None = None
    peak_mb: float | None = None
    resident_mb: float | None = None
    above_baseline_mb: float | None = None


@dataclass(frozen=True)
class Row:
    model: str
    data: str
    threads: int
    results: dict[str, Result]

    @property
    def speedup(self) -> float | None:
        """The faster peer's latency over ours, if both exist."""
        latencies = {name: r.latency_ms for name, r in self.results.items() if r.latency_ms}
        ours = latencies.pop(OURS, None)
        return min(latencies.values()) / ours if ours and latencies else None


def measure(
    model: ZooModel,
    workloads: Sequence[Workload],
    engines: Sequence[str],
    threads: int,
    effort: Effort,
) -> list[Row]:
    """A row per workload, all from one compile by each engine."""
    _fill_page_cache(model.path)
    with ExitStack() as stack:
        processes, loaded = {}, {}
        for engine in engines:
            processes[engine] = stack.enter_context(EngineProcess())
            loaded[engine] = result = Result()
            with _noting_failure(result):
                result.compile_s = processes[engine].call("load", engine, str(model.path), threads)
        rows = []
        for workload in workloads:
            results = {name: Result(r.failure, compile_s=r.compile_s) for name, r in loaded.items()}
            rows.append(Row(model.name, workload.label, threads, results))
            _measure_row(rows[-1], workload, processes, effort)
        return rows


def _fill_page_cache(path: Path) -> None:
    """Read the model and its external data, or the first engine alone would wait for the disk."""
    for part in path.parent.glob(f"{path.name}*"):
        with part.open("rb") as file:
            while file.read(1 << 20):
                pass


def _measure_row(
    row: Row, workload: Workload, processes: dict[str, EngineProcess], effort: Effort
) -> None:
    def standing(first: int = 0) -> Iterator[tuple[str, EngineProcess, Result]]:
        names = list(processes)
        for turn in range(len(names)):
            name = names[(first + turn) % len(names)]
            if row.results[name].failure is None:
                yield name, processes[name], row.results[name]

    for name, process, result in standing():
        with _noting_failure(result):
            process.call("feed", workload.feeds)
            # These runs are the warm-up too.
            result.resident_mb = process.resident_bytes(effort.seconds) / MB
            result.peak_mb = process.call("peak_bytes") / MB
            result.above_baseline_mb = result.resident_mb - _baseline_mb(name, row.threads)

    samples: dict[str, list[float]] = {name: [] for name in processes}
    for number in range(effort.rounds):
        for name, process, result in standing(first=number):
            with _noting_failure(result):
                times = process.call("time", effort.seconds)
                # A turn's first call finds the caches full of another engine's data.
                samples[name] += times[1:] or times

    # Judged last, so that an engine which goes wrong on repeated calls is caught too.
    for name, process, result in standing():
        with _noting_failure(result):
            error = workload.error(process.call("outputs"))
            if error > workload.tolerance:
                raise EngineError(f"wrong: error {error:.1e}, tolerance {workload.tolerance:.1e}")
            result.error = error
            result.latency_ms = 1000 * statistics.median(samples[name])


@contextmanager
def _noting_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        result.failure = str(error)


@cache
def _baseline_mb(engine: str, threads: int) -> float:
    """What the engine holds while it runs a model of one node."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> one (float[8] x) => (float[8] y) { y = Relu(x) }'
    )
    with tempfile.TemporaryDirectory() as scratch, EngineProcess() as process:
        path = Path(scratch) / "model.onnx"
        onnx.save(model, path)
        process.call("load", engine, str(path), threads)
        process.call("feed", {"x": np.ones(8, np.float32)})
        return process.resident_bytes(0.02) / MB
