"""Mixtures of experts, against ONNX Runtime."""

import pytest

import onnxite
from support import random
from support.arrays import U8, codes, scales
from support.nodes import Fixed, check, run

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
