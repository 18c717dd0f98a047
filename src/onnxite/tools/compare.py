"""How far an output is from what it should be. The benchmarks load this file alone."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from onnxite.dtypes import Array

# Sums taken in another order differ by about this much of an output's usual size, by type.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_NARROW_TOLERANCE = 0.25
_FLOAT16_MASK = 65504  # the largest of its type, and still too near ordinary values to stand out
_NEVER_OUTLYING = 100
_OUTLYING_DECILES = 64  # of normally distributed values, 8 standard deviations


class Difference(NamedTuple):
    """An element's error is a share of its expected magnitude, or of the usual one if larger.

    `error` is the largest of them.
    """

    error: float
    matches: bool
    detail: str = ""
    mean: float = 0


def _unlike(detail: str) -> Difference:
    return Difference(math.inf, False, detail)


def _spelled(x: Array) -> str:
    return f"{'str' if x.dtype.kind in 'OU' else x.dtype}{list(x.shape)}"


def _worst(got: Array, want: Array, errors: Array, wrong: Array) -> str:
    at = np.unravel_index(np.argmax(errors), errors.shape)
    return (
        f"{np.count_nonzero(wrong)} of {wrong.size} elements differ; "
        f"at {[int(i) for i in at]} expected {want[at]}, got {got[at]}"
    )


def _usual_size(sizes: Array) -> float:
    """The largest, but for masks and outliers. Repeats count once, as most may be masked."""
    sizes = sizes[sizes != _FLOAT16_MASK]
    largest = float(sizes.max(initial=0))
    if largest <= _NEVER_OUTLYING:
        return largest or 1
    distinct = np.unique(sizes)
    limit = max(_NEVER_OUTLYING, _OUTLYING_DECILES * float(distinct[len(distinct) // 10]))
    return float(distinct[distinct <= limit].max(initial=0)) or 1


def _arrays(got: Array, want: Array, tolerance: float | None) -> Difference:
    if _spelled(got) != _spelled(want):
        return _unlike(f"expected {_spelled(want)}, got {_spelled(got)}")
    if want.dtype.kind in "OU":
        wrong = np.asarray(got != want)
        return _unlike(_worst(got, want, wrong, wrong)) if wrong.any() else Difference(0, True)
    with np.errstate(all="ignore"):
        a, b = got.astype(np.float64), want.astype(np.float64)
        same = (got == want) | (np.isnan(a) & np.isnan(b))
        scale = np.maximum(np.abs(b), _usual_size(np.abs(b[np.isfinite(b)])))
        errors = np.where(same, 0, np.nan_to_num(np.abs(a - b) / scale, nan=np.inf, posinf=np.inf))
    if tolerance is None and "float" in want.dtype.name:
        tolerance = _TOLERANCES.get(want.dtype.name, _NARROW_TOLERANCE)
    wrong = errors > tolerance if tolerance else ~same
    detail = _worst(got, want, errors + wrong, wrong) if wrong.any() else ""
    mean = float(errors.sum()) / max(errors.size, 1)
    return Difference(float(errors.max(initial=0)), not detail, detail, mean)


def difference(got: Any, want: Any, tolerance: float | None = None) -> Difference:
    """By default floats get a tolerance that suits their type, and the rest must be equal."""
    if isinstance(want, Mapping) and isinstance(got, Mapping) and got.keys() == want.keys():
        return difference(np.array([got[k] for k in want]), np.array([*want.values()]), 1e-4)
    if isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        parts = (difference(a, b, tolerance) for a, b in zip(got, want, strict=True))
        return max(parts, key=lambda d: (not d.matches, d.error), default=Difference(0, True))
    if got is None and want is None:
        return Difference(0, True)
    if any(x is None or isinstance(x, (list, Mapping)) for x in (got, want)):
        return _unlike("the two differ in kind, length or keys")
    return _arrays(np.asarray(got), np.asarray(want), tolerance)
