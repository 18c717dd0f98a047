"""Valid models whose ranks or shapes only a run settles."""

import numpy as np
import onnx.parser
import pytest

import onnxite
from onnxite.errors import RunError, ShapeError
from support import assert_agrees, random


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')


def test_squeeze_takes_repeated_axes_at_run_time():
    model = parse("g (float[1, n, 1, 3] x, int64[3] axes) => (float[] y) { y = Squeeze(x, axes) }")
    x = random(1, 1, 1, 3)
    sets = ([0, 0, 0], [0, -4, 2], [2, 1, 0], [-2, 2, 1])
    assert_agrees(model, *[{"x": x, "axes": np.array(axes)} for axes in sets])
    compiled = onnxite.compile(model)
    for axes, cause in ([0, 0, 3], "axis 3 is not of size 1"), ([0, 0, 4], "out of range"):
        with pytest.raises(RunError, match=cause):
            compiled(x, np.array(axes))


def test_repeated_axes_may_leave_only_one_rank():
    model = parse("g (float[4, 1] x, int64[2] axes) => (float[] y) { y = Squeeze(x, axes) }")
    assert_agrees(model, {"x": random(4, 1), "axes": np.array([1, -1])})


def test_gather_nd_takes_any_depth():
    model = parse("""g (float[2, 3, 4] x, int64[n, d] at) => (float[] y) {
        picked = GatherND(x, at)
        y = Abs(picked)
    }""")
    x, at = random(2, 3, 4), np.array([[1, -1, 2], [0, 1, 3]])
    assert_agrees(model, *[{"x": x, "at": at[:, :depth].copy()} for depth in (1, 2, 3)])
    with pytest.raises(RunError, match="too many axes"):
        onnxite.compile(model)(x, np.zeros((1, 4), np.int64))


def test_a_state_may_gain_an_axis_on_each_trip():
    model = parse("""g (int64 n, float[2] x) => (float[] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[] s) => (bool more, float[] next) {
            more = Identity(c)
            front = Constant<value = int64[1] {0}>()
            next = Unsqueeze(s, front)
        }>
    }""")
    compiled, x = onnxite.compile(model), random(2)
    for trips in (0, 1, 7):
        assert np.array_equal(compiled(np.array(trips), x), x.reshape([1] * trips + [2]))
    with pytest.raises(RunError, match="rank grows past 8"):
        compiled(np.array(8), x)


MISFIT = """g (int64 n, float[2] x, float[3] z) => (float[] y, float[] all) {{
    two = Constant<value = int64 {{2}}>()
    y, all = Loop({}, "", x) <body = b (int64 i, bool c, float[] s)
            => (bool more, float[] next, float[3, m] item) {{
        more = Identity(c)
        next = Add(s, z)
        item = Identity(next)
    }}>
}}"""


def test_a_body_that_cannot_be_typed_fails_only_if_it_runs():
    compiled, x = onnxite.compile(parse(MISFIT.format("n"))), random(2)
    y, items = compiled(np.array(0), x, random(3))
    assert np.array_equal(y, x) and items.shape == (0, 3, 0)
    with pytest.raises(RunError, match=r"(?s)Add 'next'.*f32\[3\]"):
        compiled(np.array(1), x, random(3))
    with pytest.raises(ShapeError, match="Add 'next'"):
        onnxite.compile(parse(MISFIT.format("two")))


def test_concat_skips_a_first_part_that_data_leaves_empty():
    model = parse("""g (float[n, 3] x, bool[n] keep, float[m, k] z) => (float[] y) {
        some = Compress<axis = 0>(x, keep)
        y = Concat<axis = 0>(some, z)
    }""")
    x, none, every = random(2, 3), np.zeros(2, bool), np.ones(2, bool)
    cases = (none, random(4, 5)), (every, random(4, 3)), (every, random(0, 7))
    assert_agrees(model, *[{"x": x, "keep": keep, "z": z} for keep, z in cases])
    with pytest.raises(RunError, match="differ along axis 1"):
        onnxite.compile(model)(x, every, random(4, 5))


def test_concat_of_nothing_beside_a_part_that_turns_out_as_empty():
    model = parse("""g (float[2, n, 0] x, float[3, 2, k] z) => (float[] y) {
        turned = Transpose<perm = [1, 0, 2]>(z)
        y = Concat<axis = 1>(x, turned)
    }""")
    assert_agrees(model, {"x": random(2, 4, 0), "z": random(3, 2, 0)})
