"""Whole layers as ONNX Runtime's dynamic quantizer leaves them: the float layer, on codes."""

from __future__ import annotations

from typing import Any

from onnxite import symbolic as sym
from onnxite.dtypes import float32
from onnxite.graph import Tensor, broadcast_read, require, require_broadcasts
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.attention import self_attention
from onnxite.ops.microsoft.normalization import embed_layer_norm
from onnxite.ops.products.recurrent import lstm
from onnxite.ops.quantized.linear import compute_unfolded, dequantize, dequantized, dynamic_quantize
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted
from onnxite.symbolic import Expr


@onnx_op("QAttention", domain=DOMAIN)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    do_rotary: bool = False,
    outputs: int = 1,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Open in the spec: `do_rotary` has no effect, as on ONNX Runtime's CPU."""
    require(sym.equal(x_scale.size, 1), "expected a single scale", x_scale)
    x = dequantize(x, x_scale, x_zero, output_dtype=float32.onnx)
    weights = dequantize(weights, w_scale, w_zero, output_dtype=float32.onnx)
    results = self_attention(x, weights, bias, mask_index, past, outputs=outputs, **attributes)
    return tuple(converted(y, bias.dtype) for y in results)


@onnx_op("QEmbedLayerNormalization", domain=DOMAIN)
def quantized_embed_layer_norm(
    input_ids: Tensor, segment_ids: Tensor | None, *operands: Any, epsilon: float = 1e-12
) -> tuple[Tensor, Tensor]:
    """The operands are three tables, gamma, beta and the mask, then five scales and zero points."""
    require(len(operands) == 16, "expected 18 inputs")
    tables, mask, scales, zeros = operands[:5], operands[5], operands[6:11], operands[11:]
    floats: list[Any] = []
    for table, scale, zero in zip(tables, scales, zeros, strict=True):
        require(table is None or scale is not None, "a table has no scale")
        floats.append(None if table is None else dequantize(table, scale, zero))
    require(all(floats[i] is not None for i in (0, 1, 3, 4)), "only segments are optional")
    words, positions, segments, gamma, beta = floats
    return embed_layer_norm(
        input_ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )[:2]


def _gate_weights(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """From [direction, input, gate], with parameters for each direction or each gate too."""
    require(codes.rank == 3, "expected weights of rank 3", codes)
    directions, width, gates = codes.shape
    for values in (scales, zeros):
        require(values.rank in (1, 2), "expected a vector or a matrix", values)
        require_broadcasts(values, (directions, gates)[: values.rank], codes)

    def element(d: Expr, j: Expr, k: Expr) -> Expr:
        zero, scale = (
            broadcast_read(values, (directions, gates)[: values.rank], (d, j)[: values.rank])
            for values in (zeros, scales)
        )
        return dequantized(codes[d, k, j], zero, scale)

    return compute_unfolded((directions, gates, width), element)


@onnx_op("DynamicQuantizeLSTM", domain=DOMAIN)
def dynamic_quantize_lstm(
    x: Tensor, weights: Tensor, recurrence: Tensor, *operands: Any, **attributes: Any
) -> tuple[Tensor, ...]:
    """Open in the spec: the input is quantized, and the hidden state is not. ONNX Runtime rounds
    that to 8 bits as well.
    """
    whole = len(operands) == 9 and all(x is not None for x in operands[5:])
    require(whole, "expected a scale and a zero point for both W and R")
    weights = _gate_weights(weights, *operands[5:7])
    recurrence = _gate_weights(recurrence, *operands[7:])
    return lstm(dequantize(*dynamic_quantize(x)), weights, recurrence, *operands[:5], **attributes)
