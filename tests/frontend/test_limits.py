"""Small models that would grow without bound, and long ones, compile in little memory and stack."""

import inspect
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from onnx import helper

import onnxite
from onnxite import RunError, ops
from onnxite.lowering import outlining
from onnxite.ops.elementwise.casting import bit_cast
from onnxite.ops.vision import windows
from support import assert_agrees, assert_matches, make_model, random
from support.texts import parsed

node = helper.make_node
ONE = helper.make_tensor("one", 1, [1], [1.0])
HUGE = 1 << 20


def chain(steps, count, first="t0"):
    """`steps(before, after)` gives the nodes of one link. The last link makes `y`."""
    names = [first, *[f"t{i}" for i in range(1, count)], "y"]
    return [n for before, after in pairwise(names) for n in steps(before, after)]


def doubled(a, b):
    return [node("Concat", [a, a], [b], axis=0)]


def doubled_with_its_negative(a, b):
    return [node("Neg", [a], [f"-{a}"]), node("Concat", [a, f"-{a}"], [b], axis=0)]


GROWING = {
    "filled": [node("ConstantOfShape", ["square"], ["y"], value=ONE)],
    "expanded": [node("Expand", ["t0", "square"], ["y"])],
    "tiled": [node("Tile", ["t0", "square"], ["y"])],
    "counted": [node("Range", ["zero", "far", "step"], ["y"])],
    "doubled": chain(doubled, 40),
    "doubled anew": chain(doubled_with_its_negative, 40),
    "packed": [
        node("Expand", ["x", "square"], ["left"]),
        node("Tile", ["pair", "tall"], ["right"]),
        node("MatMul", ["left", "right"], ["y"]),
    ],
}


@pytest.mark.parametrize("name", GROWING)
def test_a_huge_constant_is_left_to_run_time_and_refused_there(name):
    constants = {
        "t0": random(1, 1),
        "pair": random(2, 2),
        "square": [HUGE, HUGE],
        "tall": [HUGE // 2, HUGE // 2],
        "zero": 0,
        "far": HUGE * HUGE,
        "step": 1,
    }
    proto = make_model(GROWING[name], {"x": random(1, 1)}, ["y"], constants)
    tracemalloc.start()
    try:
        model = onnxite.compile(proto, max_memory=1 << 26)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 29
    with pytest.raises(RunError, match="out of memory"):
        model(random(1, 1))


def test_a_long_reduction_of_a_constant_is_folded_in_pieces():
    values = (np.arange(20_000_001) % 251).astype(np.int32)
    model = make_model([node("ReduceSum", ["c"], ["y"], keepdims=0)], {}, ["y"], {"c": values})
    assert_matches(onnxite.compile(model)(), values.sum(dtype=np.int32))


def test_squaring_a_shape_again_and_again():
    def step(a, b):
        return [node("Mul", [a, a], [f"{a}²"]), node("Add", [f"{a}²", "sum"], [b])]

    nodes = [node("Shape", ["x"], ["t0"]), node("ReduceSum", ["t0"], ["sum"]), *chain(step, 40)]
    x = random(2, 3, 1)
    want = np.array(x.shape)
    for _ in range(40):
        want = want * want + sum(x.shape)
    assert_matches(onnxite.compile(make_model(nodes, {"x": x}, ["y"], symbolic=["x"]))(x), want)


def test_the_size_of_a_tensor_whose_every_dimension_is_a_sum():
    x = random(*[1] * 18)
    nodes = [node("Shape", ["x"], ["s"]), node("Add", ["s", "one"], ["t"])]
    nodes += [node("ConstantOfShape", ["t"], ["c"]), node("Size", ["c"], ["y"])]
    assert_agrees(make_model(nodes, {"x": x}, ["y"], {"one": 1}, symbolic=["x"]), {"x": x})


def test_a_size_that_depends_on_many_others():
    def step(a, b):
        return [node("Add", [a, f"x{a}"], [b])]

    feeds = {"t0": random(1)} | {f"xt{i}": random(3 if i == 40 else 1, seed=i) for i in range(60)}
    model = make_model(chain(step, 60), feeds, ["y"], symbolic=feeds)
    assert_agrees(model, feeds)
    with pytest.raises(RunError, match=r"Add 't51'.*do not broadcast"):
        onnxite.compile(model).run(feeds | {"xt50": random(2)})


@pytest.mark.parametrize("rows", [55_109, 1 << 14])
def test_a_size_that_overflows_at_run_time(rows):
    nodes = [node("Shape", ["x"], ["t0"]), *chain(lambda a, b: [node("Mul", [a, a], [b])], 2)]
    nodes.append(node("ConstantOfShape", ["y"], ["filled"], value=ONE))
    model = onnxite.compile(make_model(nodes, {"x": random(1)}, ["filled"], symbolic=["x"]))
    with pytest.raises(RunError, match=r"ConstantOfShape 'filled'.*too large"):
        model(random(rows))
    assert_matches(model(random(2)), np.ones(16, np.float32))


@pytest.mark.parametrize("shape", [[1 << 32, 1 << 32], [1 << 31, 1 << 31], [1 << 47, 1 << 16]])
def test_a_product_of_sizes_that_overflows_at_run_time(shape):
    nodes = [node("ConstantOfShape", ["shape"], ["y"], value=ONE)]
    model = onnxite.compile(make_model(nodes, {"shape": np.array(shape)}, ["y"]))
    with pytest.raises(RunError, match="out of memory"):
        model(np.array(shape))
    assert_matches(model(np.array([2, 3])), np.ones((2, 3), np.float32))


def in_a_thread_with_little_stack(work, frames=500):
    """Half of Python's default limit, which leaves the other half to the caller."""

    def deep(levels):
        return deep(levels - 1) if levels else work()

    previous = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            start = lambda: deep(sys.getrecursionlimit() - len(inspect.stack(0)) - frames)
            return pool.submit(start).result()
    finally:
        threading.stack_size(previous)


@pytest.mark.parametrize("operator", ["Softsign", "Tanh", "Sin", "Softplus"])
@pytest.mark.parametrize("source", ["data", "shape"])
def test_a_deep_formula_needs_little_stack(operator, source):
    x = random(3, 5)
    nodes = [node("Shape", ["x"], ["shape"]), node("Identity", ["x"], ["data"])]
    nodes += [node("Cast", [source], ["t0"], to=1)]
    nodes += chain(lambda a, b: [node(operator, [a], [b])], 100)
    model = make_model(nodes, {"x": x}, ["y"], symbolic=["x"])
    in_a_thread_with_little_stack(lambda: assert_agrees(model, {"x": x}))


def test_a_deep_formula_of_bit_casts_in_a_chain_needs_little_stack():
    def attention_and_more(q, k, v):
        y = ops.matmul(ops.softmax(ops.matmul(q, k)), v)
        for _ in range(78):
            y = bit_cast(bit_cast(y + 1.5, to="int32"), to="float32")
        return y

    graph = onnxite.trace(attention_and_more, q="f32[1, s, 16]", k="f32[16, t]", v="f32[t, 16]")
    feeds = random(1, 9, 16), random(16, 7), np.ones((7, 16), np.float32)
    got = in_a_thread_with_little_stack(lambda: onnxite.compile(graph)(*feeds))
    assert_matches(got, np.full((1, 9, 16), 1 + 78 * 1.5, np.float32))


def test_the_deepest_nesting_needs_little_stack():
    body = "y0 = Neg(x)"
    for level in range(30):  # about the most that protobuf parses
        body = f"""y{level + 1} = If(c) <then_branch = a () => (float[n] y{level}) {{ {body} }},
            else_branch = b () => (float[n] z{level}) {{ z{level} = Abs(x) }}>"""
    model = parsed(f"g (bool c, float[n] x) => (float[n] y{level + 1}) {{ {body} }}")
    got = in_a_thread_with_little_stack(lambda: onnxite.compile(model)(True, random(3)))
    assert_matches(got, -random(3))


def test_loops_whose_open_shapes_multiply_are_refused():
    body = "o0 = Concat<axis = 0>(s0, s0)"
    for i in range(13):
        body = f"""k{i} = Constant<value = float[1] {{1}}>()
            w{i} = Loop(n, "", k{i}) <body = b (int64 i{i}, bool c{i}, float[a] s{i})
                => (bool d{i}, float[b] o{i}) {{ d{i} = Identity(c{i}) {body} }}>
            o{i + 1} = Concat<axis = 0>(w{i}, s{i + 1})"""
    with pytest.raises(onnxite.UnsupportedError, match="more than 64 times each"):
        onnxite.compile(parsed(f"g (int64 n, float[1] s13) => (float[b] o13) {{ {body} }}"))


def test_an_entry_in_parts_keeps_its_sizes_loops_branches_and_errors(monkeypatch):
    monkeypatch.setattr(outlining, "LONGEST_WHOLE", 0)
    monkeypatch.setattr(outlining, "_LONGEST_PART", 2)
    model = parsed("""g (float[n] x, float[m] z, int64 trips) => (float[k] y, float[t] sums) {
        go = Constant<value = bool {1}>()
        zero = Constant<value = float {0}>()
        first = Add(x, z)
        y, sums = Loop(trips, go, first) <body = b (int64 i, bool c, float[j] s)
                => (bool more, float[l] next, float total) {
            more = Identity(c)
            total = ReduceSum<keepdims = 0>(s)
            positive = Greater(total, zero)
            next = If(positive) <
                then_branch = p () => (float[u] a) { a = Neg(s) },
                else_branch = q () => (float[v] d) { e = Abs(s) d = Concat<axis = 0>(e, x) }>
        }>
    }""")
    feeds = [{"x": random(n), "z": random(1), "trips": np.array(n + 2)} for n in (1, 5)]
    assert_agrees(model, *feeds)
    with pytest.raises(RunError, match="do not broadcast"):
        onnxite.compile(model)(random(2), random(3), 1)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_division_is_defined_everywhere(dtype):
    least = np.iinfo(dtype).min
    a, b = (np.array(v * 7, dtype) for v in ([7, 0, least, least, -7], [0, 0, -1, 0, 2]))
    nodes = [node("Div", ["a", "b"], ["q"]), node("Mod", ["a", "b"], ["r"])]
    nodes.append(node("Mod", ["a", "b"], ["f"], fmod=1))
    arrays = {"a": a, "b": b}
    run = onnxite.compile(make_model(nodes, arrays, ["q", "r", "f"]))(a, b)
    folded = onnxite.compile(make_model(nodes, {}, ["q", "r", "f"], arrays))()
    wanted = [0, 0, least, 0, -3], [0, 0, 0, 0, 1], [0, 0, 0, 0, -1]
    for got, want in zip((*run, *folded), wanted * 2, strict=True):
        assert_matches(got, np.array(want * 7, dtype))


def sized(rank, size=2):
    return ",".join([str(size)] * rank)


@pytest.mark.parametrize(
    ("inputs", "formula"),
    [
        ("float[4] x, int64[1000000000] a", "Reshape(x, a)"),
        (f"float[{sized(24)}] x, int64[12] a", "ReduceSum(x, a)"),
        (f"float[{sized(24)}] x, int64[n] a", "ReduceSum(x, a)"),
        (f"float[{sized(24)}] x, float[{sized(23)}, 22] a", "GridSample(x, a)"),
        (f"float[{sized(24)}] x, float[{sized(24)}] a", "DeformConv(x, x, a)"),
        ("float[1, 1, 4] x, float[1, 1, k] a", "ConvTranspose<strides = [1000000000]>(x, a)"),
        (f"float[{sized(24, 3)}] x", f"ConvTranspose<strides = [{sized(22)}]>(x, x)"),
        ("float[2] x", f'Einsum<equation = "{sized(999, "i")}">({sized(999, "x")})'),
    ],
    ids=lambda text: text[:20],
)
def test_a_node_that_would_become_too_much_code_is_refused(inputs, formula):
    with pytest.raises(onnxite.UnsupportedError, match=r"'y'.*the limit is"):
        onnxite.compile(parsed(f"g ({inputs}) => (float[] y) {{ y = {formula} }}"))


def test_a_split_may_list_more_sizes_than_a_shape():
    x, names = random(300), [f"y{i}" for i in range(300)]
    nodes = [node("Split", ["x", "sizes"], names)]
    assert_agrees(make_model(nodes, {"x": x}, names[-2:], {"sizes": [1] * 300}), {"x": x})


@pytest.mark.parametrize(("name", "combine"), [("MaxPool", np.max), ("AveragePool", np.mean)])
def test_a_window_skips_its_endless_padding(name, combine):
    x = random(2, 3, 5, 4)
    nodes = [node(name, ["x"], ["y"], kernel_shape=[2**29, 1], auto_pad="SAME_UPPER")]
    got = onnxite.compile(make_model(nodes, {"x": x}, ["y"], symbolic=["x"]))(x)
    assert_matches(got, np.broadcast_to(combine(x, 2, keepdims=True), x.shape))


@pytest.mark.parametrize("symbolic", [[], ["x"]])
def test_windows_with_long_padding_keep_their_values_and_indices(symbolic, monkeypatch):
    monkeypatch.setattr(windows, "_SHORT_PADDING", 0)
    feed = {"x": random(2, 19, 150)}
    window = {"kernel_shape": [70], "pads": [60, 45], "strides": [3], "dilations": [2]}
    nodes = [node("MaxPool", ["x"], ["y", "at"], **window), node("LpPool", ["x"], ["z"], **window)]
    assert_agrees(make_model(nodes, feed, ["y", "at", "z"], symbolic=symbolic), feed)


def test_lrn_skips_the_channels_that_there_are_not():
    x = random(1, 3, 2, 2)
    nodes = [node("LRN", ["x"], ["y"], size=2**62, alpha=2.0**62, beta=1.0)]
    got = onnxite.compile(make_model(nodes, {"x": x}, ["y"], symbolic=["x"]))(x)
    assert_matches(got, x / (1 + (x * x).sum(1, keepdims=True)))


def test_a_slice_may_end_beyond_a_billion():
    text = """g (uint8[2000000000] x) => (uint8[] y) <int64[1] a = {0}, int64[1] b = {1500000000}>
        { y = Slice(x, a, b) }"""
    assert onnxite.compile(parsed(text)).outputs[0].shape == (1_500_000_000,)


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(
    ("operator", "sizes"), [("Expand", [2**40, 3]), ("Tile", [2**40, 1]), ("Pad", [2**40, 0, 0, 0])]
)
def test_a_huge_tensor_is_out_of_memory_though_only_its_sum_is_stored(operator, sizes, is_fed):
    feeds, sizes = {"x": random(1, 3)}, {"sizes": np.array(sizes)}
    feeds |= sizes if is_fed else {}
    nodes = [node(operator, ["x", "sizes"], ["huge"]), node("ReduceSum", ["huge"], ["y"])]
    model = onnxite.compile(make_model(nodes, feeds, ["y"], {} if is_fed else sizes))
    with pytest.raises(RunError, match=f"{operator} 'huge'.*out of memory"):
        model.run(feeds)


def test_a_tensor_that_is_never_stored_may_exceed_a_small_max_memory():
    feeds = {"x": np.ones(1, np.int64), "shape": np.array([2**20])}
    nodes = [node("Expand", [*feeds], ["long"]), node("ReduceSum", ["long"], ["y"])]
    model = onnxite.compile(make_model(nodes, feeds, ["y"]), max_memory=4096)
    assert model(**feeds) == 2**20
