"""The router that picks a token's experts from its best groups of them."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import float32, int32
from onnxite.graph import Tensor, compute, elementwise, require
from onnxite.ops.elementwise.activations import sigmoid
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import as_vector, transpose, view
from onnxite.ops.products.matrices import matmul
from onnxite.ops.reductions.reduction import reduce_sum
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted, require_shape
from onnxite.symbolic import Expr, product


def _among_best(scores: Tensor, count: int, eligible: Tensor | None = None) -> Tensor:
    """Whether each is one of the `count` highest in its row that are eligible."""

    def element(*at: Expr) -> Expr:
        def precedes(i: Expr) -> Expr:
            rival = (*at[:-1], i)
            wins = sym.select(i < at[-1], scores[rival] >= scores[at], scores[rival] > scores[at])
            return sym.cast(wins if eligible is None else wins & eligible[rival], int32)

        is_best = sym.reduce("add", scores.shape[-1:], precedes) < min(count, int32.highest)
        return is_best if eligible is None else is_best & eligible[at]

    return compute(scores.shape, element)


@onnx_op("MoEGroupRouter", domain=DOMAIN)
def group_router(
    x: Tensor,
    bias: Tensor,
    projection: Tensor | None = None,
    *,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    group_topk: int = 2,
    router_sentinel: float = -10000.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The logarithms of the chosen experts' weights; then every score, and every weight.

    Open in the spec: of tied groups or experts, the first is chosen.
    """
    require(min(top_k, topk_group, group_topk) > 0, "top_k, topk_group or group_topk is below 1")
    require(topk_group <= n_group, f"topk_group is more than the {n_group} groups")
    require(x.rank >= 2, "expected a row for each token", x)
    logits = view(converted(x, float32), [product(x.shape[:-1]), x.shape[-1]])
    if projection is not None:
        require_shape(projection, "projection_weight", bias.size, x.shape[-1])
        logits = matmul(logits, transpose(converted(projection, float32)))
    tokens, experts = logits.shape
    require(sym.equal(experts % n_group, 0), f"the experts do not make {n_group} groups", logits)
    require(sym.as_index(experts) >= top_k, f"there are fewer than {top_k} experts", logits)
    weights = sigmoid(logits)
    scores = weights + as_vector(bias, "expert_bias", experts)

    size = experts // n_group
    groups = view(scores, [tokens, n_group, size])
    counted = elementwise(lambda c, s: sym.select(c, s, 0), _among_best(groups, group_topk), groups)
    is_open = _among_best(reduce_sum(counted, [2], keepdims=False), topk_group)
    eligible = view(compute(groups.shape, lambda t, g, _: is_open[t, g]), scores.shape)

    def routed(is_chosen: Expr, weight: Expr) -> Expr:
        return sym.select(is_chosen, sym.apply("log", sym.maximum(weight, 1e-20)), router_sentinel)

    y = elementwise(routed, _among_best(scores, top_k, eligible), weights)
    return converted(y, x.dtype), scores, weights
