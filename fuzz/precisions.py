"""The campaign over precisions: random graphs of layers, narrowed however small they are."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple
from unittest import mock

import numpy as np

from fuzz import workers
from fuzz.campaign import JUDGING, Finding, Outcome
from fuzz.generate import generate
from fuzz.graphs import schedule_names, text_of
from fuzz.program import Program, Value
from fuzz.shrink import shrink
from fuzz.trial import Build, Failure, bit_difference, compare_on_nans, examine, guarded
from onnxite import Model, OnnxiteError
from onnxite.api import compile_with
from onnxite.calibration.closeness import flat, relative_error
from onnxite.cpu import description
from onnxite.cpu.costs import CpuCosts, RoundingCosts, costs_of
from onnxite.dtypes import Array
from onnxite.target import Target
from onnxite.target.costs import StaticScaleCosts

_RULES = ("conv", "conv_block", "conv_transpose", "small_groups", "matmul", "gemm", "contraction")
_RULES += ("attention", "three_factors", "recurrent", "experts", "packed_weights", "fused")
_RULES += ("quantized_layer", "blocked_layers", "layer_norm", "channel_norm", "gated", "pool")
_RULES += ("activation", "transpose", "reshape", "pad", "concat", "branch", "loop")
_ROUNDING = {"bf16": 0.004, "int8": 0.02, "int4": 0.1}  # the relative error of one layer
_GROSS = 5  # times that, and times what noise of that size in the weights does
_SHAKES = 3
_FEWEST_JUDGED = 16  # nonzero elements: fewer may all be sums that happen to cancel


class Narrowing(NamedTuple):
    precision: str
    is_calibrated: bool
    max_error: float | None

    @classmethod
    def draw(cls, seed: int) -> Narrowing:
        g = Random(f"narrowing {seed}")
        precision = g.choice(["bf16", "int8", "int8", "int8", "int4", "int4"])
        max_error = g.choice([0, 0.003, 0.03]) if g.random() < 0.12 else None
        is_calibrated = max_error is not None or (precision == "int8" and g.random() < 0.6)
        return cls(precision, is_calibrated, max_error)


def _eager_costs(target: Target) -> CpuCosts:
    return replace(
        costs_of(target),
        rounding=RoundingCosts(fewest_weights=1, worth_it=math.inf),
        static_scales=StaticScaleCosts(fewest_terms=1, fewest_columns=1),
    )


def _ordinary_runs(program: Program) -> list[int]:
    """Those in which no value is empty, NaN or infinite, or has outliers."""

    def is_ordinary(x: Value, run: int) -> bool:
        is_finite = not x.is_float or np.isfinite(x.stored(run)).all()
        return (x.is_constant or x.arrays[run].size) and is_finite and x.noise[run].swayed is None

    values = program.values.values()
    return [run for run in program.runs if all(is_ordinary(x, run) for x in values)]


def _shaken(program: Program, size: float, seed: int) -> Model:
    """In float32, with noise in each weight, and so with errors like those of narrowing."""
    g, made = np.random.default_rng(seed), {name for n in program.nodes for name in n.output}

    def shake(x: Value) -> Value:
        if not (x.is_constant and x.is_float and x.arrays[0].size > 1) or x.name in made:
            return x
        exact = x.arrays[0]
        noise = g.standard_normal(exact.shape) * size * np.sqrt(np.mean(np.square(exact)))
        return replace(x, arrays=[(exact + noise).astype(exact.dtype)])

    values = {name: shake(x) for name, x in program.values.items()}
    return compile_with(replace(program, values=values).model(), threads=1, cache=False)


def _gross_error(
    program: Program, results: Mapping[int, Mapping[str, Array]], size: float
) -> Failure | None:
    def error(name: str, got: Sequence[Mapping[str, Array]]) -> float:
        want = flat([program.values[name].stored(run) for run in results]).astype(np.float64)
        found = flat([each[name] for each in got]).astype(np.float64)
        return relative_error(found, want) if np.count_nonzero(want) >= _FEWEST_JUDGED else 0

    errors = {name: error(name, [*results.values()]) for name in program.outputs}
    suspects = [name for name in errors if errors[name] > _GROSS * size]
    for seed in range(_SHAKES):
        if suspects:
            model = _shaken(program, size, seed)
            got = [model.run(program.feeds(run)) for run in results]
            suspects = [name for name in suspects if errors[name] > _GROSS * error(name, got)]
    return next((Failure("gross error", f"{n} errs by {errors[n]:.2g}") for n in suspects), None)


def _compare(way: Narrowing, program: Program, model: Model, threaded: Model) -> Failure | None:
    ordinary, results = _ordinary_runs(program), {}
    for run in program.runs:
        feeds = program.feeds(run)
        try:
            got = model.run({name: guarded(x, at_end=True) for name, x in feeds.items()})
        except OnnxiteError as error:
            is_odd = any(
                x.is_float and not np.isfinite(x.stored(run)).all() for x in program.values.values()
            )
            if way.is_calibrated and is_odd and "NaN or infinity" in str(error):
                continue
            raise
        for name in program.outputs:
            ours, want = got[name], program.values[name].stored(run)
            if (ours.dtype, ours.shape) != (want.dtype, want.shape):
                return Failure("changed type", f"{name} in run {run}: {ours.dtype}{ours.shape}")
        again = threaded.run({name: guarded(x, at_end=False) for name, x in feeds.items()})
        if failure := bit_difference(got, again, str(run)):
            return failure
        if run in ordinary:
            results[run] = got
    gross = _gross_error(program, results, _ROUNDING[way.precision])
    return gross or compare_on_nans(program, model, threaded)


def _examine(program: Program, build: Build, way: Narrowing) -> tuple[Failure | None, list[str]]:
    feeds = [program.feeds(run) for run in _ordinary_runs(program)] if way.is_calibrated else []
    options = {"calibration": feeds, "max_error": way.max_error} if feeds else {}
    with mock.patch.object(description, "costs_of", _eager_costs):
        return examine(program, build, partial(_compare, way), precision=way.precision, **options)


@dataclass(frozen=True)
class Precisions:
    rules: tuple[str, ...] = ()
    target: str | None = None
    patience: float = 120
    shrinking: float = 10

    def _case(self, seed: int) -> tuple[Program, Build, Narrowing]:
        drawn = Build.draw(seed)
        build = drawn._replace(target=self.target or drawn.target, checked=True, optimize=True)
        return generate(seed, self.rules or _RULES), build, Narrowing.draw(seed)

    def attempt(self, seed: int, announce: workers.Announce) -> Outcome:
        announce(JUDGING)
        program, build, way = self._case(seed)
        announce("compiling and running")
        failure, notes = _examine(program, build, way)
        label = way.precision + "+calibration" * way.is_calibrated
        reached = {
            "precisions": {label, *["max_error"] * (way.max_error is not None)},
            "schedules": {name for note in notes for name in schedule_names(note)},
        }
        return Outcome(failure, reached)

    def explain(self, seed: int, failure: Failure, folder: Path | None) -> Finding:
        program, build, way = self._case(seed)

        def test(candidate: Program) -> Failure | None:
            result = workers.isolated(lambda _: _examine(candidate, build, way)[0], self.patience)
            return Failure(result.how) if isinstance(result, workers.Death) else result

        program, failure = shrink(program, failure, test, self.shrinking)
        return Finding(failure, f"{build}\n{way}\n{text_of(program)}")
