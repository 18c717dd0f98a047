"""DecoderMaskedMultiHeadAttention: one step of a decoder, whose cache is a buffer of fixed size."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.graph import Tensor, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.attention import multi_head_attention, pieces
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import scalar
from onnxite.symbolic import Expr


def _require_beams(cache_indirection: Tensor | None, count: Expr) -> None:
    if cache_indirection is None:
        require(count <= 1, "several beams need cache_indirection")
    else:
        fits = cache_indirection.rank == 3 and sym.equal(cache_indirection.shape[1], count)
        require(fits, "cache_indirection does not fit beam_width", cache_indirection, count)


@onnx_op("DecoderMaskedMultiHeadAttention", domain=DOMAIN)
def decoder_masked_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    mask_index: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    beam_width: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    past_present_share_buffer: bool = False,
    output_qk: bool = False,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the buffers of keys and values, and the scores before the softmax.

    Open in the spec: keys are stored like values, as on ONNX Runtime's CPU; a GPU reorders them.
    Each beam has its own row of `attention_bias`, where that CPU kernel reads another's.
    """
    require(query.rank == 3 and sym.equal(query.shape[1], 1), "expected a single token", query)
    require((key is None) == (value is None), "key and value go together")
    if key is None:
        query, key, value = pieces(query, [query.shape[2] // 3] * 3)
    if past_key is None or not past_present_share_buffer:
        past_sequence_length = cache_indirection = None
    else:
        require(past_sequence_length is not None, "a shared buffer needs past_sequence_length")
        if beam_width is not None:
            _require_beams(cache_indirection, scalar(beam_width))
    return multi_head_attention(
        *(query, key, value, bias, mask_index, attention_bias),
        *(past_key, past_value, past_sequence_length, cache_indirection),
        num_heads=num_heads,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )
