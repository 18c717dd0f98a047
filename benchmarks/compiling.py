"""The time and the memory of a first compile, in a new process with an empty cache."""

import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil
from onnx import numpy_helper

import onnxite
from benchmarks.process import EngineError
from benchmarks.workloads import ZooModel
from onnxite.runtime import artifact

FIGURES = ("cold", "warm", "memory")
OUR_TREE = Path(onnxite.__file__).parent.parent

_SAMPLING_SECONDS = 0.02
_FEWEST_WEIGHTS = 64  # smaller tensors are an architecture's own numbers, which training leaves
# Arguments: the model, and any inputs. It gives the clock, which all processes share.
_PROGRAM = """
import pickle, sys, time
import onnxite
model = onnxite.compile(sys.argv[1])
answer = time.monotonic()
if len(sys.argv) > 2:
    with open(sys.argv[2], "rb") as file:
        answer = answer, list(model.run(pickle.load(file)).values())
"""
_ENDING = """
with open({path!r}, "wb") as file:
    pickle.dump((onnxite.__file__, answer), file)
"""


def _proportional_bytes(root: psutil.Process) -> int:
    """Of a process and its descendants: a page that several share counts once."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):  # it has just ended
                total += process.memory_full_info().pss
    return total


def _last_error(said: str) -> str:
    errors = re.findall(r"(?m)^[\w.]+Error\b.*", said)
    return errors[-1] if errors else "it crashed"


def run_python(
    program: str, arguments: Sequence[object], tree: Path, cache: Path, *, sampled: bool = False
) -> tuple[Any, int]:
    """The `answer` that a program leaves, with the package in `tree`; and if `sampled`, which slows
    it, its peak PSS.
    """
    paths = os.pathsep.join(filter(None, [str(tree), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "ONNXITE_CACHE_DIR": str(cache)}
    with tempfile.NamedTemporaryFile() as result, tempfile.TemporaryFile() as errors:
        text, peak = program + _ENDING.format(path=result.name), 0
        command = [sys.executable, "-P", "-c", text, *map(str, arguments)]
        with psutil.Popen(command, env=environment, stderr=errors) as child:
            while sampled and child.poll() is None:
                peak = max(peak, _proportional_bytes(child))
                time.sleep(_SAMPLING_SECONDS)
        errors.seek(0)
        if not (said := result.read()):
            raise EngineError(_last_error(errors.read().decode(errors="replace")))
    package, answer = pickle.loads(said)
    if not Path(package).is_relative_to(tree):
        raise EngineError(f"it imported {package}, which is not in {tree}")
    return answer, peak


def _stored_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        yield from _stored_in(attribute.g)


def write_retrained(source: Path, path: Path) -> None:
    """The same model, with every float and 8-bit weight a little different."""
    model = onnx.load(source)
    model.doc_string += " Retrained."  # so that even one with no weights is another file
    for tensor in _stored_in(model.graph):
        values = numpy_helper.to_array(tensor)
        if values.size >= _FEWEST_WEIGHTS and values.dtype.kind == "f":
            changed = values * values.dtype.type(0.99)
        elif values.size >= _FEWEST_WEIGHTS and values.dtype in (np.int8, np.uint8):
            changed = values ^ 1
        else:
            continue
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    with open(path, "wb") as file:
        file.write(model.SerializeToString())
        file.flush()
        os.fsync(file.fileno())  # or a timed compile would wait for the disk


def _seconds(tree: Path, cache: Path, path: Path) -> float:
    start = time.monotonic()
    return float(run_python(_PROGRAM, [path], tree, cache)[0] - start)


def _checked_seconds(tree: Path, cache: Path, model: ZooModel) -> float:
    workload, feeds = model.workload(0), cache.with_name("feeds.pickle")
    feeds.write_bytes(pickle.dumps(workload.feeds))
    start = time.monotonic()
    (end, outputs), _ = run_python(_PROGRAM, [model.path, feeds], tree, cache)
    if not workload.error(outputs) <= workload.tolerance:
        raise EngineError(f"a wrong answer from {tree}")
    return float(end - start)


def _measured(
    model: ZooModel, figures: Sequence[str], against: Path | None, rounds: int
) -> dict[str, float]:
    """The median seconds of each way to compile, and the bytes of the peak and of the weights."""
    found: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as name:
        retrained = Path(name, "retrained.onnx")
        if "warm" in figures:
            write_retrained(model.path, retrained)
        model.path.read_bytes()  # so that no turn waits for the disk
        for turn in range(rounds if {"cold", "warm"} & set(figures) else 0):
            trees = [("cold", OUR_TREE), *([("theirs", against)] if against else [])]
            for way, tree in trees[:: -1 if turn % 2 else 1]:
                with tempfile.TemporaryDirectory() as folder:
                    cache = Path(folder, "cache")
                    found.setdefault(way, []).append(_checked_seconds(tree, cache, model))
                    if way == "cold" and "warm" in figures:
                        found.setdefault("warm", []).append(_seconds(tree, cache, retrained))
        if "memory" in figures:
            cache = Path(name, "cache")
            found["peak"] = [run_python(_PROGRAM, [model.path], OUR_TREE, cache, sampled=True)[1]]
            found["weights"] = [sum(artifact.read(x).weights.size for x in cache.glob("*/*.oxt"))]
    return {way: statistics.median(values) for way, values in found.items()}


def _cells(found: dict[str, float]) -> dict[str, float]:
    cells = {"Theirs, s": found["theirs"]} if "theirs" in found else {}
    for way in (way for way in ("cold", "warm") if way in found):
        cells[f"{way.title()}, s"] = found[way]
        if "theirs" in found:
            cells[f"{way.title()} speedup"] = found["theirs"] / found[way]
    if "peak" in found:
        cells |= {"Peak MB": found["peak"] / 1e6, "Weights MB": found["weights"] / 1e6}
    return cells


def report(
    models: Sequence[ZooModel], figures: Sequence[str], against: Path | None, rounds: int
) -> bool:
    """Print a table, and return whether every model compiled and gave the right answer."""
    for tree in filter(None, [OUR_TREE, against]):  # as installing a package does
        subprocess.run([sys.executable, "-m", "compileall", "-q", tree / "onnxite"], check=True)
    rows: list[dict[str, float]] = []
    for model in models:
        try:
            rows.append(cells := _cells(_measured(model, figures, against, rounds)))
        except EngineError as error:
            print(f"| {model.name} | FAILED: {error} |", flush=True)
            continue
        if len(rows) == 1:
            print(f"| Model | {' | '.join(cells)} |\n|---{'|--:' * len(cells)}|")
        texts = (f"{x:.0f}" if title.endswith("MB") else f"{x:.2f}" for title, x in cells.items())
        print(f"| {model.name} | {' | '.join(texts)} |", flush=True)
    for title in (title for row in rows[:1] for title in row if title.endswith("speedup")):
        ratios = [row[title] for row in rows]
        mean = statistics.geometric_mean(ratios)
        print(f"\n{title}: geometric mean {mean:.2f}x, least {min(ratios):.2f}x")
    return len(rows) == len(models)
