"""The operators of `com.microsoft` that take sparse operands."""

from __future__ import annotations

import numpy as np

from fuzz.judge import need
from fuzz.program import RUNS, Draft, Value, as_dim, sizes
from fuzz.rules.decoders import cached_length, projected, tokens
from fuzz.rules.registry import rule


@rule(0.3)
def sparse_product(g: Draft, x: Value) -> Value:
    need(x.rank == 2 and x.dtype.itemsize >= 4 and all(a.size for a in x.arrays))
    flip_a, flip_b, share = g.flag(), g.flag(), g.choice([0.05, 0.3, 1])
    depth = x.shape[flip_b]
    dense = g.weight([g.dim(20, 1), depth][:: -1 if flip_a else 1], x.dtype, 0.2)
    left = g.input([a * (g.rng.random(a.shape) < share) for a in dense.arrays], x.dtype)
    left.is_sparse = True
    options = {"alpha": g.choice([None, 0.5]), "transA": flip_a, "transB": flip_b}
    return g.op("com.microsoft.SparseToDenseMatMul", left, x, **options)


def _layouts(g: Draft, count: int, blocks: int) -> list[Value]:
    """Causal masks of blocks, as compressed sparse rows."""
    masks = np.tril(g.rng.random((count, blocks, blocks)) < g.choice([0.3, 0.8]))
    masks[:, 0, 0] = True
    starts = np.pad(masks.sum(2).cumsum(1), ((0, 0), (1, 0)))
    columns = [np.resize(np.nonzero(mask)[1], starts.max()) for mask in masks]
    return [g.operand(part, np.int32) for part in (starts, columns)]


@rule(0.3)
def sparse_attention(g: Draft, x: Value) -> Value:
    """All entries are as long as the longest: ONNX Runtime is wrong for a shorter one."""
    x, shared, size = tokens(g, x), g.randint(1, 2), g.choice([8, 16, 32])
    if g.chance(0.3):
        x = g.op("Slice", x, *[g.constant([n]) for n in (0, 1, 1)])
    (batch, length, _), heads = x.shape, shared * g.randint(1, 3)
    total = as_dim(np.add(sizes(length), sizes(cached_length(g, batch, length))))
    block = g.choice([2, 4, 16])
    blocks = -(-max(sizes(total)) // block) + g.flag()
    capacity = g.randint(max(sizes(total)), blocks * block)
    if g.flag():
        new = [projected(g, x, heads * size)]
        new += [g.fresh([batch, length, shared * size], x.dtype) for _ in range(2)]
    else:
        new = [projected(g, x, (heads + 2 * shared) * size), None, None]
    past = [g.fresh([batch, shared, capacity, size], x.dtype) for _ in range(2)]
    pairs = g.choice([8, size // 2]) if size > 8 and g.flag() else 0
    tables = [g.weight([blocks * block, pairs], x.dtype, 0.6) for _ in range(2 if pairs else 0)]
    each = [[sizes(total)[run]] * sizes(batch)[run] for run in range(RUNS)]
    return g.ops(
        "com.microsoft.SparseAttention",
        3,
        *(*new, *past, *_layouts(g, g.choice([1, heads]), blocks)),
        *(g.input(sizes(total), np.int32), g.input(each, np.int32), *tables),
        num_heads=heads,
        kv_num_heads=shared,
        sparse_block_size=block,
        scale=g.choice([None, 0.2]),
        do_rotary=int(pairs > 0),
        rotary_interleaved=g.flag(),
    )[0]
