"""Rotary embedding: of tokens in a row, and of those that have a time, a row and a column."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import view
from onnxite.ops.products.attention import merge_heads, rotate, rows_at, split_heads
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_all, require_shape, scalar, widened
from onnxite.symbolic import Dim, Expr, as_index


def in_shorter_rows(x: Tensor, length: Dim) -> Tensor:
    """The start of a matrix's memory, read as if its rows had that length."""
    flat = view(x, [x.size])
    return compute((x.shape[0], length), lambda row, i: flat[row * length + i])


@onnx_op("RotaryEmbedding", domain=DOMAIN)
@widened
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """`position_ids` is [batch, sequence], or just the first position.

    Open in the spec: `scale` has no effect. Tables wider than `rotary_embedding_dim / 2` are read
    as if their rows were that long.
    """
    require(x.rank in (3, 4) and cos.rank == 2, "expected rank 3 or 4, and 2", x, cos)
    heads = x if x.rank == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    positions = position_ids
    if position_ids.rank < 2:
        first = scalar(position_ids)
        positions = compute((1, heads.shape[2]), lambda _, i: first + i)
    pairs = rotary_embedding_dim // 2 or cos.shape[1]
    require_shape(sin, "sin_cache", *cos.shape)
    require(sym.within(pairs, cos.shape[1] + 1), "the tables are too narrow", cos)

    if rotary_embedding_dim:
        cos, sin = in_shorter_rows(cos, pairs), in_shorter_rows(sin, pairs)
    y = rotate(heads, cos, sin, rows_at(positions, heads, cos), pairs, interleaved)
    return y if x.rank == 4 else merge_heads(y)


@onnx_op("MRotaryEmbedding", domain=DOMAIN)
@widened
def multimodal_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """Each pair of features takes its angle from one of a token's three positions.

    Open in the spec: `scale` multiplies the cosines and sines.
    """
    require(x.rank in (3, 4) and cos.rank == 2, "expected rank 3 or 4, and 2", x, cos)
    require(len(mrope_section) == 3 and min(mrope_section) >= 0, "expected three sections")
    require(mrope_layout in (0, 1), f"mrope_layout is {mrope_layout}, not 0 or 1")
    pairs = sum(mrope_section)
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    batch, _, length, width = heads.shape
    fits = sym.equal(rotary_embedding_dim or width, 2 * pairs) & sym.equal(cos.shape[1], pairs)
    require(fits, "mrope_section does not fit the rotated size or the tables", x, cos)
    require_shape(sin, "sin_cache", *cos.shape)
    require_shape(position_ids, "position_ids", 3, batch, length)
    inside = lambda position: sym.within(as_index(position), cos.shape[0])
    require_all(position_ids, inside, "a position is outside the table", cos)

    def stream(pair: Expr) -> Expr:
        if mrope_layout == 1:
            return sym.select(pair // 3 < sym.pick(pair % 3, mrope_section), pair % 3, 0)
        times, rows, _ = mrope_section
        return sym.select(pair < times, 0, sym.select(pair < times + rows, 1, 2))

    def gathered(table: Tensor) -> Tensor:
        def element(n: Expr, i: Expr, pair: Expr) -> Expr:
            return table[as_index(position_ids[as_index(stream(pair)), n, i]), pair] * scale

        return compute((batch, length, pairs), element)

    y = rotate(heads, gathered(cos), gathered(sin), lambda n, i: (n, i), pairs, interleaved)
    return y if x.rank == 4 else merge_heads(y)
