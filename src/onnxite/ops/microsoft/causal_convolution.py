"""The depthwise convolution that state-space models carry from token to token."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, require, same
from onnxite.ops.elementwise.activations import swish
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.token_runs import ragged_runs
from onnxite.ops.movement.reshaping import concat, transpose, view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_shape, widened
from onnxite.symbolic import Dim, Expr, product


def _require_filter(weights: Tensor, dilation: int, activation: str) -> None:
    require(activation in ("none", "silu", "swish"), f"the activation {activation!r} is unknown")
    require(dilation >= 1, f"dilation is {dilation}")
    is_depthwise = weights.rank == 3 and sym.equal(weights.shape[1], 1) & (weights.shape[2] >= 1)
    require(is_depthwise, "expected weights of [channels, 1, taps]", weights)


def _convolved(
    x: Tensor, weights: Tensor, bias: Tensor | None, past: Tensor | None, dilation: int
) -> tuple[Tensor, Tensor]:
    """Of [batch, channels, steps]: the result, and the steps that the next call needs."""
    (batch, channels, steps), taps = x.shape, weights.shape[-1]
    same(channels, weights.shape[0], "the numbers of channels differ", x, weights)
    require_shape(bias, "the bias", channels)
    state: list[Dim] = [batch, channels, (taps - 1) * dilation]
    require_shape(past, "past_state", *state)
    zeros = lambda *_: sym.const(0, x.dtype)
    whole = concat(compute(state, zeros) if past is None else past, x, axis=2)

    def element(n: Expr, c: Expr, t: Expr) -> Expr:
        total = sym.reduce(
            "add", [taps], lambda k: whole[n, c, t + k * dilation] * weights[c, 0, k]
        )
        return total if bias is None else total + bias[c]

    return compute(x.shape, element), compute(state, lambda n, c, t: whole[n, c, steps + t])


def _channels_first(x: Tensor) -> Tensor:
    """From [batch, steps, ...], where all later axes are channels."""
    return transpose(view(x, [*x.shape[:2], product(x.shape[2:])]), [0, 2, 1])


@onnx_op("CausalConvWithState", domain=DOMAIN)
@widened
def causal_conv_with_state(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: bool = False,
    ndim: int = 1,
    state_window: int = 0,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    input_channels: int = 0,
    input_channel_offset: int = 0,
) -> tuple[Tensor, Tensor]:
    extended = state_length, state_update_capacity, input_channels, input_channel_offset
    require(state_channels_last == -1 and not any(extended), "an attribute is for CUDA alone")
    require(ndim == 1 and not state_window, "only one dimension and one state are supported")
    _require_filter(weights, dilation, activation)
    for given in (x, past):
        fits = given is None or given.rank == 3 or (channels_last and given.rank > 3)
        require(fits, "expected a batch, channels and steps", x)
    if channels_last:
        results = _convolved(
            _channels_first(x),
            weights,
            bias,
            None if past is None else _channels_first(past),
            dilation,
        )
        y, state = (
            view(transpose(v, [0, 2, 1]), [v.shape[0], v.shape[2], *x.shape[2:]]) for v in results
        )
    else:
        y, state = _convolved(x, weights, bias, past, dilation)
    return y if activation == "none" else swish(y), state


@onnx_op("VarlenCausalConvWithState", domain=DOMAIN)
@widened
def varlen_causal_conv_with_state(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    past: Tensor,
    capture_count: Tensor | None = None,
    *dynamic: Tensor | None,
    activation: str = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
    group_size: int = 1,
    delta_offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, each sequence's last steps, and its first ones."""
    require(all(given is None for given in dynamic), "kernel_delta is not supported")
    _require_filter(weights, dilation, activation)
    require(x.rank == 2, "expected tokens and channels", x)
    (tokens, channels), taps = x.shape, weights.shape[2]
    runs, reach = ragged_runs(offsets, tokens), (taps - 1) * dilation
    same(channels, weights.shape[0], "the numbers of channels differ", x, weights)
    require_shape(bias, "the bias", channels)
    require_shape(past, "initial_state", runs.batch, channels, reach)

    def sample(n: Expr, c: Expr, t: Expr) -> Expr:
        return sym.branch(t >= 0, x[runs.start(n) + t, c], past[n, c, reach + t])

    def element(token: Expr, c: Expr) -> Expr:
        n, t = runs.locate(token)
        total = sym.reduce(
            "add", [taps], lambda k: sample(n, c, t - reach + k * dilation) * weights[c, 0, k]
        )
        return total if bias is None else total + bias[c]

    y = compute(x.shape, element)
    state = compute(past.shape, lambda n, c, i: sample(n, c, runs.length(n) - reach + i))
    is_captured = runs.captured(capture_count, state_update_capacity)
    updates = compute(
        [runs.batch, state_update_capacity, channels],
        lambda n, t, c: sym.branch(is_captured(n, t), x[runs.start(n) + t, c], 0),
    )
    return y if activation == "none" else swish(y), state, updates
