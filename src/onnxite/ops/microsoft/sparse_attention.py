"""SparseAttention: causal attention in which each block of queries sees some blocks of keys."""

from __future__ import annotations

import math

from onnxite import symbolic as sym
from onnxite.dtypes import LOWEST_FLOAT32
from onnxite.graph import Tensor, bind, compute, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.microsoft.caches import written
from onnxite.ops.microsoft.grouped_attention import grouped_heads, turned_heads
from onnxite.ops.products.attention import (
    as_score_bias,
    attention_scores,
    biased,
    merge_heads,
    weighted_values,
)
from onnxite.ops.reductions.normalization import softmax
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import require_all, require_shape, scalar, widened
from onnxite.symbolic import Expr, as_index


def _block_mask(rows: Tensor, columns: Tensor) -> Tensor:
    """[layout, block of queries, block of keys], from compressed sparse rows."""
    fits = rows.rank == columns.rank == 2 and sym.equal(rows.shape[0], columns.shape[0])
    require(fits, "expected rows and columns for each layout", rows, columns)
    require((rows.shape[0] > 0) & (rows.shape[1] > 0), "expected a layout", rows)
    inside = lambda start: sym.within(as_index(start), columns.shape[1] + 1)
    require_all(rows, inside, "a row starts outside block_col_indices", columns)
    blocks = rows.shape[1] - 1

    def element(layout: Expr, row: Expr, column: Expr) -> Expr:
        start, end = (as_index(rows[layout, row + i]) for i in range(2))
        is_it = lambda k: sym.equal(as_index(columns[layout, start + k]), column)
        return sym.reduce("max", [sym.maximum(end - start, 0)], is_it)

    return compute((rows.shape[0], blocks, blocks), element)


@onnx_op("SparseAttention", domain=DOMAIN)
@widened
def sparse_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    block_row_indices: Tensor,
    block_col_indices: Tensor,
    total_sequence_length: Tensor,
    key_total_sequence_lengths: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0.0,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the buffers of keys and values.

    Open in the spec: a query whose blocks are all masked gets the mean of the values up to its own.
    An entry of a batch gets what it would get alone; ONNX Runtime's CPU kernel is wrong for one
    that is shorter than `total_sequence_length`.
    """
    q, k, v = grouped_heads(query, key, value, num_heads, kv_num_heads)
    batch, _, queries, _ = q.shape
    require(sym.equal(k.shape[2], queries), "the lengths differ", q, k)
    require(sparse_block_size > 0, "sparse_block_size must be positive")
    lengths, mask = key_total_sequence_lengths, _block_mask(block_row_indices, block_col_indices)
    require_shape(lengths, "key_total_sequence_lengths", batch)
    longest = bind(scalar(total_sequence_length))
    fits = (queries <= longest) & (longest <= mask.shape[1] * sparse_block_size)
    require(fits, "total_sequence_length does not fit the query or the layouts", query, longest)
    least = sym.select(sym.equal(longest, queries), 1, queries)  # only a prompt may be padded
    possible = lambda length: (as_index(length) >= least) & (as_index(length) <= longest)
    require_all(lengths, possible, "a length does not fit the query or total_sequence_length")

    def start(n: Expr) -> Expr:
        return sym.maximum(as_index(lengths[n]) - queries, 0)

    if do_rotary:
        positions = compute((batch, queries), lambda n, i: start(n) + i)
        q, k = turned_heads(q, k, cos, sin, positions, rotary_interleaved)

    def cached(past: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        present = written(past, new, start)
        require(longest <= past.shape[2], "the buffer is full", past, longest)

        def used(n: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
            # What lies beyond may be NaN, which a weight of 0 does not hide.
            return sym.select(j < as_index(lengths[n]), present[n, h, j, d], 0)

        return compute((*new.shape[:2], longest, new.shape[3]), used), present

    def bias(n: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        position = start(n) + i
        chosen = mask[h % mask.shape[0], position // sparse_block_size, j // sparse_block_size]
        earlier = (j <= position) & (j < as_index(lengths[n]))
        return sym.select(earlier, as_score_bias(chosen, q.dtype, LOWEST_FLOAT32), -math.inf)

    (k, present_key), (v, present_value) = cached(past_key, k), cached(past_value, v)
    scores = attention_scores(q, k, scale or None)
    weights = softmax(biased(scores, compute(scores.shape, bias)))
    return merge_heads(weighted_values(weights, k, v)), present_key, present_value
