"""Gates, hyper-connections and the grouped router, against ONNX Runtime."""

import numpy as np
import pytest

import onnxite
from support import random
from support.nodes import check, run

X, Y = random(2, 3, 18), random(2, 3, 18, seed=1)
STREAMS = X.reshape(2, 3, 2, 9)


def ms(op, *operands, **options):
    check(f"com.microsoft:{op}", *operands, **options)


def test_linear_attention_gate():
    ms("LinearAttentionGate", X * 20, random(18), random(18, seed=1), Y, outputs=2, symbolic=True)


def test_half_gates_take_float32_parameters():
    ms("LinearAttentionGate", X.astype(np.float16), random(18), random(18, seed=1), rtol=1e-3)


@pytest.mark.parametrize(("activation", "symbolic"), [("silu", True), ("sigmoid", False)])
def test_gated_rms_norm(activation, symbolic):
    ms("GatedRMSNorm", X, random(9), Y, activation=activation, epsilon=0.1, symbolic=symbolic)


def test_gated_add():
    ms("GatedAdd", X, Y, random(2, 3, 1), symbolic=True)


def test_a_projected_gate_follows_the_documentation():
    gate, weight = random(2, 3, 5), random(5, 1)
    got = run("com.microsoft:GatedAdd", X, Y, gate, weight)
    np.testing.assert_allclose(got, X + Y / (1 + np.exp(-gate @ weight)), atol=1e-5)


@pytest.mark.parametrize("scale", [None, np.array(-2, np.float16)])
def test_scaled_silu(scale):
    ms("ScaledSiLU", X, scale, alpha=0.3)


def test_engram_gate():
    query = Y.reshape(STREAMS.shape).copy()
    query[0, 0] = 0
    scales = (random(2, 9, seed=i) for i in range(3))
    ms("EngramGate", STREAMS, query, random(2, 3, 9), *scales, outputs=2, symbolic=True)


@pytest.mark.parametrize("scale", [None, (9,), (18,), (2, 9)])
def test_branchwise_rms_norm(scale):
    x, count = (X, 2) if scale == (9,) else (STREAMS, 0)
    ms("BranchwiseRMSNorm", x, scale and random(*scale), num_branches=count, symbolic=True)


@pytest.mark.parametrize("mix", [(2, 1), (18,)])
def test_pre_mix(mix):
    options = {"num_branches": 2, "reduction_scale": 0.5, "symbolic": True}
    ms("HyperConnectionPreMix", X, random(2, 3, *mix), **options)


@pytest.mark.parametrize(("mix", "exchange"), [((2,), random(2, 3, 2, 2)), ((2, 9), None)])
def test_post_mix(mix, exchange):
    operands = STREAMS, random(2, 3, 9), random(2, 3, *mix), exchange
    ms("HyperConnectionPostMix", *operands, symbolic=True)


def test_a_mix_of_another_length_is_refused():
    with pytest.raises(onnxite.OnnxiteError, match="the mix has the wrong length"):
        run("com.microsoft:HyperConnectionPreMix", STREAMS, random(2, 3, 2, 4), symbolic=True)


@pytest.mark.parametrize(
    ("logits", "attributes"),
    [
        (X, {"top_k": 4, "n_group": 3, "topk_group": 2, "symbolic": True}),
        (X, {"top_k": 5, "n_group": 6, "group_topk": 4, "router_sentinel": -7.0}),
        (X.round(), {"top_k": 3, "n_group": 6, "topk_group": 2, "group_topk": 1}),
    ],
)
def test_group_router(logits, attributes):
    ms("MoEGroupRouter", logits, random(18).round(), **attributes)


def test_a_router_projects_and_gives_every_score():
    operands = random(3, 256), random(5), random(5, 256) / 16
    ms("MoEGroupRouter", *operands, outputs=["", "scores", "weights"], top_k=2)
