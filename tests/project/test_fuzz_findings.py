"""Faults that the fuzzer found, each at its smallest."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper
from onnx.helper import make_node

import onnxite
from fuzz import fences, workers
from fuzz.trial import guarded
from onnxite.api import compile_with
from onnxite.target import TARGETS, host
from support import assert_agrees, assert_matches, make_model, random


@pytest.mark.parametrize(
    "name", ["LeakyRelu", "alpha", "input", "output", "between", "label", "input0", "key", "value"]
)
def test_a_name_that_is_not_utf8_is_refused_or_does_no_harm(name, tmp_path):
    x = random(3)
    nodes = [
        make_node("LeakyRelu", ["input"], ["between"], name="label", alpha=1.0),
        make_node("Neg", ["between"], ["output"]),
    ]
    model = make_model(nodes, {"input": x}, ["output"], symbolic=["input"])
    helper.set_model_props(model, {"key": "value"})
    content = model.SerializeToString().replace(name.encode(), b"\xff" + name[1:].encode())
    try:
        onnxite.compile(content).save(tmp_path / "model.oxt")
    except onnxite.ModelError as error:
        assert "UTF-8" in str(error)
    else:
        assert_matches(onnxite.load(tmp_path / "model.oxt")(x), -x)


@pytest.mark.parametrize(
    ("indices", "updates"), [([[0, 1], [2, 0]], random(2)), ([[2], [0]], random(2, 4))]
)
def test_scatternd_learns_a_symbolic_index_depth_from_the_ranks(indices, updates):
    feeds = {"x": random(3, 4), "at": np.array(indices), "new": updates}
    model = make_model([make_node("ScatterND", [*feeds], ["y"])], feeds, ["y"], symbolic=feeds)
    assert_agrees(model, feeds)
    with pytest.raises(onnxite.RunError, match="does not fit the ranks"):
        onnxite.compile(model).run(feeds | {"at": np.zeros((2, 3), np.int64)})


@pytest.mark.skipif("avx2" not in host().features, reason="it runs AVX2 code")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("after", [3, 8])
def test_padding_that_fills_a_register_is_not_read(dtype, after):
    """Sixteen lanes, so that each load is split, and its last part is all padding."""
    x, pads = random(7, 7, dtype=dtype), [2, 1, 0, after]
    model = make_model([make_node("Pad", ["x", "pads"], ["y"])], {"x": x}, ["y"], {"pads": pads})
    target = replace(TARGETS["x86-64-v3"], vector_bytes=64)
    got = onnxite.compile(model, target=target)(guarded(x, at_end=True))
    assert_matches(got, np.pad(x, [(2, 0), (1, after)]))


@pytest.mark.skipif("avx512f" not in host().features, reason="it runs AVX-512 code")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("source", "result", "vector_bytes"),
    [
        (np.float32, np.int8, 64),
        (np.int32, np.int16, 64),
        (np.int16, np.uint8, 64),
        (np.int64, np.uint16, 16),
        (np.int64, np.int32, 16),
    ],
)
def test_a_narrowed_tail_of_one_element_stays_in_its_block(source, result, vector_bytes):
    x, to = np.arange(17).astype(source), helper.np_dtype_to_tensor_dtype(np.dtype(result))
    model = make_model([make_node("Cast", ["x"], ["y"], to=to)], {"x": x}, ["y"])
    target = replace(TARGETS["x86-64-v4"], vector_bytes=vector_bytes)

    def run(_):
        watch = fences.install()
        return onnxite.compile(model, target=target)(x).tolist(), watch.overrun()

    assert workers.isolated(run, 60) == (list(range(17)), [])


def test_an_endless_sampling_ratio_is_refused():
    feeds = {"x": random(1, 1, 4, 4), "rois": random(1, 4), "batch": np.array([0])}
    nodes = [make_node("RoiAlign", [*feeds], ["y"], sampling_ratio=2**63 - 1)]
    with pytest.raises(onnxite.ModelError, match="sampling_ratio is above 32,768"):
        onnxite.compile(make_model(nodes, feeds, ["y"]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_checked_choice_of_scalars_reads_no_further_than_they_reach(dtype):
    feeds = {name: np.array(value, dtype) for value, name in enumerate("abc")}
    nodes = [make_node("Less", ["a", "b"], ["t"]), make_node("Where", ["t", "c", "a"], ["y"])]
    model = compile_with(make_model(nodes, feeds, ["y"]), checked=True)
    assert model(*[guarded(x, at_end=True) for x in feeds.values()]) == 2


@pytest.mark.parametrize("symbolic", [[], ["x"]])
def test_an_empty_result_of_an_impossible_shape_is_a_run_error(symbolic):
    feeds = {"x": random(0, 1, 1), "shape": np.array([1, 2**40, 2**40])}
    nodes = [make_node("Expand", [*feeds], ["y"])]
    model = onnxite.compile(make_model(nodes, feeds, ["y"], symbolic=symbolic))
    with pytest.raises(onnxite.RunError, match="out of memory"):
        model.run(feeds)
    assert model(feeds["x"], [1, 2, 3]).shape == (0, 2, 3)


def test_an_empty_slice_of_a_product_is_no_product():
    feed = {"x": random(1, 76, 20, 12)}
    constants = {"w": random(5, 76, 1, 1), "from": [1], "to": [3], "axis": [0]}
    nodes = [
        make_node("Conv", ["x", "w"], ["all"]),
        make_node("Slice", ["all", "from", "to", "axis"], ["y"]),
    ]
    model = make_model(nodes, feed, ["y"], constants)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    assert_agrees(model, feed)


def test_a_product_whose_parts_leave_the_range_of_float32():
    x = np.tile(np.float32([2**4, 2**-4]), 200)
    model = make_model([make_node("ReduceProd", ["x"], ["y"])], {"x": x}, ["y"])
    assert onnxite.compile(model)(x) == 1


def test_a_group_of_close_values_keeps_its_variance():
    """Both judges lose it, by taking E[x^2] - E[x]^2."""
    x = np.float32([[[2.7368743], [2.7568471]]])
    feeds = {"x": x, "scale": np.ones(2, np.float32), "bias": np.zeros(2, np.float32)}
    node = make_node("GroupNormalization", [*feeds], ["y"], num_groups=1)
    got = onnxite.compile(make_model([node], feeds, ["y"])).run(feeds)["y"]
    centred = x - x.mean(dtype=float)
    np.testing.assert_allclose(got, centred / np.sqrt(centred.var() + 1e-5), rtol=5e-5)


def test_a_product_of_at_most_one_row_has_nothing_to_turn_into_columns():
    feed = {"x": random(1, 13), "keep": np.array([True]), "w": random(16, 13)}
    nodes = [
        make_node("Compress", ["x", "keep"], ["kept"], axis=0),
        make_node("Gemm", ["kept", "w"], ["y"], transB=1),
    ]
    assert_agrees(make_model(nodes, feed, ["y"]), feed)
