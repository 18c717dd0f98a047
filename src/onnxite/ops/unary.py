"""Elementwise operators of one input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxite.dtypes import as_dtype
from onnxite.graph import Tensor, operate
from onnxite.ops.operands import converted, widened
from onnxite.ops.registry import onnx_op


def _unary(name: str, kind: str) -> Callable[[Tensor], Tensor]:
    @onnx_op(name)
    def operator(x: Tensor) -> Tensor:
        return operate(kind, x)

    operator.__doc__ = f"ONNX's {name}."
    return operator


abs = _unary("Abs", "abs")
neg = _unary("Neg", "neg")
sqrt = _unary("Sqrt", "sqrt")
exp = _unary("Exp", "exp")
log = _unary("Log", "log")
tanh = _unary("Tanh", "tanh")
erf = _unary("Erf", "erf")


@onnx_op("Relu")
def relu(x: Tensor) -> Tensor:
    return operate("max", x, 0)


@onnx_op("Sigmoid")
@widened
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (exp(-x) + 1)


@onnx_op("Cast", since=6)
def cast(x: Tensor, to: Any) -> Tensor:
    return converted(x, as_dtype(to))
