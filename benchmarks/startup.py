"""The time from a new Python process to a model's first result."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.workloads import ZooModel

# Arguments: the model, the inputs, the threads. It prints the clock, which all processes share.
_PROGRAM = """
import pickle, sys, time
path, threads = sys.argv[1], int(sys.argv[3])
{load}
with open(sys.argv[2], "rb") as file:
    feeds = pickle.load(file)
outputs = {run}
now = time.monotonic()
pickle.dump((now, outputs), sys.stdout.buffer)
"""
_OURS = "list(model.run(feeds).values())"
_WAYS = {
    "artifact": ("import onnxite; model = onnxite.load(path, threads=threads)", _OURS),
    "warm cache": ("import onnxite; model = onnxite.compile(path, threads=threads)", _OURS),
    "ONNX Runtime": (
        "import onnxruntime as ort; options = ort.SessionOptions()\n"
        "options.intra_op_num_threads, options.log_severity_level = threads, 3\n"
        "session = ort.InferenceSession(path, options, providers=['CPUExecutionProvider'])",
        "session.run(None, feeds)",
    ),
}


class StartError(Exception):
    pass


def _medians(model: ZooModel, folder: Path, threads: int, rounds: int) -> list[float]:
    workload, artifact, feeds = model.workload(0), folder / "model.oxt", folder / "feeds.pickle"
    feeds.write_bytes(pickle.dumps(workload.feeds))
    # Bytecode is kept, as it is for an installed package.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    environment |= {"ONNXITE_CACHE_DIR": str(folder / "cache"), "ORT_DISABLE_TELEMETRY": "1"}

    def python(*arguments: object) -> bytes:
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, check=False)
        if done.returncode:
            raise StartError(done.stderr.decode().strip().rpartition("\n")[2])
        return done.stdout

    def first_result(way: str) -> float:
        load, run = _WAYS[way]
        path = artifact if way == "artifact" else model.path
        start = time.monotonic()
        said = python("-c", _PROGRAM.format(load=load, run=run), path, feeds, threads)
        end, outputs = pickle.loads(said)
        if not workload.error(outputs) <= workload.tolerance:
            raise StartError(f"{way}: a wrong answer")
        return end - start

    python("-m", "onnxite", "compile", model.path, "-o", artifact)
    # The first round is not counted: it fills the caches, ours and the kernel's.
    times = [[first_result(way) for way in _WAYS] for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def startup(models: Sequence[ZooModel], threads: int, rounds: int) -> bool:
    """Print a table, and return whether every model started and gave the right answer."""
    print(f"Milliseconds, the median of {rounds} starts on {threads} thread(s).\n")
    print(f"| Model | MB | {' | '.join(_WAYS)} | artifact / ORT | warm cache / ORT |")
    print("|---" + "|--:" * (len(_WAYS) + 3) + "|")
    all_right = True
    for model in models:
        try:
            with tempfile.TemporaryDirectory() as folder:
                *ours, theirs = times = _medians(model, Path(folder), threads, rounds)
            cells = [f"{t * 1e3:.0f}" for t in times] + [f"{t / theirs:.2f}" for t in ours]
        except StartError as error:
            cells, all_right = [f"FAILED: {error}"], False
        size = model.path.stat().st_size / 1e6
        print(f"| {model.name} | {size:.0f} | {' | '.join(cells)} |", flush=True)
    return all_right
