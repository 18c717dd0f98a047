"""Activations, and products with what ONNX Runtime's optimizer fuses into them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.graph import Tensor, elementwise, require
from onnxite.ops.elementwise.activations import gelu, swish
from onnxite.ops.elementwise.named_activations import activations_named
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import transpose
from onnxite.ops.products.matrices import gemm, matmul
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_shape, widened
from onnxite.ops.vision.convolution import conv


def _shifted(x: Tensor, bias: Tensor | None) -> Tensor:
    require_shape(bias, "the bias", *x.shape[-1:])
    return x if bias is None else x + bias


@onnx_op("Gelu", domain=DOMAIN)
@onnx_op("BiasGelu", domain=DOMAIN)
@widened
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_shifted(x, bias))


@onnx_op("FastGelu", domain=DOMAIN)
@widened
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_shifted(x, bias), approximate="tanh")


@onnx_op("QuickGelu", domain=DOMAIN)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


def _arranged(x: Tensor, transposed: bool, batch_inside: bool) -> Tensor:
    order = list(range(x.rank))
    if batch_inside:
        require(x.rank >= 3, "transBatchA and transBatchB need batch axes", x)
        order = [*order[1:-1], 0, order[-1]]
    if transposed:
        order[-2:] = reversed(order[-2:])
    return transpose(x, order)


@onnx_op("FusedMatMul", domain=DOMAIN)
@onnx_op("TransposeMatMul", domain=DOMAIN)
@widened
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Tensor:
    return matmul(_arranged(a, transA, transBatchA), _arranged(b, transB, transBatchB)) * alpha


@onnx_op("FusedGemm", domain=DOMAIN)
@widened
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: [value] for name, value in given.items() if value is not None}
    return activations_named([activation], **parameters)[0](y) if activation else y


@onnx_op("FusedConv", domain=DOMAIN)
@widened
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Sequence[int] | None = None,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Tensor:
    y = conv(
        x,
        weights,
        bias,
        strides=strides,
        pads=pads,
        dilations=dilations,
        group=group,
        auto_pad=auto_pad,
        kernel_shape=kernel_shape,
    )
    if residual is not None:
        require_shape(residual, "Z", *y.shape)
        y = y + residual
    if activation == "Clip":
        require(len(activation_params) == 2, "Clip needs two activation_params")
        return elementwise(sym.clamp, y, *activation_params)
    alpha, beta = activation_params[:1], activation_params[1:]
    return activations_named([activation], alpha=alpha, beta=beta)[0](y) if activation else y
