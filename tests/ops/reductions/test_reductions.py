"""The Reduce operators, and ArgMax and its kin."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxite
from support import assert_agrees, assert_matches, make_model, random
from support.nodes import assert_folded_and_run

FORMULAS = {
    "Sum": np.sum,
    "Prod": np.prod,
    "Max": lambda x, axes: np.max(x, axes, initial=-np.inf),
    "Min": lambda x, axes: np.min(x, axes, initial=np.inf),
    "Mean": lambda x, axes: np.sum(x, axes) / np.sum(np.ones_like(x), axes),
    "L1": lambda x, axes: np.sum(abs(x), axes),
    "L2": lambda x, axes: np.sqrt(np.sum(x * x, axes)),
    "SumSquare": lambda x, axes: np.sum(x * x, axes),
    "LogSum": lambda x, axes: np.log(np.sum(x, axes)),
    "LogSumExp": lambda x, axes: np.log(np.sum(np.exp(x), axes)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_run_time_axes_empty_sets_and_nan(name):
    node = make_node(f"Reduce{name}", ["x", "axes"], ["y"], keepdims=0)
    inputs = {"x": random(1, 1), "axes": np.int64([0])}
    model = onnxite.compile(make_model([node], inputs, ["y"], symbolic=["x"]))
    with_nan = abs(random(5, 37))
    with_nan[2, 35] = np.nan
    for x in with_nan, random(0, 3), abs(random(1, 70)):
        for axis in 0, -1:
            with np.errstate(all="ignore"):
                want = FORMULAS[name](x, (axis,))
            assert_matches(model(x, np.int64([axis])), want)


@pytest.mark.parametrize("name", ["L1", "L2", "SumSquare", "LogSumExp", "Mean"])
def test_no_axes_still_applies_the_formula(name):
    x = np.float32([-3, 2])
    assert_folded_and_run(f"Reduce{name}", [x], FORMULAS[name](x, ()), noop_with_empty_axes=1)


@pytest.mark.parametrize("noop", [0, 1])
def test_a_list_of_axes_of_any_length(noop):
    node = make_node("ReduceMean", ["x", "axes"], ["y"], noop_with_empty_axes=noop)
    feeds = [{"x": random(2, 3, 4), "axes": np.int64(a)} for a in ([0, 2], [], [-2], [1, -2])]
    model = make_model([node], feeds[0], ["y"], symbolic=["axes"])
    assert_agrees(model, *feeds)
    with pytest.raises(onnxite.OnnxiteError, match="out of range"):
        onnxite.compile(model)(random(2, 3, 4), np.int64([3]))


def test_a_constant_axis_may_repeat():
    node, feed = make_node("ReduceSum", ["x", "axes"], ["y"]), {"x": random(2, 3)}
    assert_agrees(make_model([node], feed, ["y"], {"axes": [1, -1]}), feed)


def test_log_sum_exp_is_stable():
    inf = np.inf
    x = np.float32([[1000, 1000], [-1000, -1000], [-inf, -inf], [inf, 1], [-inf, 1], [np.nan, inf]])
    want = np.float32([1000 + np.log(2), -1000 + np.log(2), -inf, inf, 1, np.nan])
    assert_folded_and_run("ReduceLogSumExp", [x, [1]], want, rtol=1e-6, keepdims=0)


@pytest.mark.parametrize(
    ("name", "x", "want"),
    [
        ("Sum", np.int64([2**60, 1]), 2**60 + 1),
        ("Prod", np.int64([3**20, 3**19]), 3**39),
        ("Mean", np.int32([2**31 - 1, 2**31 - 3]), 2**31 - 2),
        ("Mean", np.int64([-3, -4]), -3),
        ("L2", np.int32([300_000, 400_000]), 500_000),
        ("L2", np.int64([2**30, 2**15, 2**15]), 2**30),
        ("Max", np.uint64([2**64 - 1, 1]), 2**64 - 1),
        ("Max", np.int8([]), -128),
        ("Min", np.array([], bool), True),
        ("Sum", np.ones(4096, np.float16), 4096),
    ],
)
def test_exact_results(name, x, want):
    assert_folded_and_run(f"Reduce{name}", [x], np.array([want], x.dtype), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(("axis", "last"), [(0, 0), (0, 1), (-1, 0), (-1, 1)])
def test_positions_among_ties(name, axis, last):
    node = make_node(name, ["x"], ["y"], axis=axis, select_last_index=last, keepdims=last)
    empty = (3, 0) if axis == 0 else (0, 3)
    feeds = [{"x": random(*shape).round()} for shape in [(19, 70), (1, 1), empty]]
    feeds.append({"x": np.float32([[np.inf] * 2, [-np.inf] * 2, [0.0, -0.0]])})
    assert_agrees(make_model([node], feeds[0], ["y"], symbolic=["x"]), *feeds)


def test_nan_is_passed_over_unless_it_comes_first():
    x = np.float32([[1, np.nan, 3, np.nan], [np.nan, 1, 2, 0], [np.nan] * 4])
    assert_folded_and_run("ArgMax", [x], np.int64([2, 0, 0]), axis=1, keepdims=0)


def test_an_empty_axis_has_no_greatest():
    node = make_node("ArgMax", ["x"], ["y"])
    model = onnxite.compile(make_model([node], {"x": random(1, 2)}, ["y"], symbolic=["x"]))
    with pytest.raises(onnxite.OnnxiteError, match="axis 0 is empty"):
        model(random(0, 2))


@pytest.mark.parametrize("opset", [11, 13])
def test_hardmax_spans_the_trailing_axes_only_in_old_opsets(opset):
    feeds = [{"x": random(*shape).round()} for shape in [(2, 3, 4), (2, 0, 4)]]
    node = make_node("Hardmax", ["x"], ["y"], axis=1)
    assert_agrees(make_model([node], feeds[0], ["y"], opset=opset, symbolic=["x"]), *feeds)
