"""Layer normalizations fused with what precedes them in a transformer."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import int32
from onnxite.graph import Tensor, compute, require, require_broadcasts, same
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.indexing import gather
from onnxite.ops.reductions.normalization import layer_norm, layer_norm_with_statistics, rms_norm
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted, require_all, require_shape
from onnxite.symbolic import Expr


def _with_skip(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    require(x.rank >= 2, "expected [..., sequence, hidden]", x)
    require_broadcasts(skip, x.shape, x)
    require_shape(bias, "bias", x.shape[-1])
    total = converted(x, x.dtype.wide) + converted(skip, x.dtype.wide)
    return total if bias is None else total + converted(bias, x.dtype.wide)


@onnx_op("SkipLayerNormalization", domain=DOMAIN)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    """The result, the mean, the inverse standard deviation, and the sum that was normalized."""
    total = _with_skip(x, skip, bias)
    y, mean, inverse = layer_norm_with_statistics(total, gamma, beta, epsilon=epsilon)
    return converted(y, x.dtype), mean, inverse, converted(total, x.dtype)


@onnx_op("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    """The result, a mean of 0, the inverse root mean square, and the sum that was normalized."""
    total = _with_skip(x, skip, bias)
    y, inverse = rms_norm(total, gamma, epsilon=epsilon)
    mean = compute(inverse.shape, lambda *_: 0.0)
    return converted(y, x.dtype), mean, inverse, converted(total, x.dtype)


@onnx_op("EmbedLayerNormalization", domain=DOMAIN)
def embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, how many tokens the mask keeps in each row, and the sum that was normalized."""
    require(input_ids.rank == 2 and gamma.rank == 1, "expected ranks 2 and 1", input_ids, gamma)
    require(segment_ids is None or segments is not None, "segment_ids needs segment_embedding")
    require_shape(segment_ids, "segment_ids", *input_ids.shape)
    require_shape(mask, "mask", *input_ids.shape)
    batch, length = input_ids.shape

    def embedded(table: Tensor, ids: Tensor) -> Tensor:
        require(table.rank == 2, "expected a table of [id, hidden]", table)
        same(table.shape[1], gamma.shape[0], "the hidden sizes differ", table, gamma)
        require_broadcasts(ids, input_ids.shape, input_ids)
        require_all(ids, lambda i: i >= 0, "an id is negative")
        return converted(gather(table, ids), table.dtype.wide)

    if position_ids is None:
        position_ids = compute([length], lambda i: i)
    total = embedded(words, input_ids) + embedded(positions, position_ids)
    if segment_ids is not None and segments is not None:
        total = total + embedded(segments, segment_ids)

    def kept(n: Expr) -> Expr:
        if mask is None:
            return sym.const(0, int32)
        return sym.reduce("add", [length], lambda i: sym.cast(sym.equal(mask[n, i], 1), int32))

    y = layer_norm(total, gamma, beta, epsilon=epsilon)
    return converted(y, words.dtype), compute([batch], kept), converted(total, words.dtype)
