"""Where a run's time goes: each kernel's time, work and traffic, against the machine's peaks."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import RunError
from onnxite.profiling import peaks, totals
from onnxite.runtime.abi import Event
from onnxite.runtime.executable import Control
from onnxite.runtime.program import Plan

Observed = Callable[[Control], Plan]  # runs a model once, and gives the plan that served the run


_HEADER = 2  # words before the events: their count, and the capacity
_MOST_EVENTS = 1 << 22
_FEWEST_RUNS, _MOST_RUNS = 3, 200


@dataclass(frozen=True)
class KernelProfile:
    """One kernel's share of one run. In a loop, the figures cover all its `calls`."""

    number: int
    function: str
    nodes: tuple[str, ...]
    result: str
    schedule: str
    calls: int
    seconds: float
    flops: int
    bytes: int
    density: int  # its instructions' peak, over float32's

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9

    @property
    def gbytes(self) -> float:
        return self.bytes / self.seconds / 1e9

    @property
    def operators(self) -> str:
        return " ".join(dict.fromkeys(node.split()[0] for node in self.nodes if node)) or "copy"


@dataclass(frozen=True)
class Profile:
    """`kernels` is slowest first, each at its best over the runs. `events` is the fastest run."""

    kernels: tuple[KernelProfile, ...]
    seconds: float
    runs: int
    threads: int
    peak_gflops: float
    rates: tuple[tuple[int, float], ...]  # as in `Peaks`
    events: tuple[tuple[int, float, float], ...]  # a kernel's number, its start and its seconds

    @property
    def peak_gbytes(self) -> float:
        """Of reads from main memory."""
        return self.rates[-1][1]

    @property
    def by_operator(self) -> dict[str, float]:
        """Seconds. A fused kernel counts for its product, or else for its last node."""
        return totals.summed((totals.operator_of(k.nodes), k.seconds) for k in self.kernels)

    @property
    def by_layer(self) -> dict[str, float]:
        return totals.summed((totals.layer_of(k.nodes), k.seconds) for k in self.kernels)

    def efficiency(self, kernel: KernelProfile) -> float:
        """Its share of the nearer peak: that of its instructions, or of memory as large as its
        data. The peaks are measured too, so a kernel that beats one has shown it to be higher.
        """
        fitting = [rate for size, rate in self.rates if size <= kernel.bytes / kernel.calls]
        gbytes = fitting[-1] if fitting else self.rates[0][1]
        computing = kernel.gflops / (self.peak_gflops * kernel.density)
        return min(max(computing, kernel.gbytes / gbytes), 1)

    def to_json(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "runs": self.runs,
            "threads": self.threads,
            "peak_gflops": self.peak_gflops,
            "peak_gbytes": self.peak_gbytes,
            "by_operator": self.by_operator,
            "by_layer": self.by_layer,
            "kernels": [
                asdict(k) | {"gflops": k.gflops, "gbytes": k.gbytes, "of_peak": self.efficiency(k)}
                for k in self.kernels
            ],
        }

    def chrome_trace(self) -> dict[str, Any]:
        """The fastest run in the Trace Event Format, which Perfetto and chrome://tracing open."""
        kernels = {kernel.number: kernel for kernel in self.kernels}

        def slice_of(kernel: KernelProfile, start: float, seconds: float) -> dict[str, Any]:
            details = {"nodes": kernel.nodes, "result": kernel.result, "schedule": kernel.schedule}
            when = {"ph": "X", "ts": start * 1e6, "dur": seconds * 1e6, "pid": 1, "tid": 1}
            return {"name": kernel.operators, "cat": kernel.function, "args": details} | when

        return {"traceEvents": [slice_of(kernels[n], *times) for n, *times in self.events]}

    def table(self, limit: int | None = 20) -> str:
        total = sum(kernel.seconds for kernel in self.kernels)
        lines = [
            f"{self.seconds * 1e3:.3f} ms a run on {self.threads} thread(s), "
            f"{total * 1e3:.3f} ms of it in {len(self.kernels)} kernels",
            f"this machine's peaks: {self.peak_gflops:.0f} GFLOP/s, {self.peak_gbytes:.0f} GB/s",
            f"{'ms':>9} {'share':>6} {'calls':>5} {'GFLOP/s':>8} {'GB/s':>6} {'peak':>5}  nodes",
        ]
        for k in self.kernels[:limit]:
            more = f" and {len(k.nodes) - 1} more ({k.operators})" * (len(k.nodes) > 1)
            lines.append(
                f"{k.seconds * 1e3:9.3f} {k.seconds / total:6.1%} {k.calls:5} {k.gflops:8.1f} "
                f"{k.gbytes:6.1f} {self.efficiency(k):5.0%}  {(*k.nodes, 'copy')[0]}{more}"
            )
        if rest := self.kernels[len(self.kernels[:limit]) :]:
            left = sum(kernel.seconds for kernel in rest)
            lines.append(f"{left * 1e3:9.3f} {left / total:6.1%}  in {len(rest)} more kernels")
        for title, seconds in (("operator", self.by_operator), ("layer", self.by_layer)):
            lines.append(f"{'ms':>9} {'share':>6}  by {title}")
            shown = [*seconds.items()][:limit]
            lines += (f"{x * 1e3:9.3f} {x / total:6.1%}  {name}" for name, x in shown)
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()


def _recorded(run: Observed) -> tuple[Plan, float, Array]:
    """One run: the plan that served it, its seconds, and a row for each kernel call."""
    capacity = 4096
    while True:
        log = np.empty(_HEADER + capacity * Event.WORDS, np.int64)
        log[:_HEADER] = 0, capacity
        start = time.perf_counter()
        plan = run(Control(log=log))
        seconds, count = time.perf_counter() - start, int(log[0])
        if count <= capacity:
            return plan, seconds, log[_HEADER:].reshape(-1, Event.WORDS)[:count]
        if count > _MOST_EVENTS:
            raise RunError(f"the run calls {count:,} kernels; a profile holds {_MOST_EVENTS:,}")
        capacity = 2 * count


def profile(run: Observed, threads: int, seconds: float) -> Profile:
    """Run the model a few times, or as often as fits in `seconds`."""
    plan, wall, fastest = _recorded(run)
    size = len(plan.kernels)

    def summed(events: Array, values: Array | None) -> Array:
        return np.bincount(events[:, Event.KERNEL], values, size)

    def durations(events: Array) -> Array:
        return np.asarray(np.maximum(events[:, Event.END] - events[:, Event.START], 1) / 1e9)

    best, runs, deadline = np.full(size, np.inf), 0, time.perf_counter() + seconds
    while runs < _FEWEST_RUNS or (runs < _MOST_RUNS and time.perf_counter() < deadline):
        _, took, events = _recorded(run)
        if runs == 0 or took < wall:
            wall, fastest = took, events
        spent = summed(events, durations(events))
        best, runs = np.where(spent > 0, np.minimum(best, spent), best), runs + 1
    calls = summed(fastest, None)
    flops, moved = (summed(fastest, fastest[:, column]) for column in (Event.FLOPS, Event.BYTES))
    kernels = (
        KernelProfile(
            n, k.function, k.origins, k.result, k.schedule,
            int(calls[n]), float(best[n]), int(flops[n]), int(moved[n]), k.density,
        )
        for n, k in enumerate(plan.kernels)
        if calls[n]
    )  # fmt: skip
    starts = (fastest[:, Event.START] - fastest[:1, Event.START]) / 1e9
    columns = fastest[:, Event.KERNEL], starts, durations(fastest)
    return Profile(
        tuple(sorted(kernels, key=lambda kernel: -kernel.seconds)),
        wall,
        runs,
        threads,
        *peaks.measure(threads),
        tuple(zip(*(column.tolist() for column in columns), strict=True)),
    )
