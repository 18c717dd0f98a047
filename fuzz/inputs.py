"""The campaign over bad inputs: wild indices, shapes and sizes, fed to sound models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from fuzz import workers
from fuzz.campaign import JUDGING, Finding, Outcome
from fuzz.files import AWKWARD, MAX_MEMORY
from fuzz.generate import generate
from fuzz.graphs import text_of
from fuzz.trial import Failure, guarded, raised
from onnxite import Model
from onnxite.api import compile_with
from onnxite.dtypes import Array

_FEEDS = 60  # for each model


def _spoiled(g: Random, x: Array) -> Array:
    if x.ndim and (not x.size or g.random() < (0.6 if x.size > 12 else 0.1)):
        shape, axis = list(x.shape), g.randrange(x.ndim)
        shape[axis] = g.choice([0, 1, 2, shape[axis] + 1, max(shape[axis] - 1, 0)])
        return np.resize(x, shape)
    x, wild = x.copy(), [np.nan, np.inf, -np.inf, 1e30, 0.5] * 2 * ("float" in x.dtype.name)
    for _ in range(g.choice([1, 1, 2, 4])):
        with np.errstate(all="ignore"):
            x.flat[g.randrange(x.size)] = np.array(g.choice([*AWKWARD, *wild])).astype(x.dtype)
    return x


def abuse(
    g: Random, model: Model, sound: Sequence[Mapping[str, Any]], announce: workers.Announce
) -> Outcome:
    """Each run on spoiled feeds must give a result, or one of our errors."""
    names = [n for n, x in sound[0].items() if isinstance(x, np.ndarray) and not x.dtype.hasobject]
    ends = set()
    for _ in range(_FEEDS if names else 0):
        feeds = g.choice(sound)
        small = [1 + 5 * (feeds[name].size < 12) for name in names]
        changed = {n: _spoiled(g, feeds[n]) for n in g.choices(names, small, k=g.randint(1, 2))}
        shown = {n: x.tolist() if x.size < 12 else x.shape for n, x in changed.items()}
        announce(told := f"running with {shown}")
        try:
            model.run(
                {n: guarded(x, at_end=True) for n, x in (feeds | changed).items()}, timeout=0.05
            )
            ends.add("ran")
        except Exception as error:
            kind, detail = raised(error)
            if kind != "false refusal":
                return Outcome(Failure(kind, f"{told}: {detail}"), {})
            ends.add(type(error).__name__)
    return Outcome(None, {"outcomes": ends})


@dataclass(frozen=True)
class Inputs:
    """On random graphs, which must be as right afterwards as before."""

    rules: tuple[str, ...] = ()
    patience: float = 60

    def attempt(self, seed: int, announce: workers.Announce) -> Outcome:
        announce(JUDGING)
        program = generate(seed, self.rules)
        announce("compiling")
        try:
            model = compile_with(
                program.model(), threads=1, max_memory=MAX_MEMORY, cache=False, checked=True
            )
            sound = [program.feeds(run) for run in program.runs]
            before = model.run(sound[0])
            outcome = abuse(Random(seed), model, sound, announce)
            after = before if outcome.failure else model.run(sound[0])
        except Exception as error:
            return Outcome(raised(error), {})
        is_same = all(x.tobytes() == after[name].tobytes() for name, x in before.items())
        return outcome if is_same else Outcome(Failure("different afterwards"), {})

    def explain(self, seed: int, failure: Failure, folder: Path | None) -> Finding:
        return Finding(failure, text_of(generate(seed, self.rules)))
