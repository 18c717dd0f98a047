"""Operators that carry a state from call to call, against ONNX Runtime."""

import numpy as np
import pytest

import onnxite
from support import random
from support.arrays import codes
from support.nodes import check, run


def int32(*values):
    return np.array(values, np.int32)


OFFSETS, COUNTS = int32(0, 1, 6, 8), int32(2, 9, -1)


def ms(op, *operands, **options):
    check(f"com.microsoft:{op}", *operands, **options)


def heads(*tokens):
    return random(*tokens, 2, 5) / 3, random(*tokens, 2, 5, seed=1) / 3, random(*tokens, 4, 9)


@pytest.mark.parametrize("rule", ["gated", "delta"])
def test_delta_net_on_a_batch(rule):
    decay = -abs(random(2, 3, 4)) if "gated" in rule else None
    beta = abs(random(2, 3, 4, seed=1)) / 3 if "delta" in rule else None
    ms("GatedDeltaNet", *heads(2, 3), None, decay, beta, outputs=2, update_rule=rule, scale=0.7)


@pytest.mark.parametrize(
    ("gate", "decay", "bias", "offsets"),
    [("softplus", (4,), (4,), OFFSETS), ("kda", (4, 5), (20,), int32(0, 0, 8, 8))],
)
def test_delta_net_on_ragged_sequences(gate, decay, bias, offsets):
    gates = random(8, *decay), random(8, 4, seed=1)
    operands = *heads(8), offsets, *gates, random(3, 4, 9, 5), random(4), random(*bias, seed=1)
    options = {"gate_activation": gate, "beta_activation": "sigmoid", "qk_l2_norm": 1}
    options |= {"state_update_capacity": 3, "outputs": 3, "symbolic": gate == "kda"}
    ms("GatedDeltaNet", *operands, COUNTS, **options)


def test_delta_net_on_packed_halves_keeps_a_float32_state():
    packed, past = random(6, 56, dtype=np.float16), random(3, 4, 9, 5)
    operands = packed, *[None] * 5, past, None, None, COUNTS, int32(0)
    options = {"update_rule": "linear", "state_update_capacity": 2, "symbolic": True}
    ms("GatedDeltaNet", *operands, outputs=3, rtol=1e-3, **options)


def test_linear_attention_finds_shared_heads_at_run_time():
    q, k, v = random(2, 3, 20), random(2, 3, 10) / 3, random(2, 3, 12)
    gates = -abs(random(2, 3, 20, seed=1)), abs(random(2, 3, 1)) / 3
    options = {"q_num_heads": 4, "kv_num_heads": 4, "symbolic": True}
    ms("LinearAttention", q, k, v, None, *gates, outputs=2, **options)


@pytest.mark.parametrize(("taps", "dilation", "symbolic"), [(1, 1, False), (3, 2, True)])
def test_convolution_of_ragged_sequences(taps, dilation, symbolic):
    past = random(3, 9, (taps - 1) * dilation)
    operands = random(8, 9), random(9, 1, taps), OFFSETS, random(9), past, COUNTS
    options = {"dilation": dilation, "activation": "silu", "state_update_capacity": 3}
    ms("VarlenCausalConvWithState", *operands, outputs=3, symbolic=symbolic, **options)


@pytest.mark.parametrize("offsets", [int32(1, 2, 8), int32(0, 9, 8), int32(0, 4, 9)])
def test_offsets_outside_the_tokens_are_refused(offsets):
    operands = random(8, 9), random(9, 1, 2), offsets, None, random(2, 9, 1)
    with pytest.raises(onnxite.OnnxiteError, match="the offsets"):
        run("com.microsoft:VarlenCausalConvWithState", *operands)


NGRAMS = {"max_ngram_size": 4, "n_head_per_ngram": 2, "pad_id": 7}


def few(dtype, *shape, seed=0):
    return codes(dtype, *shape, seed=seed) % 3


def tables(dtype):
    return codes(dtype, 4), np.array([1, 7, 101, 65537, 2**31 - 1, 12], dtype)


@pytest.mark.parametrize("tokens", [0, 2])
def test_ngram_hashes_are_padded(tokens):
    ms("NGramHashMapping", codes(np.int32, 2, tokens), *tables(np.int32), outputs=2, **NGRAMS)


@pytest.mark.parametrize("reset", [0, 1])
def test_ngrams_end_at_boundaries(reset):
    ids, past, segments = few(np.int64, 5, 9), few(np.int64, 5, 3), few(np.int32, 5, 9, seed=1) // 2
    operands = ids, *tables(np.int64), past, np.arange(6) * 9, np.array(2), segments
    ms("NGramHashMapping", *operands, outputs=2, reset_on_eos=reset, symbolic=True, **NGRAMS)


@pytest.mark.parametrize("has_past", [False, True])
def test_ngrams_of_ragged_sequences(has_past):
    past, earlier = (few(np.int32, 3, 3, seed=i) if has_past else None for i in (1, 2))
    operands = few(np.int32, 8), *tables(np.int32), OFFSETS, past, None, np.array(1, np.int32)
    operands += int32(1, 2, 2, 0, 2, 2, 1, 1), earlier, COUNTS
    options = {"reset_on_eos": 1, "state_update_capacity": 3, "symbolic": has_past}
    ms("VarlenNGramHashMapping", *operands, outputs=4, **options, **NGRAMS)
