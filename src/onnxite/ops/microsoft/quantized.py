"""ONNX Runtime's operators on 8-bit tensors. Most are a float operator between the conversions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from onnxite import symbolic as sym
from onnxite.dtypes import DType, float32
from onnxite.graph import Tensor, broadcast_read, compute, constant, require, require_broadcasts
from onnxite.ops.elementwise.arithmetic import where
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.layouts import with_channels_first
from onnxite.ops.movement.reshaping import concat, squeeze, transpose
from onnxite.ops.quantized.linear import (
    dequantize,
    dynamic_quantize,
    matmul_integer,
    product_scale,
    qlinear_conv,
    quantize,
    requantized,
)
from onnxite.ops.registry import lookup, onnx_op
from onnxite.ops.support.operands import converted
from onnxite.ops.vision.pooling import mean_of_windows
from onnxite.symbolic import Expr


def _standard(name: str, opset: int = 17) -> Callable[..., Any]:
    operator = lookup("", name, opset)
    assert operator is not None
    return operator.function


def _to_float(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    require(sym.equal(scale.size, 1), "expected a single scale", scale)
    return dequantize(x, scale, zero)


def _to_codes(y: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    require(sym.equal(scale.size, 1), "expected a single scale", scale)
    return quantize(y, scale, zero, output_dtype=dtype.onnx)


def _register_unary(name: str, function: Callable[..., Tensor] | None = None) -> None:
    @onnx_op(f"QLinear{name}", domain=DOMAIN)
    def between_conversions(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
        *,
        channels_last: bool = False,
        **attributes: Any,
    ) -> Tensor:
        def operator(values: Tensor) -> Tensor:
            y: Tensor = (function or _standard(name))(values, **attributes)
            return y

        y = with_channels_first(operator, _to_float(x, x_scale, x_zero), channels_last)
        return _to_codes(y, y_scale, y_zero, x.dtype)


def _register_binary(name: str) -> None:
    @onnx_op(f"QLinear{name}", domain=DOMAIN)
    def between_conversions(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        y = _standard(name)(_to_float(a, a_scale, a_zero), _to_float(b, b_scale, b_zero))
        return _to_codes(y, y_scale, y_zero, a.dtype)


# Unlike its float AveragePool, ONNX Runtime's counts a window's overhang under `ceil_mode` too.
_register_unary("AveragePool", partial(mean_of_windows, overhang_is_padding=True))
for _name in ("GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid"):
    _register_unary(_name)
for _name in ("Add", "Mul"):
    _register_binary(_name)


@onnx_op("QLinearSoftmax", domain=DOMAIN)
def qlinear_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    axis: int = -1,
    **attributes: int,
) -> Tensor:
    # A parameter called `opset` would get the domain's version, not the attribute of that name.
    softmax = _standard("Softmax", max(attributes.get("opset", 13), 1))
    y = softmax(_to_float(x, x_scale, x_zero), axis=axis)
    return _to_codes(y, y_scale, y_zero, x.dtype)


@onnx_op("QLinearWhere", domain=DOMAIN)
def qlinear_where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    y = where(condition, _to_float(a, a_scale, a_zero), _to_float(b, b_scale, b_zero))
    return _to_codes(y, y_scale, y_zero, a.dtype)


@onnx_op("QLinearConcat", domain=DOMAIN)
def qlinear_concat(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    whole = len(triples) > 0 and len(triples) % 3 == 0
    require(whole, "expected a tensor, a scale and a zero point for each part")
    parts = [_to_float(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return concat(*[_to_codes(x, y_scale, y_zero, y_zero.dtype) for x in parts], axis=axis)


@onnx_op("QLinearConv", domain=DOMAIN)
def qlinear_conv_of_any_layout(
    x: Tensor, *others: Tensor, channels_last: bool = False, **window: Any
) -> Tensor:
    require(len(others) in (7, 8), "expected 8 or 9 inputs")
    return with_channels_first(lambda v: qlinear_conv(v, *others, **window), x, channels_last)


def _fitted(scale: Tensor, y: Tensor) -> Tensor:
    """Without the leading axes of size 1 that `y` lacks."""
    fitted = squeeze(scale, range(scale.rank - y.rank)) if scale.rank > y.rank else scale
    require_broadcasts(fitted, y.shape, y)
    return fitted


@onnx_op("MatMulIntegerToFloat", domain=DOMAIN)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Open in the spec: both scales broadcast to the result, so they may come in either order."""
    total = matmul_integer(a, b, a_zero, b_zero)
    scales = [_fitted(converted(scale, float32), total) for scale in (a_scale, b_scale)]

    def element(*at: Expr) -> Expr:
        of_a, of_b = (broadcast_read(scale, total.shape, at) for scale in scales)
        return sym.cast(total[at], float32) * (of_a * of_b)

    y = compute(total.shape, element)
    if bias is not None:
        require_broadcasts(bias, y.shape, y)
        y += converted(bias, float32)
    return converted(y, a_scale.dtype)


@onnx_op("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@onnx_op("QGemm", domain=DOMAIN)
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    """`c` is added to the integer sums. Without `y_scale` the result is float."""
    require(a.rank == 2 and b.rank == 2, "the operands must be matrices", a, b)
    a, b = transpose(a) if transA else a, transpose(b) if transB else b
    total = matmul_integer(a, b, a_zero, b_zero)
    if c is not None:
        require_broadcasts(c, total.shape, total)
        total += c
    scale = product_scale(total, a, a_scale * alpha, b, b_scale)
    if y_scale is None:
        return compute(total.shape, lambda *at: sym.cast(total[at], float32) * scale(at))
    return requantized(total, scale, y_scale, constant(0, a.dtype) if y_zero is None else y_zero)
