"""Mixtures of experts, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import onnxite
from support import random
from support.arrays import U8, codes, floats, scales
from support.nodes import Fixed, check, check_feeds, run

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}
TOKENS, LOGITS = random(2, 3, 32), random(6, 4, seed=1)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"activation_type": "gelu", "k": 2},
        {"activation_type": "silu", "k": 3, "normalize_routing_weights": 1},
        {"activation_type": "identity", "k": 4},
        SWIGLU | {"k": 2},
        CLAMPED | {"k": 2},
    ],
)
def test_float_experts(attributes):
    rows = 18 if "swiglu_fusion" in attributes else 9
    weights = random(4, rows, 32) / 4, random(4, rows), random(4, 32, 9) / 3, random(4, 32)
    check("com.microsoft:MoE", TOKENS, LOGITS, *map(Fixed, weights), symbolic=True, **attributes)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("block", "has_zeros"), [(0, False), (0, True), (16, False), (16, True)])
def test_quantized_experts(bits, block, has_zeros):
    def layer(outputs, inputs):
        each = (4, outputs, inputs // block) if block else (4, outputs)
        zeros = codes(U8, *each[:-1], -(-each[-1] * bits // 8), seed=2)
        parts = codes(U8, 4, outputs, inputs * bits // 8), scales(*each) * 8 / 2**bits
        return [*map(Fixed, (*parts, random(4, outputs)))], Fixed(zeros) if has_zeros else None

    (first, first_zeros), (second, second_zeros) = layer(128, 32), layer(32, 64)
    operands = TOKENS, LOGITS, *first, *second, None, None, None, first_zeros, second_zeros
    sizes = {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    atol = 2e-2 if block and bits == 8 else 1e-4  # there ONNX Runtime rounds the tokens to 8 bits
    check("com.microsoft:QMoE", *operands, k=2, atol=atol, **sizes, **CLAMPED)


@pytest.mark.parametrize(("hidden", "block"), [(96, 64), (80, 32)])
def test_a_last_block_may_be_short(hidden, block):
    def layer(outputs, inputs):
        parts = codes(U8, 4, outputs, inputs // 2), scales(4, outputs, -(-inputs // block)) / 2
        return *map(Fixed, parts), None

    operands = random(6, hidden), LOGITS, *layer(128, hidden), *layer(hidden, 64)
    check("com.microsoft:QMoE", *operands, k=2, block_size=block, atol=1e-4, **CLAMPED)


@pytest.mark.parametrize("normalize", [0, 1])
def test_one_router_chooses_and_another_weighs(normalize):
    first = codes(U8, 4, 64, 16), scales(4, 64), None
    second = codes(U8, 4, 32, 16), scales(4, 32), *[None] * 7
    weights = [None if x is None else Fixed(x) for x in (*first, *second)]
    operands = TOKENS, LOGITS, *weights, scales(6, 4, seed=3)
    check("com.microsoft:QMoE", *operands, k=2, normalize_routing_weights=normalize, **SWIGLU)


def test_of_tied_experts_the_last_are_chosen():
    check("com.microsoft:MoE", TOKENS, LOGITS * 0, random(4, 9, 32), None, random(4, 32, 9), k=2)


def test_a_router_for_more_experts_than_there_are_is_refused():
    with pytest.raises(onnxite.OnnxiteError, match="router_probs has the wrong shape"):
        run("com.microsoft:MoE", TOKENS, LOGITS, random(3, 9, 32), None, random(3, 32, 9))


def test_old_files_name_the_axes_the_other_way_round():
    weights = Fixed(random(4, 32, 9)), None, Fixed(random(4, 9, 32))
    check("com.microsoft:MoE", TOKENS, LOGITS, *weights, k=2)


@pytest.mark.parametrize(
    ("bits", "block", "scale_type", "attributes"),
    [
        (3, 32, np.float16, {"weights_prepacked": 0}),
        (2, 64, np.float16, {"normalize_routing_weights": 1}),
        (4, 32, np.float16, {}),
        (4, 32, ml_dtypes.float8_e8m0fnu, {"quant_type": "fp4"}),
        (4, 16, ml_dtypes.float8_e4m3fn, {"quant_type": "nvfp4"}),
    ],
)
def test_three_bits_and_prepacked_weights(bits, block, scale_type, attributes):
    def layer(outputs, inputs):
        steps = (scales(4, outputs, inputs // block) * 2).astype(scale_type)
        return Fixed(codes(U8, 4, outputs, inputs * bits // 8)), Fixed(steps), None

    tokens, tied = random(6, 64, dtype=np.float16), LOGITS.round().astype(np.float16)
    factors = [*[None] * 7, floats(1, 2, 0.5, 1), floats(0.5, 1, 1, 2)]
    operands = (
        tokens,
        tied,
        *layer(256, 64),
        *layer(64, 128),
        *factors * ("quant_type" in attributes),
    )
    options = {"weights_prepacked": 1, "expert_weight_bits": bits, "block_size": block} | attributes
    check("com.microsoft:QMoE", *operands, k=2, rtol=2e-3, atol=3e-3, **options, **SWIGLU)


def test_the_sparse_mixer_shares_only_among_near_ties():
    logits = floats(2, 1, 0.99, -1)[None]
    outputs = np.eye(4, dtype=np.float32)
    operands = random(1, 4), logits, random(4, 3, 4), None, np.zeros((4, 4, 3), np.float32), outputs
    got = run("com.microsoft:MoE", *operands, k=2, use_sparse_mixer=1)
    np.testing.assert_allclose(got, [[1, 1 / (1 + np.exp(-0.01)), 0, 0]], rtol=1e-5)


def test_any_number_of_tokens_may_crowd_one_expert():
    weights = {"first": random(4, 33, 32) / 4, "second": random(4, 32, 33) / 4}
    feeds = [{"x": random(n, 32), "y": random(n, 4) + floats(0, 3, 0, -9)} for n in (5, 1, 130)]
    options = {"order": ["x", "y", "first", "", "second"], "symbolic": ("x", "y")}
    check_feeds("com.microsoft:MoE", feeds, weights, k=2, **options)
