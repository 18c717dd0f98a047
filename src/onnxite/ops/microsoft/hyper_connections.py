"""Hyper-connections: several residual streams, which are mixed before and after each block."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import float32
from onnxite.graph import Tensor, compute, constant, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import view
from onnxite.ops.reductions.normalization import rms_norm
from onnxite.ops.reductions.reduction import reduce_sum
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_shape, widened
from onnxite.symbolic import Expr


def _streams(x: Tensor, count: int) -> Tensor:
    """As [..., streams, hidden]. With a `count`, they lie side by side in the last axis."""
    require(count >= 0, "num_branches is negative")
    require(x.rank >= (1 if count else 2), "expected several streams", x)
    if not count:
        return x
    require(sym.equal(x.shape[-1] % count, 0), f"it does not divide into {count} streams", x)
    return view(x, [*x.shape[:-1], count, x.shape[-1] // count])


def _gates(x: Tensor, streams: Tensor) -> Tensor:
    """In the shape of the streams, from a gate for each stream or for each feature."""
    *rows, count, hidden = streams.shape
    if x.rank == streams.rank - 1:
        require(sym.as_index(count) > 0, "there are no streams", streams)
        require_shape(x, "the mix", *rows, x.shape[-1] // count * count)
        x = view(x, [*rows, count, x.shape[-1] // count])
    require_shape(x, "the mix", *rows, count, *x.shape[-1:])
    width = x.shape[-1]
    require(sym.equal(width, 1) | sym.equal(width, hidden), "the mix has the wrong length", x)
    return compute(streams.shape, lambda *at: x[*at[:-1], sym.minimum(at[-1], width - 1)])


@onnx_op("BranchwiseRMSNorm", domain=DOMAIN)
@widened
def branchwise_rms_norm(
    x: Tensor, scale: Tensor | None = None, *, epsilon: float = 1e-5, num_branches: int = 0
) -> Tensor:
    streams = _streams(x, num_branches)
    count, hidden = streams.shape[-2:]
    y, _ = rms_norm(streams, constant(1, float32), epsilon=epsilon)
    if scale is not None:
        if scale.rank != 1:
            require_shape(scale, "scale", count, hidden)
        flat = view(scale, [scale.size])
        fits = sym.equal(flat.size, hidden) | sym.equal(flat.size, count * hidden)
        require(fits, "expected a scale for one stream, or for each", scale, x)
        last = flat.size - hidden
        y *= compute([count, hidden], lambda s, i: flat[sym.minimum(s * hidden, last) + i])
    return view(y, x.shape)


@onnx_op("HyperConnectionPreMix", domain=DOMAIN)
@widened
def pre_mix(
    x: Tensor, mix: Tensor, *, num_branches: int = 0, reduction_scale: float = 1.0
) -> Tensor:
    streams = _streams(x, num_branches)
    return reduce_sum(streams * _gates(mix, streams), [-2], keepdims=False) * reduction_scale


@onnx_op("HyperConnectionPostMix", domain=DOMAIN)
@widened
def post_mix(
    x: Tensor, block: Tensor, mix: Tensor, exchange: Tensor | None = None, *, num_branches: int = 0
) -> Tensor:
    streams = _streams(x, num_branches)
    *rows, count, hidden = streams.shape
    require_shape(block, "block_output", *rows, hidden)
    require_shape(exchange, "stream_mix", *rows, count, count)

    def carried(*at: Expr) -> Expr:
        if exchange is None:
            return streams[at]
        *row, target, i = at
        return sym.reduce("add", [count], lambda s: exchange[*row, s, target] * streams[*row, s, i])

    added = _gates(mix, streams) * view(block, [*rows, 1, hidden])
    return view(compute(streams.shape, carried) + added, x.shape)
