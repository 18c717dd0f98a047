"""The campaign over bad inputs: wild indices, shapes and sizes, fed to sound models."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np

from fuzz import workers
from fuzz.campaign import JUDGING, Finding, Outcome
from fuzz.files import AWKWARD, MAX_MEMORY
from fuzz.generate import generate
from fuzz.graphs import text_of
from fuzz.trial import Failure, guarded, mismatch, raised
from onnxite import OnnxiteError
from onnxite.api import compile_with
from onnxite.dtypes import Array

_FEEDS = 60  # for each model


def _spoiled(g: Random, x: Array) -> Array:
    if x.ndim and (not x.size or g.random() < (0.6 if x.size > 12 else 0.1)):
        shape, axis = list(x.shape), g.randrange(x.ndim)
        shape[axis] = g.choice([0, 1, 2, shape[axis] + 1, max(shape[axis] - 1, 0)])
        return np.resize(x, shape)
    x, wild = x.copy(), [np.nan, np.inf, -np.inf, 1e30, 0.5] * 2 * (x.dtype.kind == "f")
    for _ in range(g.choice([1, 1, 2, 4])):
        with np.errstate(all="ignore"):
            x.flat[g.randrange(x.size)] = np.array(g.choice([*AWKWARD, *wild])).astype(x.dtype)
    return x


@dataclass(frozen=True)
class Inputs:
    """Each run must give a result or one of our errors, and leave the model usable."""

    rules: tuple[str, ...] = ()
    patience: float = 60

    def attempt(self, seed: int, announce: workers.Announce) -> Outcome:
        announce(JUDGING)
        g, program, ends, told = Random(seed), generate(seed, self.rules), set(), "compiling"
        announce(told)
        try:
            model = compile_with(
                program.model(), threads=1, max_memory=MAX_MEMORY, cache=False, checked=True
            )
            for _ in range(_FEEDS if model.inputs else 0):
                feeds = program.feeds(g.choice(program.runs))
                small = [1 + 5 * (x.size < 12) for x in feeds.values()]
                changed = {n: _spoiled(g, feeds[n]) for n in g.choices([*feeds], small, k=2)}
                shown = {n: x.tolist() if x.size < 12 else x.shape for n, x in changed.items()}
                announce(told := f"running with {shown}")
                try:
                    placed = {n: guarded(x, at_end=True) for n, x in (feeds | changed).items()}
                    model.run(placed, timeout=0.05)
                    ends.add("ran")
                except OnnxiteError as error:
                    if raised(error).kind == "out of bounds":
                        raise
                    ends.add(type(error).__name__)
            got = model.run(program.feeds(0))
        except Exception as error:
            kind, detail = raised(error)
            return Outcome(Failure(kind, f"{told}: {detail}"), {})
        wrong = "".join(mismatch(x, program.values[name], 0) for name, x in got.items())
        return Outcome(Failure("wrong afterwards", wrong) if wrong else None, {"outcomes": ends})

    def explain(self, seed: int, failure: Failure, folder: Path | None) -> Finding:
        return Finding(failure, text_of(generate(seed, self.rules)))
