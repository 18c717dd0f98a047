"""Mixtures of experts: each token goes through the few small networks that a router picks."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, require, same
from onnxite.ops.elementwise.activations import gelu, relu, swish
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.expert_groups import Groups, group_by_expert
from onnxite.ops.microsoft.expert_weights import (
    Element,
    Matrices,
    float4_weights,
    float_weights,
    integer_weights,
    matrices,
)
from onnxite.ops.movement.reshaping import view
from onnxite.ops.reductions.normalization import softmax
from onnxite.ops.reductions.reduction import reduce_sum
from onnxite.ops.reductions.sorting import top_k
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted, require_shape
from onnxite.symbolic import Expr, as_index, product

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": relu,
    "gelu": partial(gelu, approximate="tanh"),
    "silu": swish,
}
_TALLEST_GROUP = 48  # enough rows to repay fetching the weights; more would only add padding
_MIXER_MARGIN = 0.02  # twice the jitter that Phi-MoE was trained with


class _Layer(NamedTuple):
    stored: Matrices
    weight: Element
    bias: Tensor | None

    def applied(self, x: Tensor, groups: Groups) -> Tensor:
        """`x` is [groups, rows, inputs]."""
        data, outputs, inputs, _ = self.stored
        same(x.shape[-1], inputs, "the experts' weights do not fit their input", x)
        require_shape(self.bias, "a bias", data.shape[0], outputs)

        def element(g: Expr, r: Expr, n: Expr) -> Expr:
            e = as_index(groups.experts[g])
            total = sym.reduce("add", [inputs], lambda k: x[g, r, k] * self.weight(e, n, k))
            return total if self.bias is None else total + sym.cast(self.bias[e, n], x.dtype)

        return compute([*x.shape[:2], outputs], element)


def _activated(
    x: Tensor,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    swiglu_fusion: int = 0,
    swiglu_limit_after_activation: bool = False,
) -> Tensor:
    require(not swiglu_limit_after_activation, "a limit after the activation is not supported")
    if activation_type != "swiglu":
        require(activation_type in _ACTIVATIONS, f"the activation {activation_type!r} is unknown")
        return _ACTIVATIONS[activation_type](x)
    require(swiglu_fusion in (1, 2), "swiglu needs a swiglu_fusion of 1 or 2")
    require(sym.equal(x.shape[2] % 2, 0), "swiglu needs an even number of outputs", x)
    half = x.shape[2] // 2

    def part(which: int, lowest: float) -> Tensor:
        def element(t: Expr, s: Expr, n: Expr) -> Expr:
            at = 2 * n + which if swiglu_fusion == 1 else n + which * half
            return sym.clamp(x[t, s, at], lowest, swiglu_limit)

        return compute([*x.shape[:2], half], element)

    gate, linear = part(0, -math.inf), part(1, -swiglu_limit)
    return swish(gate, alpha=activation_alpha) * (linear + activation_beta)


def _mixed(
    x: Tensor, layers: list[_Layer], chosen: Tensor, shares: Tensor, activation: dict[str, Any]
) -> Tensor:
    first, second = layers
    hidden, experts = x.shape[-1], first.stored.data.shape[0]
    tokens = view(converted(x, x.dtype.wide), [chosen.shape[0], hidden])
    # Weights that arrive at run time would be packed again for each group.
    is_constant = all(layer.stored.data.constant is not None for layer in layers)
    groups = group_by_expert(chosen, experts, _TALLEST_GROUP if is_constant else 1)
    rows = compute([*groups.tokens.shape, hidden], lambda g, r, i: tokens[groups.tokens[g, r], i])
    results = second.applied(_activated(first.applied(rows, groups), **activation), groups)
    flat = view(results, [groups.tokens.size, hidden])

    def mixture(t: Expr, i: Expr) -> Expr:
        return sym.reduce(
            "add", chosen.shape[1:], lambda s: flat[groups.places[t, s], i] * shares[t, s]
        )

    return converted(view(compute(tokens.shape, mixture), x.shape), x.dtype)


def _hidden(x: Tensor) -> sym.Dim:
    require(x.rank in (2, 3), "expected tokens, or sequences of them", x)
    return x.shape[-1]


def _router(x: Tensor, logits: Tensor, layers: list[_Layer]) -> Tensor:
    for layer in layers:
        require_shape(logits, "router_probs", product(x.shape[:-1]), layer.stored.data.shape[0])
    return converted(logits, x.dtype.wide)


def _best_experts(logits: Tensor, k: int, *, first_wins: bool) -> Tensor:
    require(k > 0, f"k is {k}")
    if first_wins:
        return top_k(logits, k)[1]
    last = logits.shape[1] - 1
    _, places = top_k(compute(logits.shape, lambda t, e: logits[t, last - e]), k)
    return compute(places.shape, lambda *at: last - as_index(places[at]))


def _picked(values: Tensor, chosen: Tensor) -> Tensor:
    return compute(chosen.shape, lambda t, s: values[t, chosen[t, s]])


def _normalized(shares: Tensor) -> Tensor:
    return shares / reduce_sum(shares, [1])


def _sparse_shares(logits: Tensor, chosen: Tensor) -> Tensor:
    """Each choice's softmax among the experts that are still left and nearly as good."""
    require(sym.equal(chosen.shape[1], 2), "the sparse mixer needs k=2")

    def share(t: Expr, s: Expr) -> Expr:
        best = logits[t, chosen[t, s]]

        def rival(e: Expr) -> Expr:
            gap = best - logits[t, e]
            is_far = gap / sym.maximum(abs(logits[t, e]), best) > _MIXER_MARGIN
            is_taken = (s > 0) & sym.equal(e, as_index(chosen[t, 0]))
            return sym.select(is_far | is_taken, 0, sym.apply("exp", -gap))

        return 1 / sym.reduce("add", logits.shape[1:], rival)

    return compute(chosen.shape, share)


def _shares(logits: Tensor, chosen: Tensor, normalize: bool, is_sparse: bool) -> Tensor:
    if is_sparse:
        return _sparse_shares(logits, chosen)
    return softmax(_picked(logits, chosen)) if normalize else _picked(softmax(logits), chosen)


@onnx_op("MoE", domain=DOMAIN)
def mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    first: Tensor,
    first_bias: Tensor | None,
    second: Tensor,
    second_bias: Tensor | None = None,
    *third: Tensor | None,
    k: int = 1,
    normalize_routing_weights: bool = False,
    use_sparse_mixer: bool = False,
    **activation: Any,
) -> Tensor:
    """Open in the spec: `gelu` is the tanh approximation. Of tied experts, the last is chosen.
    `use_sparse_mixer` routes as Phi-MoE does, though ONNX Runtime ignores it on the CPU.
    """
    require(all(given is None for given in third), "a third layer, FC3, is not supported")
    layers = []
    for data, bias, is_first in ((first, first_bias, True), (second, second_bias, False)):
        stored = matrices(data, _hidden(x), data.dtype.bits, is_first=is_first)
        layers.append(_Layer(stored, float_weights(stored), bias))
    logits = _router(x, logits, layers)
    chosen = _best_experts(logits, k, first_wins=False)
    shares = _shares(logits, chosen, normalize_routing_weights, use_sparse_mixer)
    return _mixed(x, layers, chosen, shares, activation)


@onnx_op("QMoE", domain=DOMAIN)
def quantized_mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    first: Tensor,
    first_scales: Tensor,
    first_bias: Tensor | None,
    second: Tensor,
    second_scales: Tensor,
    second_bias: Tensor | None = None,
    third: Tensor | None = None,
    third_scales: Tensor | None = None,
    third_bias: Tensor | None = None,
    first_zeros: Tensor | None = None,
    second_zeros: Tensor | None = None,
    third_zeros: Tensor | None = None,
    router_weights: Tensor | None = None,
    first_factors: Tensor | None = None,
    second_factors: Tensor | None = None,
    *activation_scales: Tensor | None,
    k: int = 1,
    normalize_routing_weights: bool = False,
    use_sparse_mixer: bool = False,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    quant_type: str = "int",
    block_size: int = 0,
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
    **activation: Any,
) -> Tensor:
    """The sums are float32 at every `accuracy_level`.

    Open in the spec: with plain weights of 2, 4 or 8 bits and no `router_weights`, the chosen
    experts' shares always add up to 1, and of tied experts the last is chosen. With 3 bits or
    prepacked weights, `normalize_routing_weights` decides, and the first is chosen.
    """
    unsupported = third, third_scales, third_bias, third_zeros, *activation_scales
    require(
        all(given is None for given in unsupported), "FC3 and activation scales are not supported"
    )
    require(quant_type in ("int", "fp4", "nvfp4"), f"quant_type {quant_type!r} is not supported")
    is_prepacked = weights_prepacked == 1

    def layer(
        data: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        zeros: Tensor | None,
        factors: Tensor | None,
        *,
        is_first: bool,
    ) -> _Layer:
        bits = (
            fc1_expert_weight_bits if is_first else fc2_expert_weight_bits
        ) or expert_weight_bits
        require(bits in (2, 3, 4, 8), f"the weights have {bits} bits, not 2, 3, 4 or 8")
        stored = matrices(data, _hidden(x), bits, is_first=is_first)
        if quant_type == "int":
            require(factors is None, "integer weights have no global scale")
            weight = integer_weights(
                stored, scales, zeros, block_size=block_size, is_prepacked=is_prepacked
            )
            return _Layer(stored, weight, bias)
        require(is_prepacked, "FP4 weights are supported only with weights_prepacked=1")
        require(zeros is None, "FP4 weights have no zero points")
        return _Layer(stored, float4_weights(stored, scales, factors), bias)

    layers = [
        layer(first, first_scales, first_bias, first_zeros, first_factors, is_first=True),
        layer(second, second_scales, second_bias, second_zeros, second_factors, is_first=False),
    ]
    is_plain = not is_prepacked and all(each.stored.bits != 3 for each in layers)
    logits = _router(x, logits, layers)
    chosen = _best_experts(logits, k, first_wins=not is_plain)
    if router_weights is None:
        shares = _shares(logits, chosen, normalize_routing_weights or is_plain, use_sparse_mixer)
    else:
        require(not use_sparse_mixer, "the sparse mixer takes no router_weights")
        require_shape(router_weights, "router_weights", *logits.shape)
        shares = _picked(converted(router_weights, logits.dtype), chosen)
        shares = _normalized(shares) if normalize_routing_weights else shares
    return _mixed(x, layers, chosen, shares, activation)
