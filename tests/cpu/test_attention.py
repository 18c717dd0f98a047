"""Two products around a softmax run as one kernel, a block of keys at a time."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import onnxite
from onnxite import graph, ops
from onnxite import symbolic as sym
from onnxite.api import compile_with
from onnxite.target import host
from support import assert_matches, random
from support.nodes import model_and_feed

LOWEST = np.finfo(np.float32).min
SMALL = replace(host(), l2_bytes=16384)  # so that a hundred keys make several blocks


def attention(q, k, v, mask):
    return ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k, [0, 2, 1])) + mask), v)


@cache
def model():
    types = {"q": "f32[n, s, 8]", "k": "f32[n, t, 8]", "v": "f32[n, t, 21]", "mask": "f32[s, t]"}
    compiled = compile_with(onnxite.trace(attention, **types), target=SMALL, checked=True)
    assert any("attention" in kernel.schedule for kernel in compiled._program.plan.kernels)
    return compiled


def by_definition(q, k, v, mask):
    with np.errstate(invalid="ignore"):
        scores = (q @ k.transpose(0, 2, 1) + mask).astype(np.float64)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        return (weights / weights.sum(-1, keepdims=True) @ v).astype(np.float32)


def operands(queries, keys):
    return random(2, queries, 8, seed=1), random(2, keys, 8, seed=2), random(2, keys, 21, seed=3)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (0, 5), (3, 0), (50, 17), (19, 300)])
@pytest.mark.parametrize("sharpness", [1, 30])
def test_any_lengths_and_any_sharpness(queries, keys, sharpness):
    (q, k, v), mask = operands(queries, keys), random(queries, keys)
    feeds = q * sharpness, k, v, mask
    assert_matches(model()(*feeds), by_definition(*feeds), atol=1e-4)


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST])
@pytest.mark.parametrize("window", [20, 1000])
def test_blocks_that_a_mask_rules_out_change_nothing(hidden, window):
    q, k, v = operands(260, 260)
    behind = np.subtract.outer(np.arange(260), np.arange(260))
    mask = np.where((behind >= 0) & (behind < window), 0, hidden).astype(np.float32)
    mask[7] = hidden  # NaN, or else the mean of all values
    assert_matches(model()(q, k, v, mask), by_definition(q, k, v, mask))
    k[0, 250, 3], v[1, 250, 20] = np.nan, np.inf
    assert_matches(model()(q, k, v, mask), by_definition(q, k, v, mask))


def test_values_near_the_largest_float_do_not_overflow():
    q, k, v = operands(2, 1000)
    feeds = q * 0, k, np.full_like(v, 3e38), np.zeros((2, 1000), np.float32)
    assert_matches(model()(*feeds), by_definition(*feeds))


def test_weights_that_are_nan_may_be_cleared():
    def cleared(q, k, v, mask):
        weights = ops.softmax(ops.matmul(q, k) + mask)
        return ops.matmul(ops.where(graph.elementwise(sym.is_nan, weights), 0.0, weights), v)

    types = {"q": "f32[s, 8]", "k": "f32[8, s]", "v": "f32[s, 16]", "mask": "f32[s, 1]"}
    compiled = onnxite.compile(onnxite.trace(cleared, **types))
    q, k, v, mask = (
        random(3, 8),
        random(8, 3),
        random(3, 16),
        np.float32([[0], [-np.inf], [np.nan]]),
    )
    want = np.nan_to_num(by_definition(q[None], k.T[None], v[None], mask))[0]
    assert_matches(compiled(q, k, v, mask), want)
    assert any("attention" in kernel.schedule for kernel in compiled._program.plan.kernels)


@pytest.mark.parametrize("op", ["Attention", "com.microsoft:MultiHeadAttention"])
def test_causal_attention_needs_memory_for_no_square(op):
    x, heads = random(1, 3000, 16), {"q_num_heads": 2, "kv_num_heads": 2, "is_causal": 1}
    options = heads if op == "Attention" else {"num_heads": 2, "unidirectional": 1}
    source, feed = model_and_feed(op, [x, x, x], symbolic=True, opset=23, **options)
    y = onnxite.compile(source, threads=1, max_memory=3000 * 3000 // 3)(**feed)
    assert_matches(y[0, 0], x[0, 0])


def test_a_left_operand_with_a_sum_of_integers_is_no_softmax():
    def f(x, counts, w):
        scaled = ops.exp(x) * ops.cast(ops.reduce_sum(counts, [1]), "float32")
        return ops.matmul(scaled, w)

    types = {"x": "f32[8, 16]", "counts": "i32[8, 16]", "w": "f32[16, 16]"}
    x, counts, w = random(8, 16), np.ones((8, 16), np.int32), random(16, 16)
    got = onnxite.compile(onnxite.trace(f, **types))(x, counts, w)
    assert_matches(got, 16 * np.exp(x) @ w, atol=1e-3)


def test_windows_that_share_their_masks_are_attention_too():
    def windows(q, k, v, mask):
        scores = ops.matmul(q, ops.transpose(k, [0, 2, 1]))
        masked = ops.reshape(ops.reshape(scores, [-1, 3, 20, 20]) + mask, [-1, 20, 20])
        return ops.matmul(ops.softmax(masked), v)

    (q, k, v), mask = (random(6, 20, 8, seed=seed) for seed in range(3)), random(3, 20, 20)
    types = dict.fromkeys("qkv", "f32[6, 20, 8]")
    ours = compile_with(onnxite.trace(windows, **types, mask="f32[3, 20, 20]"), checked=True)
    assert any("attention" in kernel.schedule for kernel in ours._program.plan.kernels)
    assert_matches(ours(q, k, v, mask), by_definition(q, k, v, np.tile(mask, (2, 1, 1))))


def test_rows_of_scores_may_be_picked_by_data():
    def picking(q, k, v, rows):
        scores = ops.matmul(q, ops.transpose(k, [0, 2, 1]))
        return ops.matmul(ops.softmax(ops.gather(scores, rows, axis=1)), v)

    (q, k, v), rows = operands(50, 17), np.array([49, 0, 7, 7, 20])
    types = {"q": "f32[2, 50, 8]", "k": "f32[2, 17, 8]", "v": "f32[2, 17, 21]", "rows": "i64[5]"}
    ours = compile_with(onnxite.trace(picking, **types), checked=True)
    assert_matches(ours(q, k, v, rows), by_definition(q[:, rows], k, v, 0))
