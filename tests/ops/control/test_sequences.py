"""Sequences and optionals, inside a model and at its boundary."""

import numpy as np
import onnx.parser
import pytest

import onnxite
from onnxite.errors import InputError, RunError
from support import assert_matches, random, run_onnxruntime


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')


def assert_same(got, want):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        assert isinstance(got, list)
        for one, other in zip(got, want, strict=True):
            assert_matches(one, other)
    else:
        assert_matches(got, want)


def check(text, *feeds):
    model = parse(text)
    ours = onnxite.compile(model)
    for feed in feeds:
        for got, want in zip(ours.run(feed).values(), run_onnxruntime(model, feed), strict=True):
            assert_same(got, want)
    return ours


MIXED = [random(2, 3), random(), random(0, 2), random(4), random(1, 2, 2)]


def test_editing_a_sequence_of_mixed_ranks_at_run_time_positions():
    feeds = [{"s": MIXED, "x": random(3, 2), "i": np.array(i)} for i in range(-5, 5)]
    ours = check(
        """g (seq(float[]) s, float[n, 2] x, int64 i)
            => (seq(float[]) more, seq(float[]) fewer, float[] item, int64 length) {
        more = SequenceInsert(s, x, i)
        shorter = SequenceErase(more)
        fewer = SequenceErase(shorter, i)
        item = SequenceAt(s, i)
        length = SequenceLength(fewer)
    }""",
        *feeds,
    )
    for position in 5, -6, 2**63 - 1, -(2**63):
        with pytest.raises(RunError, match="outside the sequence"):
            ours.run(feeds[0] | {"i": np.array(position)})


def test_a_list_of_known_length_at_run_time_positions():
    check(
        """g (float[n, 2] a, float[k] b, int64 i) => (float[] y, seq(float[]) more) {
        s = SequenceConstruct(a, b, a)
        item = SequenceAt(s, i)
        y = Neg(item)
        more = SequenceInsert(s, b, i)
    }""",
        *[{"a": random(3, 2), "b": random(5), "i": np.array(i)} for i in (0, 1, -1)],
    )


@pytest.mark.parametrize("join", ["axis = 0", "axis = -1", "axis = 1, new_axis = 1"])
def test_a_loop_builds_a_sequence(join):
    check(
        f"""g (int64 m, float[n, 3] x) => (float[] y, seq(float[]) s) {{
        none = SequenceEmpty()
        s = Loop(m, "", none) <body = b (int64 i, bool c, seq(float[]) so_far)
                => (bool d, seq(float[]) longer) {{
            d = Identity(c)
            scale = Cast<to = 1>(i)
            item = Mul(x, scale)
            longer = SequenceInsert(so_far, item)
        }}>
        y = ConcatFromSequence<{join}>(s)
    }}""",
        *[{"m": np.array(m), "x": random(n, 3)} for m, n in ((1, 2), (70, 5), (3, 1))],
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_uneven_parts_split_and_join(axis):
    x = random(6, 6, 6)
    ours = check(
        f"""g (float[a, b, c] x, int64[k] lengths, int64 step)
            => (seq(float[]) s, seq(float[]) chunks, seq(float[]) slices, float[] y) {{
        s = SplitToSequence<axis = {axis}>(x, lengths)
        chunks = SplitToSequence<axis = {axis}>(x, step)
        slices = SplitToSequence<axis = {axis}, keepdims = 0>(x)
        y = ConcatFromSequence<axis = {axis}>(s)
    }}""",
        {"x": x, "lengths": np.array([1, 3, 2]), "step": np.array(4)},
        {"x": x, "lengths": np.array([6]), "step": np.array(9)},
    )
    for lengths, step in ([1, 2], 1), ([-1, 7], 1), ([6], 0):
        with pytest.raises(RunError, match="SplitToSequence"):
            ours(x, np.array(lengths), np.array(step))


def test_joining_needs_elements_that_fit():
    text = "g (seq(float[a, b]) s) => (float[] y) { y = ConcatFromSequence<axis = 1>(s) }"
    ours = check(text, {"s": [random(2, 1), random(2, 0), random(2, 4)]})
    with pytest.raises(RunError, match="shapes differ"):
        ours([random(2, 1), random(3, 1)])
    with pytest.raises(RunError, match="is empty"):
        ours([])


def test_sequence_map_with_a_capture():
    ours = check(
        """g (seq(float[]) s, float k) => (seq(float[]) t, seq(int64[]) shapes) {
        t, shapes = SequenceMap(s) <body = b (float[] x) => (float[] y, int64[] shape) {
            y = Mul(x, k)
            shape = Shape(x)
        }>
    }""",
        {"s": MIXED, "k": random()},
    )
    assert ours([], random()) == ([], [])


def test_branches_give_sequences_of_different_lengths_and_optionals():
    check(
        """g (bool c, float[n] x) => (seq(float[]) s, optional(float[]) o, bool has) {
        s, o = If(c) <
            then_branch = a () => (seq(float[]) p, optional(float[]) q) {
                p = SequenceConstruct(x, x)
                q = Optional(x)
            },
            else_branch = b () => (seq(float[]) p, optional(float[]) q) {
                p = SequenceEmpty()
                q = Optional<type = float[]>()
            }>
        has = OptionalHasElement(o)
    }""",
        *[{"c": np.array(c), "x": random(3)} for c in (True, False)],
    )


def test_an_optional_input():
    ours = onnxite.compile(
        parse("""
    g (optional(float[n]) o) => (float[] y) { x = OptionalGetElement(o) y = Neg(x) }""")
    )
    assert ours.inputs[0].type == "optional(f32[?])"
    assert_matches(ours(random(3)), -random(3))
    with pytest.raises(RunError, match="optional is empty"):
        ours(None)


def test_sequences_of_strings():
    text = "g (seq(string[n]) s, string[k] x) => (seq(string[]) t) { t = SequenceInsert(s, x) }"
    got = onnxite.compile(parse(text))([np.array(["a", "bc"])], np.array(["d"]))
    assert [x.tolist() for x in got] == [["a", "bc"], ["d"]]


@pytest.mark.parametrize(
    "given", [random(2, 2), [random(2, 2)], [np.arange(3)], [None], [[[1.0], [1.0, 2.0]]]]
)
def test_a_sequence_input_is_checked(given):
    ours = onnxite.compile(parse("g (seq(float[n]) s) => (int64 y) { y = SequenceLength(s) }"))
    with pytest.raises(InputError, match=r"input 's': expected sequence\(f32"):
        ours(given)
