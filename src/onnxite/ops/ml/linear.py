"""Linear models and support vector machines."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from onnxite import symbolic as sym
from onnxite.dtypes import float32, float64, int32
from onnxite.graph import (
    Tensor,
    Writable,
    compute,
    constant,
    elementwise,
    handwritten,
    require,
    same,
)
from onnxite.loops import Builder
from onnxite.ops.ml.scores import (
    as_rows,
    best_class,
    class_labels,
    logistic,
    ml_op,
    table,
    transformed,
    two_sided,
    working_type,
)
from onnxite.ops.movement.indexing import take
from onnxite.ops.products.matrices import gemm
from onnxite.ops.support.operands import converted
from onnxite.symbolic import Expr, as_index

Floats = Sequence[float]

_LEAST_PROBABILITY = 1e-7
_COUPLING_ROUNDS, _COUPLING_TOLERANCE = 100, 0.005  # LIBSVM's, on which its results depend


def _affine(x: Tensor, coefficients: Floats, intercepts: Floats, targets: int) -> Tensor:
    rows = as_rows(x, working_type(x))
    weights = table(coefficients, targets, rows.dtype, "coefficients")
    same(rows.shape[1], weights.shape[1], f"expected {weights.shape[1]} features", x)
    return gemm(
        rows, weights, constant(intercepts, rows.dtype) if intercepts else None, transB=True
    )


@ml_op("LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    scores = _affine(x, coefficients, intercepts, targets)
    return converted(transformed(scores, post_transform), float32)


@ml_op("LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Sequence[int] | None = None,
    classlabels_strings: Sequence[str] | None = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """Open in the spec: one score s for two classes gives [1 - s, s] with no `post_transform`, and
    else the transform of [-s, s]. `multi_class` has no effect.
    """
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes = len(classlabels_ints or classlabels_strings or ())
    is_one_row = classes == 2 and x.rank > 0 and x.shape[-1] == len(coefficients)
    targets = len(intercepts) or (1 if is_one_row else classes)
    require(targets == classes or (targets, classes) == (1, 2), "labels and intercepts differ")
    scores = _affine(x, coefficients, intercepts, targets)
    if targets == classes:
        best, results = best_class(scores), transformed(scores, post_transform)
    else:
        best = compute(scores.shape[:1], lambda n: as_index(scores[n, 0] > 0))
        results = two_sided(scores, post_transform, is_probability=post_transform == "NONE")
    return take(labels, best, 0), converted(results, float32)


def _kernel_values(x: Tensor, vectors: Floats, count: int, kind: str, parameters: Floats) -> Tensor:
    """[samples, support vectors]"""
    require(kind in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"kernel_type {kind!r} is unknown")
    require(len(parameters) in (0, 3), "kernel_params must be gamma, coef0 and degree")
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    if kind != "RBF":
        products = _affine(x, vectors, (), count)
        if kind == "LINEAR":
            return products
        if kind == "SIGMOID":
            return elementwise(lambda p: sym.apply("tanh", p * gamma + offset), products)
        return elementwise(lambda p: sym.apply("pow", p * gamma + offset, degree), products)
    rows = as_rows(x, working_type(x))
    centres = table(vectors, count, rows.dtype, "support_vectors")
    features = same(rows.shape[1], centres.shape[1], f"expected {centres.shape[1]} features", x)

    def element(n: Expr, v: Expr) -> Expr:
        # Expanding the square into products would cancel catastrophically far from the origin.
        squared = lambda f: (gap := rows[n, f] - centres[v, f]) * gap
        return sym.apply("exp", sym.reduce("add", [features], squared) * -gamma)

    return compute((rows.shape[0], count), element)


@ml_op("SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: bool = False,
    post_transform: str = "NONE",
) -> Tensor:
    if n_supports:
        x = _kernel_values(x, support_vectors, n_supports, kernel_type, kernel_params)
    scores = _affine(x, coefficients, rho[:1], 1)
    if one_class:
        scores = elementwise(lambda score: sym.select(score > 0, 1.0, -1.0), scores)
    return converted(transformed(scores, post_transform), float32)


def _duels(values: Tensor, coefficients: Floats, rho: Floats, counts: Sequence[int]) -> Tensor:
    """[samples, pairs of classes]: the margin by which each pair's first class wins."""
    classes = len(counts)
    weights = table(coefficients, classes - 1, values.dtype, "coefficients")
    same(weights.shape[1], values.shape[1], "coefficients do not fit the support vectors")
    require(len(rho) == classes * (classes - 1) // 2, "rho needs a value for each pair of classes")
    starts = constant(np.cumsum([0, *counts]))

    def share(n: Expr, own: Expr, rival: Expr) -> Expr:
        first = as_index(starts[own])
        term = lambda v: values[n, first + v] * weights[rival, first + v]
        return sym.reduce("add", [as_index(starts[own + 1]) - first], term)

    shares = compute((values.shape[0], classes, classes - 1), share)
    pairs = constant(list(itertools.combinations(range(classes), 2)))
    bias = constant(rho, values.dtype)

    def margin(n: Expr, p: Expr) -> Expr:
        i, j = as_index(pairs[p, 0]), as_index(pairs[p, 1])
        return shares[n, i, j - 1] + shares[n, j, i] + bias[p]

    return compute((values.shape[0], len(rho)), margin)


def _pair_number(i: Expr, j: Expr, classes: int) -> Expr:
    """The position of two different classes among the pairs; 0 for equal ones."""
    low, high = sym.minimum(i, j), sym.maximum(i, j)
    return sym.select(sym.equal(i, j), 0, low * (2 * classes - low - 1) // 2 + high - low - 1)


def _coupled(wins: Tensor, classes: int) -> Tensor:
    """Class probabilities from those of each pair, by Wu, Lin and Weng's second method."""

    def beats(n: Expr, i: Expr, j: Expr) -> Expr:
        first = sym.cast(wins[n, _pair_number(i, j, classes)], float64)
        return sym.select(sym.equal(i, j), 0, sym.select(i < j, first, 1 - first))

    samples = wins.shape[0]
    r = compute((samples, classes, classes), beats)

    def quadratic(n: Expr, i: Expr, j: Expr) -> Expr:
        losses = sym.reduce("add", [classes], lambda k: r[n, k, i] * r[n, k, i])
        return sym.select(sym.equal(i, j), losses, -r[n, j, i] * r[n, i, j])

    q = compute(r.shape, quadratic)

    def write(b: Builder, n: Expr, p: Writable, qp: Writable) -> None:
        zero = sym.const(0, float64)
        with b.loop(classes) as i:
            p[n, i] = 1 / classes
        with b.loop(max(_COUPLING_ROUNDS, classes)):
            pqp, error = b.variable(zero, "pqp"), b.variable(zero, "error")
            with b.loop(classes) as i:
                qp[n, i] = 0
                with b.loop(classes) as j:
                    qp[n, i] = qp[n, i] + q[n, i, j] * p[n, j]
                b.assign(pqp, pqp + p[n, i] * qp[n, i])
            with b.loop(classes) as i:
                b.assign(error, sym.maximum(error, abs(qp[n, i] - pqp)))
            b.break_if(error < _COUPLING_TOLERANCE / classes)
            with b.loop(classes) as i:
                step = b.let((pqp - qp[n, i]) / q[n, i, i])
                shrink = b.let(1 / (1 + step))
                p[n, i] = p[n, i] + step
                b.assign(pqp, (pqp + step * (step * q[n, i, i] + 2 * qp[n, i])) * shrink * shrink)
                with b.loop(classes) as j:
                    qp[n, j] = (qp[n, j] + step * q[n, i, j]) * shrink
                    p[n, j] = p[n, j] * shrink

    outputs = [(float64, (samples, classes))] * 2
    return handwritten(write, outputs, tasks=samples, work=64 * classes**2)[0]


@ml_op("SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
    classlabels_ints: Sequence[int] | None = None,
    classlabels_strings: Sequence[str] | None = None,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """Open in the spec: as in LIBSVM, the label is the class that wins the most pairs. The scores
    are class probabilities if `prob_a` is given, and else each pair's margin, or [-s, s] for one.
    """
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes, vectors = len(classlabels_ints or classlabels_strings or ()), sum(vectors_per_class)
    if not vectors:
        scores = _affine(x, coefficients, rho[:1], classes)
        results = transformed(scores, post_transform)
        return take(labels, best_class(scores), 0), converted(results, float32)
    fits = len(vectors_per_class) == classes > 1 and min(vectors_per_class) >= 0
    require(fits, "vectors_per_class needs a count for each of two or more classes")
    values = _kernel_values(x, support_vectors, vectors, kernel_type, kernel_params)
    margins = _duels(values, coefficients, rho, vectors_per_class)

    def votes(n: Expr, i: Expr) -> Expr:
        def won(j: Expr) -> Expr:
            first_wins = margins[n, _pair_number(i, j, classes)] > 0
            return sym.cast(((i < j) & first_wins) | ((j < i) & ~first_wins), int32)

        return sym.reduce("add", [classes], won)

    best = best_class(compute((margins.shape[0], classes), votes))
    if prob_a:
        require(len(prob_a) == len(prob_b) == len(rho), "prob_a, prob_b and rho differ in length")
        odds = margins * constant(prob_a, margins.dtype) + constant(prob_b, margins.dtype)
        chance = lambda v: sym.clamp(logistic(-v), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        results = transformed(_coupled(elementwise(chance, odds), classes), post_transform)
    elif classes == 2:
        results = two_sided(margins, post_transform, is_probability=False)
    else:
        results = transformed(margins, post_transform)
    return take(labels, best, 0), converted(results, float32)
