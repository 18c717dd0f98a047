"""The activations that an attribute can name, as functions of one scalar."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from onnxite import symbolic as sym
from onnxite.graph import require
from onnxite.symbolic import Expr

Activation: TypeAlias = Callable[[Expr], Expr]


def _softplus(x: Expr) -> Expr:
    return sym.maximum(x, 0) + sym.apply("log1p", sym.apply("exp", -abs(x)))


# Each takes its parameters first; beside it are their defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (lambda x: sym.maximum(x, 0), ()),
    "tanh": (lambda x: sym.apply("tanh", x), ()),
    "sigmoid": (lambda x: 1 / (sym.apply("exp", -x) + 1), ()),
    "affine": (lambda a, b, x: a * x + b, (1.0, 0.0)),
    "leakyrelu": (lambda a, x: sym.select(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: sym.select(x > a, x, 0), (1.0,)),
    "scaledtanh": (lambda a, b, x: a * sym.apply("tanh", b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: sym.clamp(a * x + b, 0, 1), (0.2, 0.5)),
    "elu": (lambda a, x: sym.select(x < 0, a * sym.apply("expm1", x), x), (1.0,)),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "softplus": (_softplus, ()),
}


def activations_named(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function that has an alpha or a beta takes the next one."""
    supplies = iter(alphas), iter(betas)
    functions: list[Activation] = []
    for name in names:
        require(name.lower() in _ACTIVATIONS, f"{name!r} is not a known activation")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [
            next(supply, value) for supply, value in zip(supplies, defaults, strict=False)
        ]
        functions.append(partial(function, *parameters))
    return functions
