"""Tokens a second and memory, in 4 bits, with the engines taking turns."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import psutil

from benchmarks.engines import OURS
from benchmarks.language.catalog import ENTRIES, GGUF, INT4
from benchmarks.language.engines import ENGINES
from benchmarks.process import EngineProcess
from benchmarks.report import NO_RESULT, machine, threads_title

FIGURES = ("prompt", "decode", "memory", "batch", "sampling")
BATCH, BATCH_CONTEXT = 8, 256
TURNS, STEPS = 6, 16  # of decoding: each engine takes STEPS steps in each turn
PROMPT_TURNS, PROMPT_SECONDS = 7, 1.0  # turns end early, once the fastest engine has had this long
WARM_UP = 32  # tokens
_FILTERS = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.05}
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "top-k, top-p, min-p": _FILTERS,
    "the same and a penalty": _FILTERS | {"repetition_penalty": 1.1},
    "top-p alone": {"temperature": 0.8, "top_k": 0, "top_p": 0.9},
}

Way = tuple[str, str]  # an engine, and one of its settings


@dataclass(frozen=True)
class Plan:
    figures: Sequence[str]
    contexts: Sequence[int]
    engines: Sequence[str]


class _Contest:
    """One model at one thread count, in a process for each way."""

    def __init__(self, stack: ExitStack, home: Path, threads: int, engines: Sequence[str]) -> None:
        self._vocabulary = ENTRIES[home.name].shape.vocabulary
        self._rng = np.random.default_rng(0)
        if OURS in engines:  # so that the process that is measured finds the cache warm
            with EngineProcess("benchmarks.language.worker") as first:
                first.call("open", OURS, "", home, threads)
        self.processes: dict[Way, EngineProcess] = {}
        for engine in engines:
            for way in ENGINES[engine].ways:
                process = stack.enter_context(EngineProcess("benchmarks.language.worker"))
                process.call("open", engine, way, home, threads)
                self.processes[engine, way] = process
        self.read(1, WARM_UP, 1)

    def read(self, rows: int, length: int, turns: int) -> dict[Way, float]:
        """Prompts' tokens a second. Each turn has new prompts, so no engine can reuse the last."""
        samples: dict[Way, list[float]] = {way: [] for way in self.processes}
        for _ in range(turns):
            prompts = self._rng.integers(100, self._vocabulary, (rows, length)).tolist()
            for way, process in self.processes.items():
                samples[way].append(process.call("read", prompts, TURNS * STEPS + 2))
            if min(map(sum, samples.values())) > PROMPT_SECONDS:
                break
        return {way: rows * length / statistics.median(x) for way, x in samples.items()}

    def decode(self, rows: int) -> dict[Way, float]:
        """Tokens a second after the last prompts."""
        samples: dict[Way, list[float]] = {way: [] for way in self.processes}
        for _ in range(TURNS):
            for way, process in self.processes.items():
                samples[way] += process.call("decode", STEPS)
        return {way: rows / statistics.median(x) for way, x in samples.items()}

    def megabytes(self, measure: Callable[[EngineProcess], int]) -> dict[Way, float]:
        return {way: measure(process) / 1e6 for way, process in self.processes.items()}


def step_bytes(home: Path, context: int) -> int:
    """The products' weights and scales as the file has them, and the cache in 16 bits."""
    graph = onnx.load(home / INT4 / "model.onnx", load_external_data=False).graph
    made_from = {
        output: node.input[0] for node in graph.node if node.input for output in node.output
    }
    products = [node for node in graph.node if node.op_type.startswith("MatMul")]
    read = {made_from.get(name, name) for node in products for name in node.input[1:]}
    weights = sum(
        math.prod(x.dims) * onnx.helper.tensor_dtype_to_np_dtype(x.data_type).itemsize
        for x in graph.initializer
        if x.name in read
    )
    shape = ENTRIES[home.name].shape
    return weights + context * shape.layers * 2 * shape.cache_width * 2


def _best(values: Mapping[Way, float], engine: str, pick: Callable[..., Way] = max) -> Way | None:
    return pick((way for way in values if way[0] == engine), key=values.get, default=None)


def _row(title: str, values: Mapping[Way, float], note: str = "", *, less: bool = False) -> str:
    """With `less`, the smallest value is the best."""
    pick = min if less else max
    best = {engine: _best(values, engine, pick) for engine in ENGINES}
    cells = [
        f"{values[way]:,.{int(values[way] < 100)}f} {way[1]}".strip() if way else NO_RESULT
        for way in best.values()
    ]
    peers = [values[way] for engine, way in best.items() if way and engine != OURS]
    ratio = f"{values[best[OURS]] / pick(peers):.2f}x" if best[OURS] and peers else NO_RESULT
    return f"| {' | '.join([title, *cells, ratio, note])} |"


def _rows(contest: _Contest, home: Path, plan: Plan, bandwidth: float) -> Iterator[str]:
    ours, longest = (OURS, ""), max(plan.contexts)
    for context in sorted(set(plan.contexts)):
        has_memory = "memory" in plan.figures and context == longest
        if not has_memory and not {"prompt", "decode"} & set(plan.figures):
            continue
        rates = contest.read(1, context, PROMPT_TURNS if "prompt" in plan.figures else 1)
        if "prompt" in plan.figures:
            yield _row(f"Prompt of {context:,}", rates)
        if "decode" in plan.figures or has_memory:
            rates = contest.decode(1)
        if "decode" in plan.figures:
            size = step_bytes(home, context + TURNS * STEPS // 2)
            share = (
                f", {size * rates[ours] / bandwidth:.0%} of the bandwidth" if ours in rates else ""
            )
            yield _row(f"Decoding at {context:,}", rates, f"{size / 1e6:.0f} MB a step{share}")
        if has_memory:
            resident = contest.megabytes(lambda x: psutil.Process(x.pid).memory_info().rss)
            yield _row(f"Resident MB at {context:,}", resident, less=True)
            yield _row("Peak MB", contest.megabytes(lambda x: x.call("peak_bytes")), less=True)
    if "batch" in plan.figures:
        contest.read(1, BATCH_CONTEXT, 1)
        single = contest.decode(1)
        yield _row(f"Decoding at {BATCH_CONTEXT}", single)
        contest.read(BATCH, BATCH_CONTEXT, 1)
        rates = contest.decode(BATCH)
        gain = f"{rates[ours] / single[ours]:.2f}x one sequence" if ours in rates else ""
        yield _row(f"A batch of {BATCH} at {BATCH_CONTEXT}", rates, gain)


def _sampling_rows(home: Path, threads: int) -> Iterator[str]:
    """Timed between real steps, which leave the caches cold."""
    import onnxite
    from onnxite.language.reader import Reader
    from onnxite.language.sampling import Sampler
    from onnxite.language.settings import Settings

    model = onnxite.language_model(home / INT4, threads=threads)
    reader, prompt = Reader(model._decoder), list(range(1000, 1064))
    for title, options in SAMPLINGS.items():
        sample = Sampler(Settings().changed(seed=0, **options), prompt, model.vocabulary)
        token, samples = sample(reader.start(prompt)), []
        for _ in range(TURNS * STEPS):
            start = time.perf_counter()
            logits = reader.read([token])
            middle = time.perf_counter()
            token = sample(logits)
            samples.append((middle - start, time.perf_counter() - middle))
        step, choice = np.median(samples, axis=0)
        cells = [f"{choice * 1e6:.0f}", *[NO_RESULT] * len(ENGINES)]
        yield f"| Sampling, µs: {title} | {' | '.join(cells)} | {choice / step:.1%} of a step |"


def report(homes: Sequence[Path], thread_counts: Sequence[int], plan: Plan) -> None:
    from onnxite.profiling import peaks

    used = [ENGINES[engine] for engine in plan.engines]
    print(f"{machine()}; {', '.join(f'{x.title} {metadata.version(x.package)}' for x in used)}")
    for home in homes:
        if "llama" in plan.engines and not (home / GGUF).exists():
            from benchmarks.language.twin import write_twin

            print(f"writing {home / GGUF}", file=sys.stderr)
            write_twin(ENTRIES[home.name].shape, home / GGUF)
        for threads in thread_counts:
            gbytes = peaks.measure(threads).gbytes
            print(f"\n{home.name}, {threads_title(threads)}; memory reads at {gbytes:.1f} GB/s\n")
            titles = " | ".join(engine.title for engine in ENGINES.values())
            print(f"| Tokens a second | {titles} | Over the best peer | Onnxite's |")
            print(f"|---|{'--:|' * (len(ENGINES) + 1)}---|", flush=True)
            if set(plan.figures) - {"sampling"}:
                with ExitStack() as stack:
                    contest = _Contest(stack, home, threads, plan.engines)
                    for row in _rows(contest, home, plan, gbytes * 1e9):
                        print(row, flush=True)
            if "sampling" in plan.figures and OURS in plan.engines:
                print(*_sampling_rows(home, threads), sep="\n", flush=True)
