"""If, Loop and Scan, and ranks that depend on the path."""

import numpy as np
import onnx.parser
import pytest

import onnxite
from onnxite import graph
from onnxite.errors import RunError, ShapeError
from onnxite.graph import nodes
from support import assert_agrees, assert_matches, compiled, graph_of, random


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')


def count(model, kind):
    return sum(isinstance(node, kind) for node in graph_of(model).body.walk())


YES, NO = np.array(True), np.array(False)


def test_cond_joins_shapes_and_keeps_its_inputs():
    def f(c, x):
        return graph.cond(c[()], lambda: [graph.concat([x, x], 0), x], lambda: [x + 1, x])

    model, x = compiled(f, c="bool[]", x="f32[n, 3]"), random(2, 3)
    for c, want in (YES, np.concatenate([x, x])), (NO, x + 1), (YES, np.concatenate([x, x])):
        got, same = model(c, x)
        assert_matches(got, want)
        assert_matches(same, x)


def test_loop_states_may_trade_places():
    def f(n, a, b):
        body = lambda _, states: (True, [states[1], states[0] + states[1]], [states[0]])
        finals, stacks = graph.loop(body, [a, b], limit=n[()])
        return *finals, *stacks

    model = compiled(f, n="i64[]", a="i64[]", b="i64[]")
    a, b, all_of_them = model(np.array(7), np.array(0), np.array(1))
    assert (a, b, all_of_them.tolist()) == (13, 21, [0, 1, 1, 2, 3, 5, 8])
    assert model(np.array(-2), np.array(0), np.array(1))[2].shape == (0,)


def test_loop_with_captures_a_condition_and_a_state_that_grows():
    model = parse("""
    g (int64 m, bool go, float[n, 3] x, float[3, 3] w) => (float[] y, float[] all, float[] sums) {
        doubled = Add(w, w)
        y, all, sums = Loop(m, go, x, x) <body = b (int64 i, bool c, float[] s, float[] seen)
                => (bool more, float[] next, float[] longer, float[] sum) {
            product = MatMul(s, doubled)
            next = Tanh(product)
            longer = Concat<axis = 0>(seen, next)
            sum = ReduceSum<keepdims = 0>(seen)
            stop = Constant<value = int64 {40}>()
            more = Less(i, stop)
        }>
    }""")
    feed = lambda m, go, n: {"m": np.array(m), "go": go, "x": random(n, 3), "w": random(3, 3) / 4}
    assert_agrees(model, feed(3, YES, 2), feed(99, YES, 5), feed(1, YES, 1), atol=1e-4)
    ours = onnxite.compile(model)
    for given in feed(0, YES, 2), feed(5, NO, 2):
        y, _, sums = ours.run(given).values()
        assert_matches(y, given["x"])
        assert sums.shape == (0,)


def test_nested_loops_and_branches():
    model = parse("""
    g (int64 m, float[n] x) => (float[] y, float[] trail) {
        y, trail = Loop(m, "", x) <body = outer (int64 i, bool c, float[] s)
                => (bool c1, float[] t, float[] copy) {
            c1 = Identity(c)
            copy = Identity(s)
            t = Loop(i, "", s) <body = inner (int64 j, bool d, float[] u) => (bool d1, float[] v) {
                d1 = Identity(d)
                two = Constant<value = int64 {2}>()
                rest = Mod(j, two)
                odd = Cast<to = 9>(rest)
                v = If(odd) <then_branch = a () => (float[] p) { p = Add(u, x) },
                             else_branch = b () => (float[] q) { q = Sub(s, u) }>
            }>
        }>
    }""")
    assert_agrees(
        model, *[{"m": np.array(m), "x": random(n)} for m, n in ((5, 3), (1, 9), (6, 33))]
    )


def test_a_state_may_change_its_rank():
    model = parse("""
    g (int64 m, float[n, 2] x) => (float[] y) {
        zero = Constant<value = float {0}>()
        y = Loop(m, "", zero) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
            d = Identity(c)
            t = Add(s, x)
        }>
    }""")
    ours, x = onnxite.compile(model), random(3, 2)
    assert_matches(ours(np.array(3), x), 3 * x)
    assert_matches(ours(np.array(0), x), np.float32(0))


def test_a_scan_output_must_keep_its_shape():
    model = parse("""
    g (int64 m) => (int64[] y) {
        y = Loop(m, "") <body = b (int64[1] i, bool c) => (bool d, float[] t) {
            d = Identity(c)
            t = ConstantOfShape(i)
        }>
    }""")
    ours = onnxite.compile(model)
    assert ours(np.array(1)).shape == (1, 0)
    with pytest.raises(RunError, match=r"Loop 'y'.*changes its shape"):
        ours(np.array(2))


SCAN_BODY = """body = b (float[] s, float[] u, float[] v) => (float[] t, float[] p, float[] q) {
    p = Mul(u, v)
    t = Add(s, p)
    q = Identity(t)
}"""


def test_scan_axes_and_directions():
    model = parse(f"""
    g (float[k] s0, float[n, k] a, float[k, n] b) => (float[] last, float[] y, float[] z) {{
        last, y, z = Scan(s0, a, b) <num_scan_inputs = 2, scan_input_axes = [0, -1],
            scan_input_directions = [1, 0], scan_output_axes = [-1, 0],
            scan_output_directions = [0, 1], {SCAN_BODY}>
    }}""")
    feed = lambda n, k: {"s0": random(k), "a": random(n, k), "b": random(k, n, seed=1)}
    assert_agrees(model, feed(4, 3), feed(1, 17))
    last, y, z = onnxite.compile(model).run(feed(0, 3)).values()
    assert_matches(last, random(3))
    assert (y.shape, z.shape) == ((3, 0), (0, 3))


def test_scan_8_has_batches_with_lengths():
    text = f"""
    g (int64[m] lens, float[m, 2] s0, float[m, n, 2] a, float[m, n, 2] b)
            => (float[] last, float[] y, float[] z) {{
        last, y, z = Scan(lens, s0, a, b) <num_scan_inputs = 2, directions = [0, 1], {SCAN_BODY}>
    }}"""
    model = parse(
        text.replace("float[] ", "float[2] ").replace(
            "(float[2] last, float[2] y, float[2] z)", "(float[] last, float[] y, float[] z)"
        ),
        8,
    )
    feed = {"s0": random(3, 2), "a": random(3, 4, 2), "b": random(3, 4, 2, seed=1)}
    assert_agrees(model, feed | {"lens": np.array([4, 1, 3])})
    with pytest.raises(RunError, match="length is out of range"):
        onnxite.compile(model).run(feed | {"lens": np.array([4, 5, 3])})


SQUEEZE_IF_ONE = """
    axis = Constant<value = int64[1] {1}>()
    size = Shape<start = 1, end = 2>(x)
    is_one = Equal(size, axis)
    v = If(is_one) <then_branch = a () => (float[] p) { p = Squeeze(x, axis) },
                    else_branch = b () => (float[] q) { q = Identity(x) }>
"""


def test_branches_may_differ_in_rank():
    model = parse(f"""
    g (float[n, k, 4] x, float[4] w) => (float[] v, float[] y, float[] total) {{
        {SQUEEZE_IF_ONE}
        shape = Shape(v)
        other = Neg(w)
        ones = ConstantOfShape<value = float[1] {{1}}>(shape)
        sum = Add(v, ones)
        y = Mul(sum, other)
        total = ReduceSum<keepdims = 0>(y)
    }}""")
    assert_agrees(model, *[{"x": random(3, k, 4), "w": random(4)} for k in (1, 2, 1)])
    assert [info.shape for info in onnxite.compile(model).outputs] == [None, None, ()]


def test_paths_rejoin_once_their_ranks_agree():
    model = parse(f"""
    g (float[n, k, 4] x) => (float[] y) {{
        {SQUEEZE_IF_ONE}
        flat = Flatten(v)
        y = Erf(flat)
    }}""")
    origins = [origin for node in graph_of(model).body.walk() for origin in node.origins]
    assert sum(origin.startswith("Erf") for origin in origins) == 1
    assert_agrees(model, {"x": random(3, 1, 4)}, {"x": random(2, 5, 4)})


def test_a_path_that_cannot_be_typed_fails_only_when_taken():
    model = parse(f"""
    g (float[n, k, 4] x, float[4, 5] w) => (float[] y) {{
        {SQUEEZE_IF_ONE}
        t = Transpose<perm = [1, 0]>(v)
        y = Gemm<transA = 1>(t, w)
    }}""")
    ours, w = onnxite.compile(model), random(4, 5)
    assert ours.outputs[0].shape == ("n", 5)
    assert_matches(ours(random(3, 1, 4), w), random(3, 1, 4)[:, 0] @ w)
    with pytest.raises(RunError, match="Transpose 't'"):
        ours(random(3, 2, 4), w)


def test_no_path_that_can_be_typed_is_a_compile_error():
    text = f"g (float[n, k, 4] x, float[5] w) => (float[] y) {{ {SQUEEZE_IF_ONE} y = Add(v, w) }}"
    with pytest.raises(ShapeError, match=r"Add 'y'.*do not broadcast"):
        onnxite.compile(parse(text))


def test_squeeze_without_axes_takes_any_sizes_from_one_compile():
    model = parse("g (float[a, 1, b, 3, c] x) => (float[] y) { v = Squeeze(x) y = Softmax(v) }")
    sizes = [(a, 1, b, 3, c) for a in (1, 2) for b in (1, 4) for c in (1, 5)]
    assert_agrees(model, *[{"x": random(*shape)} for shape in sizes])
    assert not any(getattr(n, "kind", "") == "assumption" for n in graph_of(model).body.walk())


def test_squeeze_of_a_size_that_depends_on_data():
    model = parse("""
    g (float[n] x) => (float[] y) { at = NonZero(x) v = Squeeze(at) y = Gather(x, v) }""")
    assert_agrees(model, *[{"x": np.float32(x)} for x in ([0, 2, 0], [1, 0, 3], [0, 0])])


def test_many_open_ranks_do_not_multiply_without_end():
    names = [f"x{i}" for i in range(6)]
    squeezes = " ".join(f"v{i} = Squeeze(x{i}) n{i} = Neg(v{i})" for i in range(6))
    sums = " ".join(f"s{i + 1} = Add(s{i}, n{i})" for i in range(6))
    inputs = ", ".join(f"float[d{name}] {name}" for name in names)
    model = parse(f"g (float s0, {inputs}) => (float[] s6) {{ {squeezes} {sums} }}")
    assert count(model, nodes.If) < 64
    feed = lambda wide: {name: random(3 if name == wide else 1) for name in names}
    assert_agrees(model, *[feed(wide) | {"s0": random()} for wide in ("", "x0", "x5")])


@pytest.mark.parametrize(
    ("node", "values"),
    [
        ("Reshape(x, s)", [[6], [3, 1, -1]]),
        ("ReduceSum<keepdims = 0>(x, s)", [[1], [0, 1]]),
        ("Pad(x, s)", [[1, 0, 0, 2]]),
        ("Slice(x, s, t)", [[1], [0, 1]]),
    ],
)
def test_an_operand_whose_length_arrives_at_run_time(node, values):
    model = parse(f"g (float[2, 3] x, int64[m] s, int64[n] t) => (float[] y) {{ y = {node} }}")
    feed = lambda s: {"x": random(2, 3), "s": np.array(s), "t": np.array(s) + 1}
    assert_agrees(model, *map(feed, values))


def test_products_and_windows_inside_a_loop():
    model = parse("""
    g (int64 m, float[1, 8, h, w] x) => (float[] y, float[] frames) {
        warm = Conv<pads = [1, 1, 1, 1]>(x, k)
        y, frames = Loop(m, "", warm) <body = b (int64 i, bool c, float[] s)
                => (bool d, float[] t, float[] frame) {
            d = Identity(c)
            frame = Conv<pads = [1, 1, 1, 1]>(s, k)
            mixed = Add(frame, warm)
            t = Tanh(mixed)
        }>
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(8, 8, 3, 3) / 8, "k"))
    assert_agrees(model, {"m": np.array(3), "x": random(1, 8, 9, 7)}, atol=1e-4)


def test_a_scan_output_whose_rank_depends_on_sizes():
    model = parse("""
    g (float[t, n, 2] x) => (float[] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (float[] u) => (float[] v) { v = Squeeze(u) }>
    }""")
    ours = onnxite.compile(model)
    for x in random(3, 1, 2), random(3, 4, 2):
        assert_matches(ours(x), x.squeeze())
    assert ours(random(0, 4, 2)).size == 0
