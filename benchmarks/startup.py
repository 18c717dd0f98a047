"""The time from a new Python process to a model's first result, and its memory after that."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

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
for _ in range(2):
    {run}
with open("/proc/self/status") as status:
    (resident,) = [int(line.split()[1]) * 1024 for line in status if line.startswith("VmRSS")]
pickle.dump((now, resident, outputs), sys.stdout.buffer)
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


def _medians(model: ZooModel, folder: Path, threads: int, rounds: int) -> list[list[float]]:
    """The seconds of each way, and the bytes that it has resident after three runs."""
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

    def first_result(way: str) -> tuple[float, int]:
        load, run = _WAYS[way]
        path = artifact if way == "artifact" else model.path
        start = time.monotonic()
        said = python("-c", _PROGRAM.format(load=load, run=run), path, feeds, threads)
        end, resident, outputs = pickle.loads(said)
        if not workload.error(outputs) <= workload.tolerance:
            raise StartError(f"{way}: a wrong answer")
        return end - start, resident

    python("-m", "onnxite", "compile", model.path, "-o", artifact)
    # The first round is not counted: it fills the caches, ours and the kernel's.
    figures = [[first_result(way) for way in _WAYS] for _ in range(1 + rounds)]
    return np.median(figures[1:], axis=0).T.tolist()


def startup(models: Sequence[ZooModel], threads: int, rounds: int) -> bool:
    """Print a table, and return whether every model started and gave the right answer."""
    print(f"Milliseconds, the median of {rounds} starts on {threads} thread(s).\n")
    ratios = "artifact / ORT | warm cache / ORT"
    print(f"| Model | MB | {' | '.join(_WAYS)} | {ratios} | Resident MB, warm cache | ORT |")
    print("|---" + "|--:" * (len(_WAYS) + 5) + "|")
    all_right = True
    for model in models:
        try:
            with tempfile.TemporaryDirectory() as folder:
                times, (_, *memory) = _medians(model, Path(folder), threads, rounds)
            *ours, theirs = times
            cells = [f"{t * 1e3:.0f}" for t in times] + [f"{t / theirs:.2f}" for t in ours]
            cells += [f"{size / 1e6:.0f}" for size in memory]
        except StartError as error:
            cells, all_right = [f"FAILED: {error}"], False
        size = model.path.stat().st_size / 1e6
        print(f"| {model.name} | {size:.0f} | {' | '.join(cells)} |", flush=True)
    return all_right
