"""The optimizers of ai.onnx.preview.training. Each takes one step for any number of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import float64
from onnxite.graph import Tensor, operate, require
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import scalar
from onnxite.symbolic import apply

_DOMAIN = "ai.onnx.preview.training"


def _update(
    tensors: Sequence[Tensor], kinds: int, step: Callable[..., Sequence[Tensor]]
) -> tuple[Tensor, ...]:
    """Inputs and results come grouped by kind: all weights, then all gradients, and so on."""
    count, surplus = divmod(len(tensors), kinds)
    require(count > 0 and not surplus, f"expected {kinds} inputs for each tensor to optimize")
    results = [step(*tensors[i::count]) for i in range(count)]
    return tuple(x for kind in zip(*results, strict=True) for x in kind)


@onnx_op("Adagrad", domain=_DOMAIN)
def adagrad(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Tensor, ...]:
    decayed = scalar(rate, float64) / (scalar(count, float64) * decay_factor + 1)

    def step(x: Tensor, gradient: Tensor, squares: Tensor) -> list[Tensor]:
        gradient += x * norm_coefficient
        squares += gradient * gradient
        change = gradient * sym.cast(decayed, x.dtype) / (operate("sqrt", squares) + epsilon)
        return [x - change, squares]

    return _update(tensors, 3, step)


@onnx_op("Adam", domain=_DOMAIN)
def adam(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Tensor, ...]:
    steps = scalar(count, float64)
    unbiased = apply("sqrt", 1 - apply("pow", beta, steps)) / (1 - apply("pow", alpha, steps))
    adjusted = scalar(rate, float64) * sym.select(steps > 0, unbiased, 1)

    def step(x: Tensor, gradient: Tensor, velocity: Tensor, squares: Tensor) -> list[Tensor]:
        gradient += x * norm_coefficient
        velocity = velocity * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        change = velocity / (operate("sqrt", squares) + epsilon) * sym.cast(adjusted, x.dtype)
        return [(x - change) * (1 - norm_coefficient_post), velocity, squares]

    return _update(tensors, 4, step)


@onnx_op("Momentum", domain=_DOMAIN)
def momentum(
    rate: Tensor,
    count: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Tensor, ...]:
    require(mode in ("standard", "nesterov"), f"unknown mode {mode!r}")

    def step(x: Tensor, gradient: Tensor, velocity: Tensor) -> list[Tensor]:
        gradient += x * norm_coefficient
        share = sym.select(scalar(count) > 0, sym.const(beta, x.dtype), 1)
        velocity = velocity * alpha + gradient * share
        direction = velocity if mode == "standard" else gradient + velocity * alpha
        return [x - direction * scalar(rate, x.dtype), velocity]

    return _update(tensors, 3, step)
