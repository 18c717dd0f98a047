"""Loss functions."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import int64
from onnxite.graph import Tensor, compute, require, same
from onnxite.ops.reductions.normalization import log_softmax
from onnxite.ops.reductions.reduction import reduce_sum
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted, require_all, widened
from onnxite.symbolic import Expr


@onnx_op("NegativeLogLikelihoodLoss", since=12)
@widened
def negative_log_likelihood(
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Open in the spec: a label that is neither a class nor `ignore_index` is an error."""
    require(reduction in ("none", "sum", "mean"), f"unknown reduction {reduction!r}")
    misfit = "the labels must have the input's shape, without its second axis"
    require(x.rank >= 2 and labels.rank == x.rank - 1, misfit, x, labels)
    batch, classes, *rest = x.shape
    shape = [
        same(a, b, misfit, x, labels) for a, b in zip(labels.shape, (batch, *rest), strict=True)
    ]
    if weights is not None:
        fits = weights.rank == 1 and sym.equal(weights.shape[0], classes)
        require(fits, "expected one weight for each class", x, weights)
    labels = converted(labels, int64)

    def counts(label: Expr) -> Expr:
        return sym.TRUE if ignore_index is None else ~sym.equal(label, ignore_index)

    def is_valid(label: Expr) -> Expr:
        return ~counts(label) | sym.within(label, classes)

    def weight(*at: Expr) -> Expr:
        value = sym.const(1, x.dtype) if weights is None else weights[labels[at]]
        return sym.branch(counts(labels[at]), value, 0)

    def loss(*at: Expr) -> Expr:
        return sym.branch(counts(labels[at]), -x[at[0], labels[at], *at[1:]] * weight(*at), 0)

    require_all(labels, is_valid, "a label is not one of the classes", x)
    losses = compute(shape, loss)
    if reduction == "none":
        return losses
    total = reduce_sum(losses, keepdims=False)
    return (
        total if reduction == "sum" else total / reduce_sum(compute(shape, weight), keepdims=False)
    )


@onnx_op("SoftmaxCrossEntropyLoss", since=12)
@widened
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """The loss, and the log-probabilities."""
    x = log_softmax(scores, axis=1)
    loss = negative_log_likelihood(
        x, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, x
