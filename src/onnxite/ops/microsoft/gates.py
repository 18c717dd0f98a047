"""The gates around a language model's recurrent layers, experts and memories."""

from __future__ import annotations

from collections.abc import Callable

from onnxite import symbolic as sym
from onnxite.dtypes import float32
from onnxite.graph import Tensor, compute, elementwise, require
from onnxite.ops.elementwise.activations import sigmoid, softplus, swish
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import as_vector, view
from onnxite.ops.reductions.normalization import rms_norm
from onnxite.ops.reductions.reduction import reduce_sum
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_shape, scalar, widened
from onnxite.symbolic import Expr

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": swish,
    "swish": swish,
    "sigmoid": sigmoid,
}


@onnx_op("LinearAttentionGate", domain=DOMAIN)
@widened
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    require(a.rank > 0, "expected a value for each head", a)
    require_shape(b, "b", *a.shape)
    steps = softplus(a + as_vector(dt_bias, "dt_bias", a.shape[-1]))
    decay = steps * as_vector(decay_scale, "decay_scale", a.shape[-1])
    return decay, None if b is None else sigmoid(b)


@onnx_op("GatedRMSNorm", domain=DOMAIN)
@widened
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Each run of the last axis that is as long as `scale` is normalized by itself."""
    require(activation in _ACTIVATIONS, f"the activation {activation!r} is unknown")
    require_shape(gate, "gate", *x.shape)
    size = scale.size
    require(x.rank > 0 and sym.as_index(size) > 0, "there is nothing to normalize", x, scale)
    require(sym.equal(x.shape[-1] % size, 0), "the scale does not divide a row", x, scale)
    heads = view(x, [*x.shape[:-1], x.shape[-1] // size, size])
    normalized, _ = rms_norm(heads, view(scale, [size]), epsilon=epsilon)
    return view(normalized, x.shape) * _ACTIVATIONS[activation](gate)


@onnx_op("GatedAdd", domain=DOMAIN)
@widened
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    require(x.rank > 0, "expected rows", x)
    require_shape(y, "Y", *x.shape)
    if gate_weight is not None:
        require(gate.rank > 0, "expected rows", gate)
        require_shape(gate_weight, "gate_weight", gate.shape[-1], 1)
        gate = sigmoid(reduce_sum(gate * view(gate_weight, gate.shape[-1:]), [-1]))
    require_shape(gate, "gate", *x.shape[:-1], 1)
    return x + y * gate


@onnx_op("ScaledSiLU", domain=DOMAIN)
@widened
def scaled_silu(x: Tensor, scale: Tensor | None = None, *, alpha: float = 1.0) -> Tensor:
    return swish(x * scalar(alpha if scale is None else scale, float32))


def _signed_root(x: Expr) -> Expr:
    root = sym.apply("sqrt", sym.maximum(abs(x), 1e-6))
    return sym.select(x > 0, root, sym.select(x < 0, -root, x))


@onnx_op("EngramGate", domain=DOMAIN)
@widened
def engram_gate(
    key: Tensor,
    query: Tensor,
    value: Tensor,
    key_scale: Tensor,
    query_scale: Tensor,
    result_scale: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor | None]:
    """The value, gated for each stream by how well key and query agree; and that, normalized."""
    require(key.rank == 4, "expected [batch, sequence, streams, hidden]", key)
    batch, tokens, streams, hidden = key.shape
    require_shape(query, "query", *key.shape)
    require_shape(value, "value", batch, tokens, hidden)

    def normalized(x: Tensor, scale: Tensor) -> Tensor:
        require_shape(scale, "a scale", streams, hidden)
        return rms_norm(x, scale, epsilon=epsilon)[0]

    agreement = reduce_sum(normalized(key, key_scale) * normalized(query, query_scale), [3])
    root = sym.apply("sqrt", sym.cast(sym.as_index(hidden), float32))
    gate = sigmoid(elementwise(lambda total: _signed_root(total / root), agreement))
    y = compute(key.shape, lambda n, t, s, i: gate[n, t, s, 0] * value[n, t, i])
    return y, None if result_scale is None else normalized(y, result_scale)
