"""Check a model's C export: its answers, speed, size and dependencies, and under other tools."""

import re
import runpy
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnxruntime

import onnxite
from benchmarks.c_driver import VALGRIND, Driver, DriverError, baseline_target, emulator
from benchmarks.workloads import TOLERANCE, Workload, ZooModel
from onnxite.driver import compiler
from onnxite.driver.recipe import Recipe
from onnxite.runtime import artifact

MOST_CODE_BYTES = 10**6
_SYSTEM = re.compile(r"(\S*/)?(linux-vdso|libc\.|libm\.|libpthread\.|ld-linux)")
_ROUNDS, _ROUND_SECONDS = 5, 0.3


class Subject(NamedTuple):
    name: str
    source: Path | bytes
    workloads: Sequence[Workload]


def from_zoo(model: ZooModel) -> Subject:
    return Subject(model.name, model.path, [model.workload(k) for k in model.sets])


def detector() -> Subject:
    """The example, whose sizes depend on its data, with ONNX Runtime's answers."""
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "detect.py"))
    source, scene = example["detector"]().SerializeToString(), example["scene"]
    judge = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    names = [output.name for output in judge.get_outputs()]
    scenes = [
        scene(480, 640, [(40, 8, "green"), (4, 64, "blue"), (52, 100, "red")]),
        scene(61, 35, [(8, 12, "red")]),
        scene(32, 32, []),
    ]
    answers = [dict(zip(names, judge.run(None, feeds), strict=True)) for feeds in scenes]
    pairs = zip(scenes, answers, strict=True)
    return Subject("detector", source, [Workload("scene", *pair, TOLERANCE) for pair in pairs])


def _verdict(is_right: bool, text: str) -> bool:
    print(f"  {'ok' if is_right else 'FAILED'}: {text}", flush=True)
    return is_right


def _exported(model: Subject, target: str, folder: Path) -> Driver:
    onnxite.compile(model.source, target=target).save(folder / "model.oxt")
    return Driver(artifact.read(folder / "model.oxt", any_cpu=True), folder)


def _answers(driver: Driver, workloads: Sequence[Workload], under: Sequence[str], how: str) -> bool:
    worst = max(w.error(driver.run(w.feeds, under).outputs) / w.tolerance for w in workloads)
    return _verdict(worst <= 1, f"{len(workloads)} data set(s) {how}; {worst:.2g} of the tolerance")


def _speed(driver: Driver, model: Subject, threads: int) -> None:
    """The two take turns, and each one's best run counts."""
    feeds, in_process = model.workloads[0].feeds, onnxite.compile(model.source, threads=threads)
    from_python, from_c = [], []
    for _ in range(_ROUNDS):
        runs, end = 0, time.perf_counter() + _ROUND_SECONDS
        while (start := time.perf_counter()) < end or runs < 3:
            in_process.run(feeds)
            from_python.append(time.perf_counter() - start)
            runs += 1
        from_c.append(driver.run(feeds, threads=threads, runs=runs).seconds)
    print(f"  from C {min(from_c) * 1e3:.3f} ms, from Python {min(from_python) * 1e3:.3f} ms")


def _native(model: Subject, folder: Path, threads: int) -> bool:
    driver, library = _exported(model, "host", folder), folder / "libmodel.so"
    listed = subprocess.check_output(["ldd", library], text=True)
    needed, size = [line.split()[0] for line in listed.splitlines()], library.stat().st_size
    verdicts = [
        _answers(driver, model.workloads, (), "from C"),
        _verdict(all(map(_SYSTEM.match, needed)), f"needs {', '.join(needed)}"),
        _verdict(size < MOST_CODE_BYTES, f"{size:,} bytes of code"),
    ]
    _speed(driver, model, threads)
    return all(verdicts)


def _under_valgrind(model: Subject, folder: Path) -> bool:
    if not shutil.which("valgrind"):
        return _verdict(False, "valgrind is not installed")
    driver = _exported(model, baseline_target(), folder)
    return _answers(driver, model.workloads, VALGRIND, "under valgrind")


def _on_aarch64(model: Subject, folder: Path) -> bool:
    if (prefix := emulator("aarch64")) is None:
        return _verdict(False, "qemu-user and libc6-arm64-cross are not installed")
    driver = _exported(model, "aarch64", folder)
    is_right = _answers(driver, model.workloads, prefix, "on AArch64")
    recipe = Recipe.of(model.source, target="aarch64")
    count = len(re.findall(r"fmla\s+v", compiler.stage_text(recipe.graph(), recipe.options, "asm")))
    return _verdict(count > 0, f"{count:,} NEON multiply-adds") and is_right


def check_export(model: Subject, threads: int, *, valgrind: bool, aarch64: bool) -> bool:
    """Print each finding, and return whether all are right. Speed is reported, and not judged."""
    print(model.name, flush=True)
    with tempfile.TemporaryDirectory() as name:
        try:
            verdicts = [
                _native(model, Path(name), threads),
                not valgrind or _under_valgrind(model, Path(name)),
                not aarch64 or _on_aarch64(model, Path(name)),
            ]
        except (onnxite.OnnxiteError, DriverError) as error:
            return _verdict(False, str(error))
    return all(verdicts)
