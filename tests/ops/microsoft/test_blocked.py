"""Models in ONNX Runtime's NCHWc form, saved on this machine or on another."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from onnxite import OnnxiteError
from onnxite.frontend.channel_blocks import channel_block
from onnxite.target import TARGETS, host
from support.judges import assert_agrees, assert_matches, run_onnxruntime
from support.models import make_model, outputs_of
from support.nodes import Fixed, check, run

DOMAIN = "com.microsoft.nchwc"
node = helper.make_node
pytestmark = pytest.mark.skipif(
    not any(s.domain == DOMAIN for s in onnxruntime.capi._pybind_state.get_all_operator_schema()),
    reason="this build of ONNX Runtime has no NCHWc kernels",
)


def floats(*shape, scale=1):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def test_a_network_that_onnxruntime_has_optimized(tmp_path):
    shapes = {"stem": (32, 3, 3, 3), "each": (32, 1, 3, 3), "mix": (32, 32, 1, 1)}
    shapes |= {"halves": (32, 32, 3, 3), "last": (20, 32, 1, 1), "bias": (32,)}
    weights = {name: floats(*shape, scale=0.2) for name, shape in shapes.items()}
    nodes = [
        node("Conv", ["x", "stem", "bias"], ["a"], pads=[1] * 4),
        node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["b", "each"], ["c"], pads=[1] * 4, group=32),
        node("Conv", ["c", "mix"], ["d"]),
        node("Add", ["d", "b"], ["e"]),
        node("Relu", ["e"], ["f"]),
        node("GlobalAveragePool", ["f"], ["g"]),
        node("Add", ["f", "g"], ["h"]),
        node("Concat", ["h", "b"], ["i"], axis=1),
        node("Conv", ["i", "halves"], ["j"], pads=[1] * 4, group=2),
        node("Conv", ["j", "last"], ["y"]),
    ]
    model = make_model(nodes, {"x": floats(1, 3, 6, 6)}, ["y"], weights)
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"n{axis}"
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "saved.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    saved = onnx.load(options.optimized_model_filepath)
    assert sum(each.domain == DOMAIN for each in saved.graph.node) >= 7
    assert_agrees(saved, {"x": floats(2, 3, 9, 6)}, {"x": floats(1, 3, 2, 2)}, atol=1e-4)


def saved_with(block, x, first, second):
    """Two convolutions, as a machine with that block would save them."""

    def reordered(w, depth_block):
        w = np.pad(w, [(0, -len(w) % block), (0, -w.shape[1] % depth_block), (0, 0), (0, 0)])
        split = w.reshape(-1, block, w.shape[1] // depth_block, depth_block, *w.shape[2:])
        return split.transpose(0, 2, 4, 5, 3, 1).reshape(w.shape)

    is_deep = x.shape[1] >= block
    nodes = [node("ReorderInput", ["x"], ["a"], domain=DOMAIN)] * is_deep + [
        node("Conv", ["a" if is_deep else "x", "first"], ["b"], domain=DOMAIN),
        node("Conv", ["b", "second"], ["c"], domain=DOMAIN),
        node("ReorderOutput", ["c"], ["y"], domain=DOMAIN, channels=len(second)),
    ]
    weights = {
        "first": reordered(first, block if is_deep else 1),
        "second": reordered(second, block),
    }
    return make_model(nodes, {"x": x}, ["y"], weights)


@pytest.mark.parametrize("block", [8, 16])
@pytest.mark.parametrize("channels", [(3, 16, 20), (8, 16, 16), (20, 16, 16), (3, 24, 16)])
def test_the_block_of_another_machine_is_found(block, channels):
    given, middle, last = channels
    x, first, second = (
        floats(1, given, 4, 4),
        floats(middle, given, 3, 3),
        floats(last, middle, 1, 1),
    )
    saved = saved_with(block, x, first, second)
    assert {channel_block(saved, target) for target in TARGETS.values()} == {block}
    nodes = [node("Conv", ["x", "first"], ["a"]), node("Conv", ["a", "second"], ["y"])]
    plain = make_model(nodes, {"x": x}, ["y"], {"first": first, "second": second})
    assert_matches(*outputs_of(saved, {"x": x}), *run_onnxruntime(plain, {"x": x}), atol=1e-4)


@pytest.mark.parametrize("block", [8, 16])
def test_filters_that_differ_in_size_show_the_block(block):
    trained = floats(32, 16, 3, 3) * np.exp(floats(32, 1, 1, 1))
    saved = saved_with(block, floats(1, 16, 4, 4), trained, floats(16, 32, 1, 1))
    assert {channel_block(saved, target) for target in TARGETS.values()} == {block}


def test_a_model_that_shows_no_block_is_for_this_kind_of_cpu():
    saved = saved_with(8, floats(1, 3, 4, 4), floats(32, 3, 3, 3), floats(16, 32, 1, 1))
    narrow, wide = TARGETS["x86-64-v3"], TARGETS["x86-64-v4"]
    own, other = (wide, narrow) if channel_block(saved, host()) == 16 else (narrow, wide)
    assert channel_block(saved, own) == own.vector_bytes // 4
    with pytest.raises(OnnxiteError, match="compile the original"):
        channel_block(saved, other)


OVERHANGING = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 0, 0], "ceil_mode": 1}


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("ReorderInput", {"channels_last": 1}),
        ("ReorderOutput", {"channels": 29, "channels_last": 1}),
        ("MaxPool", {"kernel_shape": [2, 2], "dilations": [2, 1], "storage_order": 0}),
        ("AveragePool", OVERHANGING | {"count_include_pad": 1}),
        ("AveragePool", {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER"}),
        ("GlobalMaxPool", {}),
        ("Upsample", {"scales": [1, 1, 3, 2]}),
        ("Upsample", {"scales": [1, 1, 1, 3], "mode": "linear"}),
    ],
)
def test_the_blocked_memory_is_onnxruntimes(op, attributes):
    check(f"{DOMAIN}:{op}", floats(2, 32, 5, 4), symbolic=True, **attributes)


def test_channels_that_fill_no_block_are_refused():
    with pytest.raises(OnnxiteError, match="do not fill blocks"):
        run(f"{DOMAIN}:Conv", floats(1, 3, 4, 4), Fixed(floats(5, 3, 1, 1)))
