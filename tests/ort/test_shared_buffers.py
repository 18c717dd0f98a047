"""An input and an output that are bound to one buffer, beside ONNX Runtime with that binding."""

import pickle

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnxite import ort as face

HEADER = '<ir_version: 11, opset_import: ["" : 24, "com.microsoft" : 1]>'


def content(text):
    return onnx.parser.parse_model(HEADER + text).SerializeToString()


GROUPED = content("""
    g (float[n, s, 64] q, float[n, s, 32] k, float[n, s, 32] v, int32[n] last,
       int32 total, float[n, 2, p, 16] past_k, float[n, 2, p, 16] past_v)
        => (float[] y, float[] present_k, float[] present_v)
    {
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 4,
            kv_num_heads = 2>(q, k, v, past_k, past_v, last, total)
    }""")


def noise(*shape, rng=np.random.default_rng(0)):
    return rng.standard_normal(shape).astype(np.float32)


def tokens(rows, lengths):
    widths = {"q": 64, "k": 32, "v": 32}
    return {name: noise(len(lengths), rows, n) for name, n in widths.items()} | {
        "last": np.array(lengths, np.int32) - 1,
        "total": np.array(max(lengths), np.int32),
    }


def step(session, feeds, buffers):
    """Gives `y`. Each of the `buffers` is a past and its present."""
    binding = session.io_binding()
    binding.bind_output("y")
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    for name, x in buffers.items():
        place = "cpu", 0, x.dtype.type, x.shape, x.ctypes.data
        binding.bind_input(name, *place)
        binding.bind_output(name.replace("past", "present"), *place)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def in_place(session):
    return [name for form in session._lending.values() if form for name in form.state]


def assert_follows(model, steps, buffers):
    """Gives our session, which has worked on `buffers`."""
    ours, theirs = face.InferenceSession(model), onnxruntime.InferenceSession(model)
    twins = {name: x.copy() for name, x in buffers.items()}
    for feeds in steps:
        assert_allclose(step(ours, feeds, buffers), step(theirs, feeds, twins), atol=2e-5)
        for name, x in buffers.items():
            assert_allclose(x, twins[name], atol=1e-6)
    return ours


def test_grouped_attention_leaves_the_rows_beyond_the_sequence():
    # They start one element into their memory, so they are not aligned for vectors.
    buffers = {
        name: noise(2 * 2 * 90 * 16 + 1)[1:].reshape(2, 2, 90, 16) for name in ("past_k", "past_v")
    }
    before = buffers["past_k"].copy()
    steps = [tokens(rows, [n, n]) for rows, n in [(70, 70), (1, 71), (1, 72), (1, 9)]]
    session = assert_follows(GROUPED, steps, buffers)
    assert in_place(session) == ["past_k", "past_v"]
    assert_array_equal(buffers["past_k"][:, :, 72:], before[:, :, 72:])

    feeds, twins = tokens(1, [10, 30]), {name: x.copy() for name, x in buffers.items()}
    want = step(onnxruntime.InferenceSession(GROUPED), feeds, twins)
    assert_allclose(step(session, feeds, buffers), want, atol=2e-5)
    twins["past_k"][0, :, 10:30] = 0  # we clear a shorter entry as far as the longest
    assert_array_equal(buffers["past_k"], twins["past_k"])


def test_a_full_buffer_is_an_error_that_leaves_the_session_usable():
    session = face.InferenceSession(GROUPED)
    buffers = {name: noise(1, 2, 4, 16) for name in ("past_k", "past_v")}
    feeds = tokens(4, [4])
    want, full = step(session, feeds, buffers), buffers["past_k"].copy()
    with pytest.raises(face.InvalidArgument, match=r"\[1, 2, 5, 16\], but its array is"):
        step(session, tokens(1, [5]), buffers)
    assert_array_equal(buffers["past_k"], full)
    assert_array_equal(step(pickle.loads(pickle.dumps(session)), feeds, buffers), want)


@pytest.mark.parametrize(
    "write",
    [
        "present = TensorScatter(past, new, at)",
        """first = Unsqueeze(at, one)  places = Pad(first, before)  row = Squeeze(new, one)
        present = ScatterND(past, places, row)""",
    ],
    ids=["TensorScatter", "ScatterND"],
)
def test_a_scatter_is_made_in_place_beside_a_pair_that_is_copied(write):
    model = content(f"""
    g (float[1, 1, 8] new, int64[1] at, float[1, p, 8] past, float[8] past_sum)
        => (float[] y, float[] present, float[] present_sum)
    <int64[1] one = {{1}}, int64[4] before = {{0, 1, 0, 0}}>
    {{ {write}  y = Add(present, past_sum)  present_sum = Einsum<equation = "abc->c">(y) }}""")
    steps = [{"new": noise(1, 1, 8), "at": np.array([n])} for n in (0, 4, 4)]
    buffers = {"past": noise(1, 5, 8).round(), "past_sum": noise(8).round()}
    steps = [feeds | {"new": feeds["new"].round()} for feeds in steps]  # so that sums are exact
    assert in_place(assert_follows(model, steps, buffers)) == ["past"]


def test_a_buffer_that_another_input_reads_is_written_only_after_the_run():
    model = content("""
    g (float[1, 1, 8] new, int64[1] at, float[1, 3, 8] past, float[8] other)
        => (float[] y, float[] present)
    { present = TensorScatter(past, new, at)  y = Sub(present, other) }""")
    past, new = noise(1, 3, 8), noise(1, 1, 8)
    old, feeds = past[0, 1].copy(), {"new": new, "at": np.array([1]), "other": past[0, 1]}
    y = step(face.InferenceSession(model), feeds, {"past": past})
    assert_array_equal(past[:, 1:2], new)
    assert_array_equal(y, past - old)
