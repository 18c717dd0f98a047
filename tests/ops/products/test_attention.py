"""Attention and RotaryEmbedding."""

from functools import partial

import numpy as np
import pytest

import onnxite
from support import random, run_reference
from support.nodes import check, model_and_feed

attention = partial(check, "Attention", opset=25, judge=run_reference)


def qkv(queries=3, keys=5):
    return random(2, 4, queries, 8), random(2, 2, keys, 8), random(2, 2, keys, 11)


@pytest.mark.parametrize("past", [0, 6])
def test_grouped_heads_with_a_past(past):
    cache = random(2, 2, past, 8, seed=1), random(2, 2, past, 11, seed=1)
    attention(*qkv(3, 3), None, *cache, is_causal=1, outputs=3, symbolic=True)


def test_a_query_that_sees_no_key_gives_zeros():
    mask = random(2, 1, 3, 5) > 0
    mask[1, 0, 2] = False
    attention(*qkv(), mask, qk_matmul_output_mode=3, outputs=4)


def test_a_short_mask_hides_the_remaining_keys():
    attention(*qkv(), random(3, 4), softcap=1.5, symbolic=True)


def test_windows_follow_each_entry_length():
    attention(
        *qkv(),
        None,
        None,
        None,
        np.array([2, 5]),
        left_window_size=1,
        right_window_size=1,
        symbolic=True,
    )


def test_heads_packed_in_the_last_axis():
    attention(random(2, 3, 32), random(2, 17, 16), random(2, 17, 6), q_num_heads=4, kv_num_heads=2)


def test_heads_that_form_no_groups_are_an_error():
    model, _ = model_and_feed(
        "Attention", [random(1, 3, 2, 4), *[random(1, 2, 2, 4)] * 2], opset=23
    )
    with pytest.raises(onnxite.OnnxiteError, match="heads do not form groups"):
        onnxite.compile(model)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding_of_part_of_each_head(interleaved):
    operands = (
        random(2, 3, 20),
        random(7, 3),
        random(7, 3, seed=1),
        np.array([[0, 6, 2], [1, 1, 5]]),
    )
    attributes = {"num_heads": 2, "rotary_embedding_dim": 6, "interleaved": interleaved}
    check("RotaryEmbedding", *operands, opset=23, **attributes, symbolic=True)


def test_a_position_outside_the_table_is_an_error():
    operands = random(1, 1, 1, 4), random(3, 2), random(3, 2), np.array([[3]])
    model, feed = model_and_feed("RotaryEmbedding", operands, opset=23)
    with pytest.raises(onnxite.OnnxiteError, match="position is outside the table"):
        onnxite.compile(model)(**feed)
