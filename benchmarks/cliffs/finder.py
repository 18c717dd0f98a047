"""Time each case three ways, in turns, and list the worst first."""

import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from benchmarks.cliffs.case import Case
from benchmarks.engines import OURS
from benchmarks.measure import Effort
from benchmarks.process import EngineError, EngineProcess
from benchmarks.report import machine, threads_title
from benchmarks.zoo.core import deviation

# ONNX Runtime's Fourier transform of a prime length errs by half of this.
TOLERANCE = 1e-2
_WAYS = ((OURS, False), (OURS, True), ("onnxruntime", False))  # the engine; whether symbolic


class Timing(NamedTuple):
    """In milliseconds."""

    name: str
    static: float
    symbolic: float
    peer: float

    @property
    def speedup(self) -> float:
        return self.peer / max(self.static, self.symbolic)


def _timed(case: Case, processes: Sequence[EngineProcess], threads: int, effort: Effort) -> Timing:
    with tempfile.TemporaryDirectory() as folder:

        def start(process: EngineProcess, engine: str, symbolic: bool, threads: int) -> Any:
            model, feeds = case.build(symbolic=symbolic)
            onnx.save(model, path := Path(folder) / "model.onnx")
            process.call("load", engine, str(path), threads)
            process.call("feed", feeds)
            return process.call("outputs")

        expected = start(processes[-1], *_WAYS[-1], 1)  # its threads race in a scatter that adds
        *ours, _ = (start(p, *way, threads) for p, way in zip(processes, _WAYS, strict=True))
    if not (error := max(deviation(expected, got) for got in ours)) <= TOLERANCE:
        raise EngineError(f"wrong: error {error:.1e}")
    samples: list[list[float]] = [[] for _ in processes]
    for _ in range(effort.rounds):
        for process, own in zip(processes, samples, strict=True):
            times = process.call("time", effort.seconds)
            own += times[1:] or times
    return Timing(case.name, *[1000 * statistics.median(own) for own in samples])


def _table(timings: Sequence[Timing]) -> str:
    lines = ["| Case | Static, ms | Symbolic | ONNX Runtime | Speedup | Symbolic over static |"]
    lines.append("|---|" + "--:|" * 5)
    for t in sorted(timings, key=lambda t: t.speedup):
        times = " | ".join(f"{ms:.3g}" for ms in t[1:])
        lines.append(f"| {t.name} | {times} | {t.speedup:.2f}x | {t.symbolic / t.static:.2f} |")
    mean = statistics.geometric_mean(t.speedup for t in timings)
    return "\n".join([*lines, "", f"Geometric mean {mean:.2f}x, over {len(timings)} cases."])


def find_cliffs(cases: Sequence[Case], threads: int, effort: Effort) -> bool:
    """Whether every case ran, and was right."""
    timings = []
    with ExitStack() as stack:
        processes = [stack.enter_context(EngineProcess()) for _ in _WAYS]
        for case in cases:
            try:
                timings.append(_timed(case, processes, threads, effort))
            except EngineError as error:
                print(f"{case.name}: {error}", file=sys.stderr)
    if timings:
        print(f"## {threads_title(threads)}: {machine()}\n\n{_table(timings)}\n")
    return len(timings) == len(cases)
