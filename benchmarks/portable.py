"""Latency of an artifact for all x86-64 CPUs, and of a compile on Windows, over a host build's."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.workloads import ZooModel

_ROUNDS, _SECONDS = 3, 0.5
# Arguments: the model, the target, the threads, the seconds, and a folder for files.
_PROGRAM = """
import pickle, statistics, sys, time
from pathlib import Path
import onnxite
path, target, threads, seconds, folder = sys.argv[1:]
artifact = Path(folder, f"{sys.platform} {target}.oxt")
if not artifact.exists():
    onnxite.compile(path, target=target, cache=False).save(artifact)
model, times = onnxite.load(artifact, threads=int(threads)), []
feeds = pickle.loads(Path(folder, "feeds").read_bytes())
outputs = [list(model.run(x).values()) for x in feeds]
end = time.perf_counter() + float(seconds)
while (start := time.perf_counter()) < end or len(times) < 3:
    model.run(feeds[0])
    times.append(time.perf_counter() - start)
Path(folder, "answer").write_bytes(pickle.dumps((statistics.median(times), outputs)))
"""


def report(model: ZooModel, threads: int, windows: Path | None) -> bool:
    """Whether each way is right on every data set. The ways take turns."""
    workloads = [model.workload(k) for k in model.sets]
    ways = {"host": (sys.executable, "host"), "fleet": (sys.executable, "x86-64")}
    ways |= {"Windows": (windows, "host")} if windows else {}
    seconds, wrong = {way: [] for way in ways}, set()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "feeds").write_bytes(pickle.dumps([x.feeds for x in workloads]))
        for _ in range(_ROUNDS):
            for way, (python, target) in ways.items():
                arguments = map(str, (model.path, target, threads, _SECONDS, folder))
                command = [python, "-c", _PROGRAM, *arguments]
                subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
                latency, outputs = pickle.loads(Path(folder, "answer").read_bytes())
                seconds[way].append(latency)
                pairs = zip(workloads, outputs, strict=True)
                wrong |= {way for x, got in pairs if not x.error(got) <= x.tolerance}
    host = median(seconds.pop("host"))
    ratios = ", ".join(f"{way} {median(x) / host:.2f}" for way, x in seconds.items())
    verdict = f"WRONG: {', '.join(sorted(wrong))}" if wrong else "right"
    print(f"{model.name}: {1000 * host:.3g} ms; {ratios}; {verdict}", flush=True)
    return not wrong
