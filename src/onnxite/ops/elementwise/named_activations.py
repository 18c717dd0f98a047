"""The activations that an attribute can name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from onnxite.errors import ShapeError
from onnxite.graph import Tensor
from onnxite.ops.registry import lookup

Activation: TypeAlias = Callable[[Tensor], Tensor]

_OPSET = 22  # whose operators the names stand for
_PARAMETERS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softsign": (),
    "Softplus": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "Elu": ("alpha",),
    "Celu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "HardSigmoid": ("alpha", "beta"),
    "Affine": ("alpha", "beta"),
    "ScaledTanh": ("alpha", "beta"),
    "ParametricSoftplus": ("alpha", "beta"),
}


def _apply(name: str, parameters: dict[str, float], x: Tensor) -> Tensor:
    operator = lookup("", name, _OPSET)
    assert operator is not None
    result: Tensor = operator.function(x, **parameters)
    return result


def activations_named(names: Sequence[str], **values: Sequence[float]) -> list[Activation]:
    """Each function that has a parameter, such as `alpha`, takes the next of its values."""
    supplies = {parameter: iter(given) for parameter, given in values.items()}
    spellings = {name.lower(): name for name in _PARAMETERS}
    functions: list[Activation] = []
    for given in names:
        if (name := spellings.get(given.lower())) is None:
            raise ShapeError(f"{given!r} is not a known activation")
        taken = {p: next(supplies[p], None) for p in _PARAMETERS[name] if p in supplies}
        functions.append(partial(_apply, name, {p: v for p, v in taken.items() if v is not None}))
    return functions
