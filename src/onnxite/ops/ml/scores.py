"""What the predictors share: their input as rows, and the way from scores to results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from onnxite import symbolic as sym
from onnxite.dtypes import DType, float32, float64, int64, string
from onnxite.graph import Tensor, compute, constant, elementwise, require
from onnxite.ops.movement.reshaping import view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted
from onnxite.symbolic import Expr

F = TypeVar("F", bound=Callable[..., Any])

# In the order that TreeEnsemble numbers them.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147


def ml_op(name: str, since: int = 1) -> Callable[[F], F]:
    return onnx_op(name, since, domain="ai.onnx.ml")


def working_type(x: Tensor) -> DType:
    return float64 if x.dtype is float64 else float32


def as_rows(x: Tensor, dtype: DType) -> Tensor:
    """[samples, features]. A vector is one sample."""
    require(x.rank in (1, 2), "expected [samples, features]", x)
    return converted(x if x.rank == 2 else view(x, [1, x.size]), dtype)


def table(values: Sequence[float], rows: int, dtype: DType, name: str) -> Tensor:
    """An attribute's values as a matrix."""
    require(rows > 0 and len(values) % rows == 0, f"{name} does not hold {rows} equal rows")
    return constant(np.reshape(values, (rows, len(values) // rows)), dtype)


def class_labels(integers: Sequence[int] | None, strings: Sequence[str] | None) -> Tensor:
    require(bool(integers) != bool(strings), "expected either integer or string labels")
    return constant(np.array(strings, object), string) if strings else constant(integers, int64)


def best_class(scores: Tensor) -> Tensor:
    """The first position of each row's largest score; 0 for a row with NaN."""
    rows, classes = scores.shape
    top = compute([rows], lambda n: sym.reduce("max", [classes], lambda c: scores[n, c]))

    def first(n: Expr) -> Expr:
        return sym.reduce("min", [classes], lambda c: sym.select(scores[n, c] < top[n], classes, c))

    return compute([rows], first)


def logistic(score: Expr) -> Expr:
    return 1 / (1 + sym.apply("exp", -score))


def _probit(p: Expr) -> Expr:
    """By Winitzki's closed form of the inverse error function, as in ONNX Runtime."""
    x = 2 * p - 1
    log = sym.apply("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + log / 2
    size = sym.apply("sqrt", sym.apply("sqrt", middle * middle - log / _WINITZKI) - middle)
    return sym.select(x < 0, -size, size) * math.sqrt(2)


def transformed(scores: Tensor, transform: str) -> Tensor:
    """[samples, classes] after a `post_transform`."""
    require(transform in TRANSFORMS, f"post_transform {transform!r} is unknown")
    if transform == "NONE":
        return scores
    if transform in ("LOGISTIC", "PROBIT"):
        return elementwise(logistic if transform == "LOGISTIC" else _probit, scores)
    rows, classes = scores.shape
    top = compute([rows], lambda n: sym.reduce("max", [classes], lambda c: scores[n, c]))

    def weight(n: Expr, c: Expr) -> Expr:
        skipped = transform == "SOFTMAX_ZERO" and abs(scores[n, c]) <= _NEARLY_ZERO
        return sym.select(skipped, 0, sym.apply("exp", scores[n, c] - top[n]))

    weights = compute(scores.shape, weight)
    total = compute([rows], lambda n: sym.reduce("add", [classes], lambda c: weights[n, c]))
    return compute(scores.shape, lambda n, c: weights[n, c] / total[n])


def two_sided(scores: Tensor, transform: str, *, is_probability: bool) -> Tensor:
    """Both classes' results from [samples, 1], the second class's probability or margin."""
    total = 1 if is_probability else 0
    both = lambda n, c: sym.select(c > 0, scores[n, 0], total - scores[n, 0])
    return transformed(compute((scores.shape[0], 2), both), transform)
