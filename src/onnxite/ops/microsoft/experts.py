"""Mixtures of experts: each token goes through the few small networks that a router picks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from onnxite import symbolic as sym
from onnxite.dtypes import int32, uint8
from onnxite.graph import Tensor, compute, require, same
from onnxite.ops.elementwise.activations import gelu, relu, swish
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.quantized_blocks import code_in_byte
from onnxite.ops.movement.reshaping import view
from onnxite.ops.quantized.linear import dequantized
from onnxite.ops.reductions.normalization import softmax
from onnxite.ops.reductions.reduction import reduce_sum
from onnxite.ops.reductions.sorting import top_k
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_shape, widened
from onnxite.symbolic import Dim, Expr, ceil_div, product

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": relu,
    "gelu": partial(gelu, approximate="tanh"),
    "silu": swish,
}


class _Layer(NamedTuple):
    shape: tuple[Dim, Dim, Dim]  # experts, outputs, inputs
    weight: Callable[[Expr, Expr, Expr], Expr]
    bias: Tensor | None

    def applied(self, x: Tensor, chosen: Tensor) -> Tensor:
        """`x` is [tokens, inputs], or has a row for each of a token's `chosen` experts."""
        experts, outputs, inputs = self.shape
        same(x.shape[-1], inputs, "the experts' weights do not fit their input", x)
        require_shape(self.bias, "a bias", experts, outputs)

        def element(t: Expr, s: Expr, n: Expr) -> Expr:
            row, e = (t, s)[: x.rank - 1], sym.as_index(chosen[t, s])
            total = sym.reduce("add", [inputs], lambda k: x[*row, k] * self.weight(e, n, k))
            return total if self.bias is None else total + self.bias[e, n]

        return compute([*chosen.shape, outputs], element)


def _plain_layer(weights: Tensor, bias: Tensor | None) -> _Layer:
    require(weights.rank == 3, "expected a matrix for each expert", weights)
    experts, outputs, inputs = weights.shape
    return _Layer((experts, outputs, inputs), lambda *at: weights[at], bias)


def _quantized_layer(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int
) -> _Layer:
    """There is a scale for each output, or for each block of its inputs."""
    require(bits in (2, 4, 8), f"the weights have {bits} bits, not 2, 4 or 8")
    require(codes.rank == 3 and scales.rank in (2, 3), "the ranks are wrong", codes, scales)
    require(all(x.dtype is uint8 for x in (codes, zeros) if x is not None), "expected uint8 codes")
    each = 8 // bits
    experts, outputs, inputs = codes.shape[0], codes.shape[1], codes.shape[2] * each
    require_shape(scales, "a scale", experts, outputs, *scales.shape[2:])
    require_shape(zeros, "a zero point", *scales.shape[:-1], ceil_div(scales.shape[-1], each))
    blocks = scales.shape[2] if scales.rank == 3 else 1
    require(sym.as_index(blocks) > 0, "there are no scales", scales)
    require(sym.equal(inputs % blocks, 0), "the blocks do not divide a row", codes, scales)

    def unpacked(x: Tensor, *at: Expr) -> Expr:
        return code_in_byte(x[*at[:-1], at[-1] // each], at[-1], bits)

    def weight(e: Expr, n: Expr, k: Expr) -> Expr:
        place = (e, n, k // (inputs // blocks))[: scales.rank]
        zero = sym.const(2 ** (bits - 1), int32) if zeros is None else unpacked(zeros, *place)
        return dequantized(unpacked(codes, e, n, k), zero, scales[place])

    return _Layer((experts, outputs, inputs), weight, bias)


def _activated(
    x: Tensor,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_limit: float = math.inf,
    swiglu_fusion: int = 0,
) -> Tensor:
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
    x: Tensor,
    layers: tuple[_Layer, _Layer],
    activation: Callable[[Tensor], Tensor],
    chosen: Tensor,
    shares: Tensor,
) -> Tensor:
    tokens = view(x, [product(x.shape[:-1]), x.shape[-1]])
    results = layers[1].applied(activation(layers[0].applied(tokens, chosen)), chosen)
    same(results.shape[2], x.shape[-1], "the experts' outputs are not as long as a token", x)
    mixture = reduce_sum(results * view(shares, [*shares.shape, 1]), [1], keepdims=False)
    return view(mixture, x.shape)


def _best_experts(x: Tensor, logits: Tensor, layers: tuple[_Layer, _Layer], k: int) -> Tensor:
    require(x.rank in (2, 3), "expected tokens, or sequences of them", x)
    for layer in layers:
        require_shape(logits, "router_probs", product(x.shape[:-1]), layer.shape[0])
    last = logits.shape[1] - 1
    _, places = top_k(compute(logits.shape, lambda t, e: logits[t, last - e]), k)
    return compute(places.shape, lambda *at: last - sym.as_index(places[at]))


def _picked(values: Tensor, chosen: Tensor) -> Tensor:
    return compute(chosen.shape, lambda t, s: values[t, chosen[t, s]])


def _normalized(shares: Tensor) -> Tensor:
    return shares / reduce_sum(shares, [1])


@onnx_op("MoE", domain=DOMAIN)
@widened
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
    """Open in the spec: `gelu` is the tanh approximation. Of tied experts, the last is chosen."""
    _require_simple(third, use_sparse_mixer)
    layers = _plain_layer(first, first_bias), _plain_layer(second, second_bias)
    chosen = _best_experts(x, logits, layers, k)
    shares = _picked(softmax(logits), chosen)
    shares = _normalized(shares) if normalize_routing_weights else shares
    return _mixed(x, layers, partial(_activated, **activation), chosen, shares)


def _require_simple(third: Sequence[Tensor | None], use_sparse_mixer: bool) -> None:
    require(all(x is None for x in third), "a third layer, FC3, is not supported")
    require(not use_sparse_mixer, "the sparse mixer is not supported")


@onnx_op("QMoE", domain=DOMAIN)
@widened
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
    *,
    k: int = 1,
    normalize_routing_weights: bool = False,
    use_sparse_mixer: bool = False,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    quant_type: str = "int",
    block_size: int = 0,
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
    **activation: Any,
) -> Tensor:
    """The scales' shape gives the size of a block, and the sums are float32 at every level.

    Open in the spec: without `router_weights`, the chosen experts' shares always add up to 1.
    """
    _require_simple((third, third_scales, third_bias, third_zeros), use_sparse_mixer)
    require(quant_type == "int", f"quant_type is {quant_type!r}, and only 'int' is supported")
    require(weights_prepacked != 1, "the weights are prepacked for another engine")
    bits = [own or expert_weight_bits for own in (fc1_expert_weight_bits, fc2_expert_weight_bits)]
    layers = (
        _quantized_layer(first, first_scales, first_zeros, first_bias, bits[0]),
        _quantized_layer(second, second_scales, second_zeros, second_bias, bits[1]),
    )
    chosen = _best_experts(x, logits, layers, k)
    if router_weights is None:
        shares = softmax(_picked(logits, chosen))
    else:
        require_shape(router_weights, "router_weights", *logits.shape)
        shares = _picked(router_weights, chosen)
        shares = _normalized(shares) if normalize_routing_weights else shares
    return _mixed(x, layers, partial(_activated, **activation), chosen, shares)
