"""How far a narrow model's results lie from the wide one's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxite.calibration.feeds import Results
from onnxite.dtypes import Array


def _leaves(value: Any) -> Iterator[Array]:
    if isinstance(value, (list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif value is not None:
        yield np.asarray(value)


def flat(values: Any) -> Array:
    """All the elements of an output, or of a list of them."""
    return np.concatenate([x.ravel() for x in _leaves(values)] or [np.zeros(0)])


def relative_error(got: Array, want: Array) -> float:
    """The norm of the difference over that of `want`. Of other types, the share that differs."""
    if got.shape != want.shape:
        return math.inf
    if want.dtype.kind in "biuOU":
        return float(np.mean(got != want)) if want.size else 0.0
    got, want = got.astype(np.float64), want.astype(np.float64)
    differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
    apart = np.linalg.norm(got[differs] - want[differs])
    size = np.linalg.norm(want[np.isfinite(want)])
    return 0.0 if apart == 0 else float(apart / size) if size and np.isfinite(apart) else math.inf


def worst_error(got: Sequence[Results], want: Sequence[Results]) -> float:
    pairs = ([flat([each[name] for each in side]) for side in (got, want)] for name in want[0])
    return max((relative_error(*pair) for pair in pairs), default=0.0)
