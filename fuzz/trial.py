"""Compiling one graph one way, and looking for any fault in what comes of it."""

from __future__ import annotations

import ctypes
import mmap
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from fuzz import fences
from fuzz.judge import rounded
from fuzz.program import Program, Value
from onnxite import Model, OnnxiteError
from onnxite.api import compile_with
from onnxite.driver.settings import RunSettings
from onnxite.driver.variants import Variants
from onnxite.dtypes import Array
from onnxite.target import TARGETS, Target, host, host_features
from onnxite.tools.compare import difference
from onnxite.tools.twin import wide

_ALLOWED_NOISE = 8
_MAX_MEMORY = 1 << 30
_NAN_SECONDS = 1  # a Loop may wait for a NaN to become small


class Failure(NamedTuple):
    kind: str  # what shrinking keeps, and what equal faults share
    detail: str = ""


Compare = Callable[[Program, Model, Model], Failure | None]  # on one thread, and on several


def targets() -> dict[str, Target]:
    """Those that run here; and the others' registers, with this CPU's instructions."""
    found = {"host": host()}
    for name, target in ((name, x) for name, x in TARGETS.items() if x.is_basic):
        if target.arch == host().arch and target.features <= host_features():
            found[name] = target
        else:
            own = {field: getattr(host(), field) for field in ("arch", "cpu", "features")}
            found[f"like-{name}"] = replace(target, **own)
    # Blocking and chaining then happen on tensors that are quick to test.
    return found | {"small-caches": replace(host(), l2_bytes=16384)}


class Build(NamedTuple):
    target: str
    checked: bool
    optimize: bool
    threads: int  # the second count, after 1

    @classmethod
    def draw(cls, seed: int) -> Build:
        g = Random(-seed)
        target = g.choice(["host", "host", "small-caches", *targets()])
        return cls(target, g.random() < 0.6, g.random() < 0.93, g.choice([2, 2, 3, 5]))


def guarded(x: Any, *, at_end: bool) -> Any:
    """A read-only copy that begins or ends at a page which cannot be touched."""
    if not isinstance(x, np.ndarray) or x.dtype.hasobject:
        return x
    page = mmap.PAGESIZE
    inside = -(-x.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    start = page + (inside - x.nbytes if at_end else 0)
    copy = np.ndarray(x.shape, x.dtype, block, start)
    copy[...] = x
    protect = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 3)(
        ("mprotect", ctypes.CDLL(None))
    )
    for offset, size, access in ((0, inside + 2 * page, 0), (page, inside, mmap.PROT_READ)):
        if protect(block.ctypes.data + offset, size, access):
            raise OSError("mprotect failed")
    copy.flags.writeable = False
    return copy


def mismatch(got: Array, want: Value, run: int) -> str:
    """Empty if there is none. A narrow float must be the rounding of a value within the noise."""
    expected, slack = want.stored(run), _ALLOWED_NOISE * want.noise[run].each
    if np.any(slack) and (got.dtype, got.shape) == (expected.dtype, expected.shape):
        exact = want.arrays[run]
        low, high = (rounded(exact + side * slack, want.dtype) for side in (-1, 1))
        with np.errstate(invalid="ignore"):
            got = np.where((low <= got) & (got <= high), expected, got)
    return difference(got, expected, 0).detail


def raised(error: Exception) -> Failure:
    """Our own errors are told apart by their node's type; others, by where they arose."""
    if isinstance(error, OnnxiteError):
        kind = "out of bounds" if "out of bounds" in str(error) else "false refusal"
        return Failure(kind, f"{type(error).__name__}: {error}")
    frames = traceback.extract_tb(error.__traceback__)[-8:]
    trail = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
    return Failure(f"{type(error).__name__} in {frames[-1].name}", f"{str(error)[:500]} ({trail})")


def bit_difference(
    ours: Mapping[str, Array], theirs: Mapping[str, Array], run: str
) -> Failure | None:
    for name, x in ours.items():
        if x.tobytes() != theirs[name].tobytes():
            detail = difference(theirs[name], x, 0).detail
            return Failure("bits depend on threads", f"{name} in run {run}: {detail}")
    return None


def with_nans(x: Any, g: np.random.Generator, share: float) -> Any:
    """A copy in which a share of the floats are NaNs, each with a sign and a payload of its own."""
    if not isinstance(x, np.ndarray) or wide(x.dtype).kind != "f":
        return x
    bits, result = np.dtype(f"u{x.itemsize}"), x.copy()
    noise = g.integers(0, np.iinfo(bits).max, x.shape, bits)
    chosen = g.random(x.shape) < share
    np.copyto(result.view(bits), noise | np.array(np.nan, x.dtype).view(bits), where=chosen)
    return result


def compare_on_nans(program: Program, model: Model, threaded: Model) -> Failure | None:
    """No judge says which NaN is right, and a NaN may be refused. But threads must agree."""
    for run in program.runs:
        g = np.random.default_rng(run)
        feeds = {
            name: guarded(with_nans(x, g, g.choice([0.02, 0.5])), at_end=True)
            for name, x in program.feeds(run).items()
        }
        try:
            got = model.run(feeds, timeout=_NAN_SECONDS)
        except OnnxiteError as error:
            if raised(error).kind != "false refusal":
                raise
            continue
        if failure := bit_difference(got, threaded.run(feeds), f"{run}, with NaNs"):
            return failure
    return None


def _compare(program: Program, model: Model, threaded: Model) -> Failure | None:
    for run in program.runs:
        feeds = program.feeds(run)
        got = model.run({name: guarded(x, at_end=True) for name, x in feeds.items()})
        for name in program.outputs:
            if detail := mismatch(got[name], program.values[name], run):
                return Failure("mismatch", f"{name} in run {run}: {detail}")
        again = threaded.run({name: guarded(x, at_end=False) for name, x in feeds.items()})
        if failure := bit_difference(got, again, str(run)):
            return failure
    return compare_on_nans(program, model, threaded)


def warm_up() -> None:
    """Import the compiler and build the runtime, so that no forked worker has to."""
    import onnx.parser

    text = '<opset_import: ["": 21]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    compile_with(onnx.parser.parse_model(text), threads=1, cache=False)


def _compile_and_compare(
    program: Program, build: Build, compare: Compare, options: Mapping[str, Any]
) -> tuple[Failure | None, list[str]]:
    try:
        model = compile_with(
            program.model(),
            threads=1,
            target=targets()[build.target],
            max_memory=_MAX_MEMORY,
            cache=False,
            checked=build.checked,
            optimize=build.optimize,
            **options,
        )
        settings = RunSettings(build.threads, _MAX_MEMORY)
        threaded = Model(Variants(model._program, model._variants.recipe, settings))
        schedules = [kernel.schedule for kernel in model._program.plan.kernels]
        return compare(program, model, threaded), schedules
    except Exception as error:
        return raised(error), []


def examine(
    program: Program, build: Build, compare: Compare = _compare, **options: Any
) -> tuple[Failure | None, list[str]]:
    """The first fault, if any; and the schedules of the kernels."""
    watch = fences.install()
    failure, schedules = _compile_and_compare(program, build, compare, options)
    if sizes := watch.overrun():
        failure = Failure("out of bounds", f"a store past the end of a block of {sizes[0]} bytes")
    return failure, schedules
