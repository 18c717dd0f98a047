"""Operators that move elements, at symbolic, empty and vector-edge sizes."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import onnxite
from onnxite import dtypes
from onnxite.frontend.importer import import_model
from support import assert_agrees, assert_matches, make_model, outputs_of, random
from support.arrays import EDGE_SIZES, floats, ints
from support.nodes import Fixed, check, check_feeds, node_model

ROWS = [{"x": random(3, n)} for n in EDGE_SIZES]
WITH_EMPTY = [*ROWS, {"x": random(3, 0)}, {"x": random(0, 4)}]
N = helper.make_node


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_longer_than_the_axis(mode):
    ours = onnxite.compile(node_model("Pad", ROWS[0], {"pads": ints(1, 11, 0, 3)}, mode=mode))
    for feed in ROWS:
        assert_matches(ours.run(feed)["y0"], np.pad(feed["x"], [(1, 0), (11, 3)], mode))


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_negative_pads_on_axes_that_arrive_at_run_time(mode):
    x = random(4, 5, 9)
    feeds = [
        {"x": x, "pads": ints(-1, 2, 2, -2), "axes": axes} for axes in (ints(-1, 1), ints(1, 2))
    ]
    check_feeds("Pad", feeds, order=["x", "pads", "", "axes"], mode=mode)


def test_slice_by_run_time_axes_of_a_high_rank_has_no_branches():
    feed = {
        "x": random(2, 3, 2, 3, 4, 5),
        "starts": ints(-1, 1, 0, 5),
        "ends": ints(-9, 2**63 - 1, 1, 2),
    }
    feeds = [
        {**feed, "axes": axes, "steps": ints(-2, 1, 3, -1)}
        for axes in (ints(5, 0, -3, 4), ints(1, 2, 3, 5))
    ]
    check_feeds("Slice", feeds)
    assert not any(node.regions for node in import_model(node_model("Slice", feeds[0])).body.nodes)


def test_slices_by_computed_bounds_clamp_and_wrap():
    nodes = [
        N("Shape", ["x"], ["n"], start=1),
        N("Sub", ["n", "one"], ["less"]),
        N("Neg", ["n"], ["minus"]),
        N("Slice", ["table", "one", "less"], ["a"]),
        N("Slice", ["table", "minus", "end"], ["b"]),
        N("Slice", ["x", "less", "n", "one"], ["c"]),
    ]
    constants = {"one": ints(1), "end": ints(2**63 - 1), "table": random(8)}
    assert_agrees(
        make_model(nodes, ROWS[0], ["a", "b", "c"], constants, symbolic=["x"]), *WITH_EMPTY
    )


def test_reshape_by_a_count_of_zero_copies_the_dimension():
    nodes = [
        N("Compress", ["x", "keep"], ["kept"], axis=0),
        N("Shape", ["kept"], ["n"], end=1),
        N("Concat", ["rest", "n"], ["shape"], axis=0),
        N("Reshape", ["kept", "shape"], ["y"]),
    ]
    feeds = [{"x": random(2, 4), "keep": np.array([keep, keep])} for keep in (True, False)]
    assert_agrees(make_model(nodes, feeds[0], ["y"], {"rest": ints(-1)}), *feeds)


@pytest.mark.parametrize("through", [TensorProto.INT32, TensorProto.FLOAT])
def test_shape_arithmetic_in_other_types_folds(through):
    nodes = [
        N("Shape", ["x"], ["shape"]),
        N("Cast", ["shape"], ["cast"], to=through),
        N("Add", ["cast", "cast"], ["twice"]),
        N("Cast", ["twice"], ["back"], to=TensorProto.INT64),
        N("ConstantOfShape", ["back"], ["y"]),
    ]
    model = make_model(nodes, ROWS[0], ["y"], symbolic=["x"])
    assert import_model(model).body.results[0].type == "f32[2*x0, 2*x1]"
    assert_agrees(model, *WITH_EMPTY)


def test_constant_of_shape_keeps_every_type():
    types = [t for t in dtypes.ALL if t.kind != "handle" and t.bits != 6]
    fills = [np.ones(1, t.numpy) for t in types]
    nodes = [
        N("ConstantOfShape", ["shape"], [t.name], value=helper.make_tensor("v", t.onnx, [1], fill))
        for t, fill in zip(types, fills, strict=True)
    ]
    feed = {"shape": ints(2, 9)}
    results = outputs_of(make_model(nodes, feed, [t.name for t in types], opset=25), feed)
    for got, fill in zip(results, fills, strict=True):
        assert_matches(got, np.tile(fill, (2, 9)))


@pytest.mark.parametrize(
    ("op", "constants", "options"),
    [
        ("Tile", {"repeats": ints(2, 3)}, {}),
        ("Trilu", {"k": np.int64(-1)}, {"upper": 0}),
        ("Trilu", {"k": np.int64(2**62)}, {}),
        ("EyeLike", {}, {"k": 1}),
        ("CumSum", {"axis": np.int32(0)}, {"exclusive": 1, "reverse": 1}),
        ("CumSum", {"axis": np.int32(-1)}, {}),
        ("NonZero", {}, {}),
        ("Compress", {"condition": np.array([False, True])}, {}),
    ],
)
def test_symbolic_and_empty_matrices(op, constants, options):
    check_feeds(op, [*WITH_EMPTY, {"x": random(2, 130)}], constants, **options)


def test_an_uneven_split_of_a_symbolic_axis():
    check_feeds("Split", ROWS[1:], outputs=3, num_outputs=3, axis=-1)


@pytest.mark.parametrize("count", [0, 2, 20])
@pytest.mark.parametrize("depth", [1, 2])
def test_scatter_nd_by_negative_and_repeated_indices(count, depth):
    x, at = random(5, 9), np.random.default_rng(0).integers(-5, 5, (count, depth))
    feed = {"x": x, "at": at, "updates": random(count, *x.shape[depth:])}
    want = x.copy()
    for place, update in zip(at, feed["updates"], strict=True):
        want[tuple(place)] = update
    assert_matches(outputs_of(node_model("ScatterND", feed), feed)[0], want)


def test_an_integer_mean_of_updates_does_not_overflow():
    feed = {"x": ints(2**63 - 1, -3), "at": ints(0, 0, 1), "updates": ints(2**63 - 1, 2**63 - 4, 0)}
    (got,) = outputs_of(node_model("ScatterElements", feed, opset=29, reduction="mean"), feed)
    assert got.tolist() == [2**63 - 2, -2]


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("GatherElements", {"at": ints([0, 4])}, "out of range"),
        ("GatherND", {"at": ints([-4, 0])}, "out of range"),
        ("ScatterND", {"at": ints([0, 2**40]), "updates": floats(1)}, "out of range"),
        ("ScatterElements", {"at": ints([3]), "updates": floats([1])}, "out of range"),
        ("ReverseSequence", {"lengths": ints(1, 2, 3, 4)}, "out of range"),
        ("TopK", {"k": ints(5)}, "k is more"),
        ("Tile", {"repeats": ints(2**40, 2**40)}, "too large"),
        ("Pad", {"pads": ints(-2, 0, -2, 0)}, "negative"),
        ("Pad", {"pads": ints(2**63 - 1, 0, 2**63 - 1, 0)}, "too large"),
        ("Split", {"split": ints(2)}, "do not add up"),
        ("CumSum", {"axis": np.array(2)}, "out of range"),
    ],
)
def test_a_bad_operand_names_the_node(op, operands, message):
    feed = {"x": random(3, 4), **operands}
    with pytest.raises(onnxite.OnnxiteError, match=f"{op} 'it'.*{message}"):
        outputs_of(node_model(op, feed, outputs=2 if op == "TopK" else 1), feed)


def test_squeeze_takes_a_repeated_axis_once():
    check("Squeeze", random(1, 3, 1), Fixed(ints(0, 0, -3, 2)))
