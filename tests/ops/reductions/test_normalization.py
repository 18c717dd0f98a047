"""Softmax and the normalizations."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxite
from support import assert_agrees, assert_matches, make_model, random
from support.nodes import Fixed, check, model_and_feed, run


def statistics(*shape):
    scale, bias, mean, spread = (random(*shape, seed=seed) for seed in range(4))
    return [Fixed(x) for x in (scale, bias, mean, spread**2 + 0.1)]


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 5, 9), (0, 3, 2)])
def test_batch_norm(shape):
    check("BatchNormalization", random(*shape), *statistics(3), epsilon=0.01, symbolic=True)


def test_batch_norm_with_statistics_for_each_element():
    check("BatchNormalization", random(2, 3, 4), *statistics(3, 4), spatial=0, opset=7)


def test_batch_norm_in_training():
    given = [x.array for x in statistics(3)]
    check(
        "BatchNormalization",
        random(4, 3, 5),
        *given,
        training_mode=1,
        momentum=0.7,
        outputs=3,
        symbolic=True,
    )


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_the_softmax_axis_changed_its_meaning(op, opset):
    check(op, 30 * random(2, 3, 9), axis=1, opset=opset, symbolic=True)


def test_log_softmax_keeps_a_probability_near_one():
    y = run("LogSoftmax", np.array([0, -30, -np.inf], np.float32))
    np.testing.assert_allclose(y, [-np.exp(-30), -30, -np.inf], rtol=1e-5)


def test_layer_norm_gives_its_statistics():
    check(
        "LayerNormalization",
        random(2, 3, 9),
        random(3, 9),
        random(9),
        axis=1,
        outputs=3,
        symbolic=True,
    )


def test_layer_norm_of_halves_keeps_float32_statistics():
    x = (300 * random(2, 17)).astype(np.float16)  # the squares overflow float16
    check("LayerNormalization", x, random(17, dtype=np.float16), outputs=3, rtol=2e-3, atol=1e-3)


def test_layer_norm_survives_a_large_mean():
    x = np.array([[1e6 - 1, 1e6 + 1]], np.float32)
    assert_matches(run("LayerNormalization", x, np.ones(2, np.float32)), np.float32([[-1, 1]]))


def test_rms_norm():
    check("RMSNormalization", random(2, 3, 9), random(3, 9), axis=1, opset=23, symbolic=True)


def test_instance_norm():
    check("InstanceNormalization", random(2, 3, 4, 5), *statistics(3)[:2], symbolic=True)


@pytest.mark.parametrize(("opset", "values"), [(18, 2), (21, 6)])
def test_group_norm_scales_groups_and_later_channels(opset, values):
    x, (scale, bias) = random(2, 6, 5), statistics(values)[:2]
    groups = x.reshape(2, 2, -1)
    y = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    want = y.reshape(2, values, -1) * scale.array[:, None] + bias.array[:, None]
    got = run("GroupNormalization", x, scale, bias, num_groups=2, opset=opset, symbolic=True)
    assert_matches(got, want.reshape(x.shape))


def test_lp_normalization_of_zero_huge_and_tiny_rows():
    x = np.array([[0, 0], [3e30, 4e30], [3e-30, -4e-30]], np.float32)
    assert_matches(run("LpNormalization", x), np.float32([[0, 0], [0.6, 0.8], [0.6, -0.8]]))


def test_lrn_with_an_even_size_leans_to_later_channels():
    x = random(1, 5, 2, 3)
    squares = np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(5)], 1)
    assert_matches(run("LRN", x, size=4, alpha=2.0, beta=0.6), x / (1 + squares / 2) ** 0.6)


def test_a_scale_of_the_wrong_length_is_an_error():
    with pytest.raises(onnxite.OnnxiteError, match="one value for each channel"):
        run("InstanceNormalization", random(1, 3, 4), random(4), random(3))


def test_a_stash_type_of_0_is_float32():
    check("LayerNormalization", random(2, 9), random(9), stash_type=0)


@pytest.mark.parametrize(("stash_type", "declared"), [(1, 1), (0, 1), (0, 10)])
@pytest.mark.parametrize(("op", "outputs"), [("", 3), ("Simplified", 2)])
def test_the_type_of_the_statistics_of_float16(op, outputs, stash_type, declared):
    operands = [x.astype(np.float16) for x in (random(2, 9), random(9))]
    options = {"opset": 14, "outputs": outputs, "stash_type": stash_type}
    model, feed = model_and_feed(f"{op}LayerNormalization", operands, **options)
    for output in model.graph.output[1:]:
        output.type.tensor_type.elem_type = declared
    assert_agrees(model, feed, rtol=2e-3)


def test_before_opset_17_a_layer_norm_has_the_type_of_its_scale():
    check("LayerNormalization", random(2, 9).astype(np.float16), random(9), opset=14, outputs=3)


@pytest.mark.parametrize("symbolic", [(), ("x",)])
@pytest.mark.parametrize("positions", [(5, 7), (35,)])
def test_group_norm_as_pytorch_exports_it(symbolic, positions):
    nodes = [
        make_node("Reshape", ["x", "groups"], ["grouped"]),
        make_node("InstanceNormalization", ["grouped", "gain", "shift"], ["normal"]),
        make_node("Shape", ["x"], ["shape"]),
        make_node("Reshape", ["normal", "shape"], ["y"]),
    ]
    constants = {"groups": np.array([0, 4, -1]), "gain": random(4), "shift": random(4, seed=1)}
    feed = {"x": random(2, 12, *positions) + random(12, *[1] * len(positions))}
    model = make_model(nodes, feed, ["y"], constants, 21, symbolic)
    if symbolic:
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 12
    assert_agrees(model, feed)
