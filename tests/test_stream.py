"""Streams, against a loop that feeds ONNX Runtime its own outputs."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import onnxite
from onnxite.api import compile_with
from onnxite.runtime.pairs import state_pairs

HEADER = '<ir_version: 11, opset_import: ["" : 24, "com.microsoft" : 1]>'


def parsed(text):
    return onnx.parser.parse_model(HEADER + text)


def attention(element="float", width=24):
    """Four heads share two, as Optimum spells it. Both operands of the scores are scaled."""
    heads = lambda rows: f"{element}[n, 2, {rows}, {width}]"
    return parsed(f"""
    g ({element}[n, 4, s, {width}] q, {heads("s")} k, {heads("s")} v,
       {heads("p")} past_k, {heads("p")} past_v)
        => ({element}[] y, {element}[] present_k, {element}[] present_v)
    <int64[1] two = {{2}}, int64[5] twice = {{1, 1, 2, 1, 1}}, float half = {{0.5}},
     int64[4] four = {{0, 4, -1, {width}}}>
    {{
        present_k = Concat<axis = -2>(past_k, k)
        present_v = Concat<axis = -2>(past_v, v)
        k5 = Unsqueeze(present_k, two)  k6 = Expand(k5, twice)  keys = Reshape(k6, four)
        v5 = Unsqueeze(present_v, two)  v6 = Expand(v5, twice)  values = Reshape(v6, four)
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)
        scale = CastLike(half, q)  a = Mul(q, scale)  b = Mul(turned, scale)
        scores = MatMul(a, b)  weights = Softmax(scores)  y = MatMul(weights, values)
    }}""")


GROUPED = parsed("""
    g (float[n, s, 64] q, float[n, s, 32] k, float[n, s, 32] v, int32[n] last, int32 total,
       float[n, 2, p, 16] past_k, float[n, 2, p, 16] past_v)
        => (float[] y, float[] present_k, float[] present_v)
    {
        y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads = 4,
            kv_num_heads = 2>(q, k, v, past_k, past_v, last, total)
    }""")

RECURRENT = parsed("""
    g (float[n, 3] x, float[?, 3] state) => (float[] y, float[] stateN)
    { sum = Add(x, state)  stateN = Tanh(sum)  y = Mul(state, x) }""")


def noise(*shape, dtype=np.float32, rng=np.random.default_rng(0)):
    return rng.standard_normal(shape).astype(dtype)


def heads(rows, batch=1, dtype=np.float32, width=24):
    counts = {"q": 4, "k": 2, "v": 2}
    return {name: noise(batch, n, rows, width, dtype=dtype) for name, n in counts.items()}


def grouped(rows, lengths):
    widths = {"q": 64, "k": 32, "v": 32}
    return {name: noise(len(lengths), rows, n) for name, n in widths.items()} | {
        "last": np.array(lengths, np.int32) - 1,
        "total": np.array(max(lengths), np.int32),
    }


def assert_follows(proto, model, steps, start, tolerance=2e-5, *, is_given=False):
    """Gives the stream. `start` is the state before the first step."""
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    stream, state, names = model.stream(), start, [x.name for x in session.get_outputs()]
    for number, feeds in enumerate(steps):
        want = dict(zip(names, session.run(None, feeds | state), strict=True))
        got = stream.run(feeds | (start if is_given and not number else {}))
        state = {past: want.pop(present) for past, present in model.state.items()}
        assert got.keys() == want.keys()
        for name, x in (got | dict(stream.state)).items():
            assert_allclose(x, (want | state)[name], tolerance, tolerance, strict=True)
    return stream


def empty(batch=1, width=24, dtype=np.float32):
    return {name: np.zeros((batch, 2, 0, width), dtype) for name in ("past_k", "past_v")}


def stored(model):
    """Each state's type, and the rank of its memory: 6 where attention reads it unpacked."""
    return {(x.element, len(x.layout)) for x in model._program.plan.states}


@pytest.fixture(scope="module")
def decoder():
    return onnxite.compile(attention(), state=True)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_cache_grows_across_blocks_and_reallocations(decoder, batch):
    steps = [heads(rows, batch) for rows in (5, 1, 1, 250, 1, 255, 1, 1, 700, 1, 2)]
    assert stored(decoder) == {("float32", 6)}
    assert assert_follows(attention(), decoder, steps, empty(batch)).length == 1218


def test_a_long_cache_gives_the_same_bits_on_any_number_of_threads():
    first = heads(1) | {name: noise(1, 2, 5000, 24) for name in empty()}
    models = [onnxite.compile(attention(), state=True, threads=n) for n in (1, 2, 5)]
    one, *others = [model.stream().run(first)["y"] for model in models]
    assert all(np.array_equal(one, other) for other in others)


@pytest.mark.parametrize(
    ("element", "dtype", "precision"),
    [("float", np.float32, "f16"), ("float16", np.float16, "f32")],
)
def test_a_cache_in_sixteen_bits(element, dtype, precision):
    proto = attention(element, 80)
    model = compile_with(proto, state=True, state_precision=precision, checked=True)
    steps = [heads(rows, 2, dtype, 80) for rows in (70, 1, 500, 1)]
    assert_follows(proto, model, steps, empty(2, 80, dtype), 8e-3)
    assert stored(model) == {("float16", 6)}


def test_grouped_attention_fills_each_entry_to_its_own_length():
    model = compile_with(GROUPED, state=True, checked=True)
    steps = [grouped(9, [9, 9]), grouped(1, [10, 5]), grouped(1, [11, 6]), grouped(1, [3, 12])]
    assert_follows(GROUPED, model, steps, empty(2, 16))
    assert_follows(GROUPED, model, [grouped(600, [600]), grouped(1, [601])], empty(1, 16))
    assert stored(model) == {("float32", 6)}


@pytest.mark.parametrize(
    "write",
    [
        "present = TensorScatter(past, new, at)",
        'present = TensorScatter<mode = "circular">(past, new, at)',
        """rows = Transpose<perm = [2, 1, 0, 3]>(past)  fresh = Transpose<perm = [2, 1, 0, 3]>(new)
        places = Unsqueeze(at, one)  written = ScatterND(rows, places, fresh)
        present = Transpose<perm = [2, 1, 0, 3]>(written)""",
    ],
    ids=["linear", "circular", "ScatterND"],
)
def test_a_cache_of_fixed_size_is_overwritten_in_place(write):
    proto = parsed(f"""
    g (float[1, 2, s, 16] q, float[1, 2, 1, 16] new, int64[1] at, float[1, 2, 70, 16] past)
        => (float[] y, float[] present) <int64[1] one = {{1}}>
    {{ {write}  values = Tanh(present)  y = Attention(q, present, values) }}""")
    model = compile_with(proto, state=True, checked=True)
    places = [0, 69, 3, 3, *[75] * ("circular" in write)]
    steps = [
        {"q": noise(1, 2, 2, 16), "new": noise(1, 2, 1, 16), "at": np.array([n])} for n in places
    ]
    assert_follows(proto, model, steps, {"past": np.zeros((1, 2, 70, 16), np.float32)})
    assert stored(model) == {("float32", 6)}


def test_what_is_read_before_it_is_overwritten_keeps_its_old_value():
    proto = parsed("""
    g (float[1, 1, 8] new, int64[1] at, float[1, 4, 8] past) => (float[] y, float[] present)
    { old = Neg(past)  present = TensorScatter(past, new, at)  y = Add(old, present) }""")
    steps = [{"new": noise(1, 1, 8), "at": np.array([n])} for n in (1, 1, 2)]
    start = {"past": np.zeros((1, 4, 8), np.float32)}
    assert_follows(proto, onnxite.compile(proto, state=True), steps, start)


def test_rows_are_appended_along_any_axis_and_the_old_ones_still_read():
    proto = parsed("""
    g (float[n, 3, s] a, float[n, 3, t] b, float[n, 3, p] past) => (float[] y, float[] present)
    { present = Concat<axis = 2>(past, a, b)  old = ReduceSum(past)  y = Sub(present, old) }""")
    model = compile_with(proto, state=True, checked=True)
    steps = [{"a": noise(2, 3, s), "b": noise(2, 3, t)} for s, t in [(1, 2), (0, 40), (17, 0)]]
    stream = assert_follows(proto, model, steps, {"past": noise(2, 3, 4)}, is_given=True)
    assert stream.length == 64


def test_a_recurrent_state_starts_as_zeros_of_the_batch_size():
    model = onnxite.compile(RECURRENT, state=True, shapes={"state": ("n", 3)})
    steps = [{"x": noise(4, 3)} for _ in range(3)]
    stream = assert_follows(RECURRENT, model, steps, {"state": np.zeros((4, 3), np.float32)})
    stream.reset()
    assert_array_equal(stream.run({"x": noise(2, 3)})["y"], np.zeros((2, 3)))


def test_states_may_pass_their_values_to_one_another():
    proto = parsed("""
    g (float[2] x, float[2] a, float[2] b) => (float[] y, float[] next_a, float[] next_b)
    { next_b = Identity(a)  next_a = Add(x, b)  y = Identity(b) }""")
    start = {"a": noise(2), "b": noise(2)}
    steps = [{"x": noise(2)} for _ in range(4)]
    assert_follows(proto, onnxite.compile(proto, state=True), steps, start, is_given=True)


def test_a_window_slides():
    proto = parsed("""
    g (float[1, s] x, float[1, p] past) => (float[] y, float[] present)
    <int64[1] first = {-5}, int64[1] end = {1000}, int64[1] one = {1}>
    { y = Concat<axis = 1>(past, x)  present = Slice(y, first, end, one) }""")
    steps = [{"x": noise(1, n)} for n in (2, 2, 4, 1)]
    start = {"past": np.zeros((1, 0), np.float32)}
    assert_follows(proto, onnxite.compile(proto, state=True), steps, start)


MERGED = parsed("""
    g (bool again, float[n, 2, s, 16] x, float[n, 2, e, 16] heard,
       float[n, 2, p, 16] past_own, float[n, 2, h, 16] past_heard)
        => (float[] logits, float[] present_own, float[] present_heard)
    {
        logits, present_own, present_heard = If(again) <
            then_branch = later () => (float[] z, float[] own, float[] none) {
                own = Concat<axis = 2>(past_own, x)
                none = Constant<value = float[0, 2, 1, 16] {}>()
                t = Tanh(own)  a = Attention(x, own, t)
                u = Tanh(past_heard)  y = Attention(a, past_heard, u)  z = LpNormalization(y)
            },
            else_branch = first () => (float[] z1, float[] own1, float[] made) {
                own1 = Identity(x)  made = Neg(heard)
                t1 = Tanh(own1)  a1 = Attention(x, own1, t1)
                u1 = Tanh(made)  y1 = Attention(a1, made, u1)  z1 = LpNormalization(y1)
            }>
    }""")


def test_a_merged_decoder_keeps_the_encoders_cache():
    model = compile_with(MERGED, state=True, checked=True, last_rows=("logits",))
    session = onnxruntime.InferenceSession(MERGED.SerializeToString())
    stream, heard = model.stream(), noise(1, 2, 30, 16)
    state = dict.fromkeys(model.state, np.zeros((1, 2, 0, 16), np.float32))
    for again, rows in [(False, 3), (True, 1), (True, 2), (False, 4), (True, 1)]:
        feeds = {"again": np.array(again), "x": noise(1, 2, rows, 16), "heard": heard}
        logits, own, made = session.run(None, feeds | state)
        state = {"past_own": own, "past_heard": state["past_heard"] if again else made}
        assert_allclose(stream.run(feeds)["logits"], logits[:, :, -1:], atol=1e-5)
    assert stored(model) == {("float32", 6)}
    stream.truncate(2)
    assert_allclose(stream.state["past_own"], own[:, :, :2])
    assert_allclose(stream.state["past_heard"], -heard)


@pytest.mark.parametrize(
    "otherwise",
    ["Constant<value = float[0, 8] {}>()", "Gather(past, order)", "Neg(x)"],
    ids=["emptied", "from the past", "renewed"],
)
def test_a_branch_appends_or_starts_over(otherwise):
    proto = parsed(f"""
    g (bool more, float[s, 8] x, int64[m] order, float[p, 8] past) => (float[] present)
    {{
        present = If(more) <
            then_branch = t () => (float[] longer) {{ longer = Concat<axis = 0>(past, x) }},
            else_branch = e () => (float[] other) {{ other = {otherwise} }}>
    }}""")
    order = np.array([2, 1, 0] * 9)
    steps = [{"more": np.array(m), "x": noise(3, 8), "order": order} for m in [True, False] * 2]
    start = {"past": np.zeros((0, 8), np.float32)}
    assert_follows(proto, onnxite.compile(proto, state=True), steps, start)


def test_a_cache_that_is_only_read_may_be_paired_with_itself():
    proto = parsed("""
    g (float[1, 2, s, 16] q, float[1, 2, e, 16] k, float[1, 2, e, 16] v) => (float[] y)
    { y = Attention(q, k, v) }""")
    model = onnxite.compile(proto, outputs=["y", "k", "v"], state={"k": "k", "v": "v"})
    heard = {"k": noise(1, 2, 90, 16), "v": noise(1, 2, 90, 16)}
    stream, feeds = model.stream(), {"q": noise(1, 2, 1, 16)}
    stream.run(heard | {"q": noise(1, 2, 3, 16)})
    (want,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds | heard)
    assert_allclose(stream.run(feeds)["y"], want, atol=1e-5)
    assert stored(model) == {("float32", 6)}


def test_a_state_starts_as_its_default():
    proto = parsed("""
    g (float[2] x, float[2] h) => (float[] hn) <float[2] h = {3, 4}> { hn = Mul(h, x) }""")
    stream = onnxite.compile(proto, state=True).stream()
    for _ in range(2):
        stream.run({"x": [1, 2]})
    assert stream.state["h"].tolist() == [3, 16]


def test_states_of_unequal_lengths_are_not_cut_back():
    proto = parsed("""
    g (float[1] x, float[p] a, float[q] b) => (float[] new_a, float[] new_b)
    { new_a = Concat<axis = 0>(a, x)  new_b = Concat<axis = 0>(b, x, x) }""")
    stream = onnxite.compile(proto, state=True).stream()
    for x in (1, 2):
        stream.run({"x": [x]})
    stream.truncate(stream.length)
    with pytest.raises(onnxite.InputError, match="'b' is not one that only grows with"):
        stream.truncate(1)
    assert stream.state["b"].tolist() == [1, 1, 2, 2]


def test_a_recognisers_caches_by_their_usual_names():
    """A count, a running mean, a window of keys and a convolution's left context."""
    proto = parsed("""
    g (float[n, 4, 8] x, int64[1, n] cached_len, float[n, 1, 8] cached_avg,
       float[6, n, 8] cached_key, float[n, 8, 2] cache_last_time, float[8, 1, 3] w)
        => (float[] y, int64[] new_cached_len, float[] new_cached_avg, float[] new_cached_key,
            float[] cache_last_time_next)
    <int64[1] four = {4}, int64[1] end = {99}, int64[1] zero = {0}, int64[1] one = {1},
     int64[1] two = {2}, int64[3] column = {-1, 1, 1}>
    {
        new_cached_len = Add(cached_len, four)
        counts = Reshape(new_cached_len, column)  count = Cast<to = 1>(counts)
        apart = Sub(x, cached_avg)  sum = ReduceSum(apart, one)  step = Div(sum, count)
        new_cached_avg = Add(cached_avg, step)
        frames = Transpose<perm = [1, 0, 2]>(apart)  keys = Concat<axis = 0>(cached_key, frames)
        new_cached_key = Slice(keys, four, end, zero)
        turned = Transpose<perm = [1, 2, 0]>(keys)  scores = MatMul(x, turned)
        weights = Softmax(scores)  values = Transpose<perm = [1, 0, 2]>(keys)
        heard = MatMul(weights, values)  channels = Transpose<perm = [0, 2, 1]>(heard)
        padded = Concat<axis = 2>(cache_last_time, channels)
        cache_last_time_next = Slice(padded, four, end, two)
        y = Conv<group = 8>(padded, w)
    }""")
    shapes = {"cached_avg": (3, 1, 8), "cached_key": (6, 3, 8), "cache_last_time": (3, 8, 2)}
    start = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    start["cached_len"] = np.zeros((1, 3), np.int64)
    steps = [{"x": noise(3, 4, 8), "w": noise(8, 1, 3)} for _ in range(4)]
    assert_follows(proto, onnxite.compile(proto, state=True), steps, start)


def test_cutting_back_and_copying(decoder):
    first, second, third = heads(600), heads(30), heads(2)
    stream, fresh = decoder.stream(), decoder.stream()
    stream.run(first)
    twins = [stream.copy(), copy.copy(stream), copy.deepcopy(stream)]
    stream.run(second)
    stream.truncate(600)
    fresh.run(first)
    want = fresh.run(third)["y"]
    for other in (stream, *twins):
        assert_array_equal(other.run(third)["y"], want)
        assert other.length == 602
    with pytest.raises(onnxite.InputError, match="has 602 rows, and cannot be cut to 603"):
        stream.truncate(603)


def test_a_stream_that_also_has_a_recurrent_state_is_not_cut_back():
    proto = parsed("""
    g (float[1, 2] x, float[p, 2] past, float[1, 2] h) => (float[] present, float[] hn)
    { present = Concat<axis = 0>(past, x)  hn = Add(h, x) }""")
    stream = onnxite.compile(proto, state=True).stream()
    for _ in range(2):
        stream.run({"x": [[1, 2]]})
    with pytest.raises(onnxite.InputError, match="'h' is not one that only grows"):
        stream.truncate(1)
    stream.truncate(0)
    stream.run({"x": [[1, 2]]})
    assert stream.state["h"].tolist() == [[1, 2]]


def test_a_failed_run_leaves_the_state_as_it_was():
    proto = parsed("""
    g (float[s] x, int64 i, float[p] past, float[1] h) => (float[] y, float[] present, float[] hn)
    { present = Concat<axis = 0>(past, x)  hn = Exp(h)  y = Gather(present, i) }""")
    stream = onnxite.compile(proto, state=True, max_memory=1 << 20).stream()
    stream.run({"x": [1, 2], "i": 0})
    for feeds in [{"x": [3], "i": 9}, {"x": [3], "i": 9, "past": [7]}, {"x": [0] * 2**19, "i": 0}]:
        with pytest.raises(onnxite.RunError, match=r"out of (range|memory)"):
            stream.run(feeds)
        assert {name: x.tolist() for name, x in stream.state.items()} == {"past": [1, 2], "h": [1]}


def test_sizes_that_differ_under_one_name_take_other_code():
    proto = parsed("""
    g (float[rows, 2] x, float[rows, 2] past) => (float[] y, float[] present)
    { present = Concat<axis = 0>(past, x)  y = Neg(present) }""")
    steps = [{"x": noise(n, 2)} for n in (2, 2, 1, 3)]
    start = {"past": np.zeros((0, 2), np.float32)}
    assert_follows(proto, onnxite.compile(proto, state=True), steps, start)


def test_streams_of_one_model_run_at_once(decoder):
    talks = [[heads(rows) for rows in (40, 1, 1, 300, 1)] for _ in range(4)]

    def last_output(steps):
        stream = decoder.stream()
        return [stream.run(feeds)["y"] for feeds in steps][-1]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(last_output, talks))
    assert_array_equal(together, [last_output(steps) for steps in talks])


def test_artifacts_and_pickles_keep_the_pairs_and_plain_runs_still_work(decoder, tmp_path):
    decoder.save(tmp_path / "model.oxt")
    feeds = heads(3) | {name: noise(1, 2, 520, 24) for name in empty()}
    want = onnxite.compile(attention()).run(feeds)
    for model in (onnxite.load(tmp_path / "model.oxt"), pickle.loads(pickle.dumps(decoder))):
        assert model.state == {"past_k": "present_k", "past_v": "present_v"}
        assert_allclose(model.stream().run(feeds)["y"], want["y"], atol=1e-5)
        for name, x in model.run(feeds).items():
            assert_allclose(x, want[name], atol=1e-5)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"x": "z"}, "names the output 'z'; the outputs are"),
        ({"z": "y"}, "names the input 'z'; the inputs are"),
        ({"x": "y", "i": "y"}, "more than one input"),
        ({"i": "y"}, r"y: f32\[2\] cannot be the next value of the input i: i64\[2\]"),
        (True, "name the pairs"),
        (["x"], "state must be True, or map"),
    ],
)
def test_pairs_that_cannot_be_are_refused(state, message):
    proto = parsed("g (float[2] x, int64[2] i) => (float[] y) { y = Gather(x, i) }")
    with pytest.raises(onnxite.InputError, match=message):
        onnxite.compile(proto, state=state)


def test_the_usual_names():
    pairs = {
        "past_key_values.0.key": "present.0.key",
        "past_value_cross_1": "present_value_cross_1",
        "h0": "hn",
        "processed_lens": "new_processed_lens",
        "cache_last_channel": "cache_last_channel_next",
        "cache_last_channel_len": "cache_last_channel_next_len",
        "conv_cache_in": "conv_cache_out",
        "in_state": "out_state",
    }
    assert state_pairs(True, ["audio_in", *pairs], ["audio_out", *pairs.values()]) == pairs


def test_a_model_without_state_has_no_stream():
    with pytest.raises(onnxite.InputError, match="no state"):
        onnxite.compile(RECURRENT).stream()
