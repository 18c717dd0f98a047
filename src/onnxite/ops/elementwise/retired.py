"""Activations that ONNX has withdrawn, which old converters wrote and ONNX Runtime still runs."""

from __future__ import annotations

from onnxite.graph import Tensor, operate
from onnxite.ops.elementwise.activations import softplus
from onnxite.ops.registry import onnx_op


@onnx_op("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@onnx_op("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@onnx_op("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return operate("tanh", x * beta) * alpha


@onnx_op("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return softplus(x * beta) * alpha
