"""Life in a server: many callers, changing shapes, and models that come and go."""

import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import onnxite
from benchmarks.workloads import Workload, ZooModel

MEGABYTE = 1 << 20
SAMPLING_SECONDS = 0.02
NOISE_BYTES = 16 * MEGABYTE  # what the allocator may keep for a while
NOISE_SHARE = 0.02


@dataclass
class Trial:
    verdicts: list[tuple[int, int]] = field(default_factory=list)  # each caller's runs, and wrong
    resident: list[int] = field(default_factory=list)

    def repeat(
        self,
        step: Callable[[Workload], bool],
        sets: Sequence[Workload],
        more: Callable[[int], bool],
    ) -> None:
        """Each data set once, so that memory is at its height early, and then any at random."""
        runs = wrong = 0
        while runs < len(sets) or more(runs):
            wrong += not step(sets[runs] if runs < len(sets) else random.choice(sets))
            runs += 1
        self.verdicts.append((runs, wrong))

    def report(self, name: str, title: str) -> bool:
        """Memory is flat if its last quarter is no higher than its second; the first warms up."""
        runs, wrong = map(sum, zip(*self.verdicts, strict=True))
        quarter = max(len(self.resident) // 4, 1)
        early = statistics.median(self.resident[: 2 * quarter][-quarter:])
        late = statistics.median(self.resident[-quarter:])
        passed = not wrong and late - early <= NOISE_BYTES + NOISE_SHARE * early
        memory = f"{early / MEGABYTE:.0f} | {late / MEGABYTE:.0f}"
        verdict = "ok" if passed else "FAILED"
        print(f"| {name} | {title} | {runs:,} | {wrong} | {memory} | {verdict} |", flush=True)
        return passed


@contextmanager
def _sampled() -> Iterator[Trial]:
    trial, process, done = Trial(), psutil.Process(), threading.Event()

    def sample() -> None:
        trial.resident.append(process.memory_info().rss)
        while not done.wait(SAMPLING_SECONDS):
            trial.resident.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield trial
    finally:
        done.set()
        sampler.join()


def _is_right(model: onnxite.Model, workload: Workload) -> bool:
    return workload.error(list(model.run(workload.feeds).values())) <= workload.tolerance


def _soak(subject: ZooModel, saved: Path, seconds: float, callers: int, cycles: int) -> bool:
    sets = [subject.workload(index) for index in subject.sets]
    onnxite.compile(subject.path).save(saved)

    with _sampled() as loads:
        loads.repeat(lambda w: _is_right(onnxite.load(saved), w), sets, lambda n: n < cycles)
    passed = loads.report(subject.name, "load, run and drop")

    model = onnxite.load(saved)

    def call(workload: Workload) -> bool:
        return _is_right(model, workload)

    with _sampled() as alone:
        alone.repeat(call, sets, lambda n: n < cycles)
    passed &= alone.report(subject.name, "changing shapes")

    end = time.monotonic() + seconds
    with _sampled() as together, ThreadPoolExecutor(callers) as pool:
        more = lambda _: time.monotonic() < end
        for caller in [pool.submit(together.repeat, call, sets, more) for _ in range(callers)]:
            caller.result()
    return together.report(subject.name, f"{callers} threads, {seconds:.0f} s") and passed


def soak(models: Sequence[ZooModel], seconds: float, callers: int, cycles: int) -> bool:
    """Print a table, and return whether every answer was right and memory stayed flat."""
    print("| Model | Trial | Runs | Wrong | Early MB | Late MB | Verdict |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "model.oxt"
        verdicts = [_soak(model, saved, seconds, callers, cycles) for model in models]
    return all(verdicts)
