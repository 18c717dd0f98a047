"""Models as files have them: functions, disorder, old opsets, and every way to be malformed."""

import tracemalloc

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import onnxite
from onnxite.driver.options import Options
from onnxite.driver.pipeline import optimize
from onnxite.errors import InputError, ModelError, UnsupportedError
from onnxite.frontend import import_model
from onnxite.frontend.limits import MAX_NESTING, MAX_RANK
from onnxite.graph import nodes
from onnxite.ops import registry
from onnxite.target import resolve
from support import assert_agrees, assert_matches, make_model, random

X = random(2, 3)


def parse(body, *functions, opset=18, signature="(float[2, 3] x) => (float[] y)"):
    head = f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]>'
    return onnx.parser.parse_model(f"{head} g {signature} {{ {body} }} {' '.join(functions)}")


def function(text, opset=18, extra=""):
    return f'<domain: "my", opset_import: ["": {opset}, "my": 1]{extra}> {text}'


def run(model, x=X):
    return onnxite.compile(model)(x)


@pytest.mark.parametrize("node", ["Selu<alpha = 2.0>(x)", "Softmax<axis = 0>(x)", "Gelu(x)"])
def test_an_operator_with_no_function_of_ours_is_expanded(node, monkeypatch):
    name = node.split("(")[0].split("<")[0]
    monkeypatch.delitem(registry.all_operators(), ("", name), raising=False)
    assert_agrees(parse(f"y = {node}", opset=20), {"x": X})


def test_arithmetic_on_shapes_that_nearly_repeats():
    lines = [
        f"""i{n} = Constant<value = {kind}[1] {{{index}}}>()
        g{n} = Gather(s, i{n})
        c{n} = Cast<to = {to}>(g{n})
        d{n} = {op}(c{n}, c{n})
        f{n} = Cast<to = 1>(d{n})"""
        for n, (kind, index, to, op) in enumerate(
            [
                ("int64", 0, 1, "Add"),
                ("int64", 0, 1, "Add"),
                ("int32", 1, 1, "Add"),
                ("int64", 1, 6, "Mul"),
                ("int64", 1, 6, "Sub"),
            ]
        )
    ]
    body = f"s = Shape(x) {' '.join(lines)} y = Concat<axis = 0>(f0, f1, f2, f3, f4)"
    model = parse(body, signature="(float[m, n] x) => (float[] y)")
    assert run(model).tolist() == [4, 4, 6, 9, 0]


def test_equal_random_nodes_draw_apart():
    draw = "RandomUniform<shape = [4]>()"
    assert run(parse(f"a = {draw} b = {draw} y = Sub(a, b)")).any()


def test_functions_pass_attributes_on_and_have_defaults():
    inner = function(
        "Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"
    )
    outer = function("Twice <k> (a) => (b) { t = my.Leak<slope: float = @k>(a) b = my.Leak(t) }")
    model = parse("u = my.Twice<k = 0.25>(x) y = my.Twice(u)", inner, outer)
    assert_matches(run(model), np.where(X < 0, X / 32, X))


def test_a_function_has_its_own_opset_and_names():
    old = function("Old (x) => (y) { t = Softmax<axis = 0>(x) y = Identity(t) }", opset=11)
    model = parse("t = Neg(x) u = my.Old(x) y = Add(u, t)", old)
    assert_matches(run(model), np.exp(X) / np.exp(X).sum() - X)


def test_overloads_and_omitted_inputs():
    low = function("F (a, lo, hi) => (b) { b = Clip(a, lo, hi) }", extra=', overload: "clip"')
    other = function("F (a) => (b) { b = Neg(a) }", extra=', overload: "neg"')
    model = parse(
        "z = Constant<value = float {0}>() t = my.F:neg(x) y = my.F:clip(t, z)", low, other
    )
    assert_matches(run(model), np.maximum(-X, 0))


def test_a_subgraph_in_a_function_sees_its_attributes():
    pick = function("""Pick <k> (c, a) => (b) { b = If(c) <
        then_branch = t () => (float[] p) { p = LeakyRelu<alpha: float = @k>(a) },
        else_branch = e () => (float[] q) { q = Neg(a) }> }""")
    signature = "(bool c, float[2, 3] x) => (float[] y)"
    model = parse("y = my.Pick<k = 3.0>(c, x)", pick, signature=signature)
    assert_agrees(model, *[{"c": np.array(c), "x": X} for c in (True, False)])


def test_recursion_is_refused():
    a, b = (function(f"{f} (a) => (b) {{ b = my.{g}(a) }}") for f, g in ("AB", "BA"))
    with pytest.raises(ModelError, match=r"recursive: my\.A -> my\.B -> my\.A"):
        import_model(parse("y = my.A(x)", a, b))


def tower(height, body):
    levels = [function(f"F{i + 1} (a) => (b) {{ {body.format(i)} }}") for i in range(height)]
    return parse(f"y = my.F{height}(x)", function("F0 (a) => (b) { b = Neg(a) }"), *levels)


def test_limits():
    assert_matches(run(tower(MAX_NESTING - 1, "b = my.F{}(a)")), -X)
    with pytest.raises(UnsupportedError, match="nested more than"):
        import_model(tower(2000, "b = my.F{}(a)"))
    with pytest.raises(UnsupportedError, match="nodes once its functions are inlined"):
        import_model(tower(40, "t = my.F{0}(a) b = my.F{0}(t)"))
    ones = ", ".join(["1"] * (MAX_RANK + 1))
    with pytest.raises(UnsupportedError, match=f"Expand 'y'.* rank {MAX_RANK + 1}"):
        import_model(parse(f"s = Constant<value_ints = [{ones}]>() y = Expand(x, s)"))


def test_one_error_lists_all_unsupported_operators():
    body = """a = my.One(x) b = my.F(a) c = Gelu(b) y = If(c) <
        then_branch = t () => (float[] p) { p = Two(a) },
        else_branch = e () => (float[] q) { q = my.One(a) }>"""
    with pytest.raises(UnsupportedError) as caught:
        import_model(parse(body, function("F (a) => (b) { b = my.Three(a) }")))
    assert str(caught.value).endswith("Two, my.One, my.Three")


def test_nodes_may_come_in_any_order():
    body = """y = If(c) <then_branch = t () => (float[] p) { p = Add(u, b) u = Neg(x) },
                         else_branch = e () => (float[] q) { q = Identity(x) }>
        b = Mul(a, a) a = Exp(x) c = Constant<value = bool {1}>()"""
    assert_matches(run(parse(body)), np.exp(2 * X) - X)


def test_a_long_reversed_chain_needs_no_recursion():
    chain = [helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in reversed(range(3000))]
    assert len(import_model(make_model(chain, {"t0": X}, ["t3000"])).body.nodes) == 3000


MALFORMED = {
    "y = Add(x, t) t = Neg(y)": "has a cycle",
    "y = Add(x, ghost)": "Add 'y': its input 'ghost' is not defined",
    "z = Neg(x)": "the output 'y' is not defined",
    "y = Neg(x) y = Abs(x)": "Abs 'y': its output 'y' is defined more than once",
    "y = Add(x)": "Add 'y'.* its input 'B' is missing",
    'y = Add("", x)': "its input 'A' is missing",
    "y = Neg(x, x)": "takes at most 1",
    "y, z = Neg(x)": "gives at most 1",
    "y = Concat(x, x)": "Concat 'y'.* attribute 'axis' is missing",
    "y = Softmax<axis = 1.0>(x)": "'axis' must be INT, not FLOAT",
    "y = Neg<axis = 1>(x)": "no attribute 'axis'",
    "i = Shape(x) y = Sin(i)": r"Sin 'y'.* cannot be a tensor\(int64\)",
    "d = Cast<to = 11>(x) y = Add(x, d)": "its inputs differ in type",
    "s = SequenceConstruct(x) y = Neg(s)": "cannot be a seq",
    "y = MaxPool<kernel_shape = [2, 2, 2]>(x)": "MaxPool 'y'",
    "y = Split<num_outputs = 0>(x)": "Split 'y'",
}


@pytest.mark.parametrize("body", MALFORMED)
def test_a_malformed_node_is_named(body):
    with pytest.raises(ModelError, match=MALFORMED[body]):
        import_model(parse(body))


def test_old_opsets_are_converted():
    signature = "(float[2, 3] x, float[2] b) => (float[2, 3] y)"
    model = parse("y = Neg(t) t = Add<broadcast = 1, axis = 0>(x, b)", opset=6, signature=signature)
    b = random(2)
    assert_matches(onnxite.compile(model)(X, b), -(X + b[:, None]))


def test_a_future_opset_is_refused():
    with pytest.raises(UnsupportedError, match=r"opset 99 of ai\.onnx is newer"):
        import_model(parse("y = Neg(x)", opset=99))


def test_declared_output_shapes_are_not_trusted():
    assert_matches(run(parse("y = Neg(x)", signature="(float[2, 3] x) => (float[7] y)")), -X)


def sparse(indices):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_tensors(indices):
    model = parse("t = Add(x, w) y = Add(t, c)")
    model.graph.sparse_initializer.append(sparse(indices))
    model.graph.node.append(helper.make_node("Constant", [], ["c"], sparse_value=sparse(indices)))
    assert_matches(run(model), X + np.float32([[0, 10, 0], [0, 0, 14]]))


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 3], [1, 2]], [1], [0.0, 1.0]])
def test_bad_sparse_indices(indices):
    model = parse("y = Add(x, w)")
    model.graph.sparse_initializer.append(sparse(indices))
    with pytest.raises(ModelError, match="sparse tensor 'w'"):
        import_model(model)


@pytest.mark.parametrize(
    "fields",
    [
        {"data_type": 1, "dims": [3], "raw_data": bytes(8)},
        {"data_type": 1, "dims": [3], "raw_data": bytes(13)},
        {"data_type": 1, "dims": [3], "float_data": [1.0] * 4},
        {"data_type": 1, "dims": [-1], "float_data": [1.0] * 3},
        {"data_type": 1, "dims": [2**40, 2**40]},
        {"data_type": 22, "dims": [2**40], "raw_data": bytes(1)},
        {"data_type": 22, "dims": [2], "raw_data": bytes(3)},
        {"data_type": 8, "dims": [2], "string_data": [b"a"]},
        {"data_type": 0, "dims": [0]},
    ],
)
def test_data_that_disagree_with_their_shape(fields):
    model = parse("y = Identity(w)")
    model.graph.initializer.add(name="w", **fields)
    with pytest.raises(ModelError, match="tensor 'w'"):
        import_model(model)


def test_any_value_can_be_an_output_and_the_rest_is_dropped():
    model = parse("a = Neg(x) b = Abs(a) c = my.Unknown(b) d = Add(c, ghost) y = Sin(d)")
    got = onnxite.compile(model, outputs=["b", "x"]).run({"x": X})
    assert list(got) == ["b", "x"]
    assert_matches(got["b"], abs(X))
    with pytest.raises(InputError, match="'nope'"):
        import_model(model, outputs=["nope"])


def test_weights_are_copied_once():
    w = np.zeros((2, 1 << 20), np.float32)
    model = parse("t = MatMul(x, w) y = Add(t, t)", signature="(float[1, 2] x) => (float[] y)")
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    tracemalloc.start()
    try:
        import_model(model)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * w.nbytes
    finally:
        tracemalloc.stop()


def test_weights_that_a_model_rearranges_are_joined_at_compile_time():
    body = "a, b = Split<num_outputs = 2>(w) swapped = Concat<axis = 0>(b, a) y = Mul(x, swapped)"
    model, w = parse(body, signature="(float[1] x) => (float[] y)"), random(1 << 16)
    model.graph.initializer.append(numpy_helper.from_array(w, "w"))
    (node,) = optimize(import_model(model), Options(resolve("host"))).body.nodes
    assert isinstance(node, nodes.Compute) and len(node.inputs()) == 2
    assert_matches(run(model, np.float32([2])), 2 * np.roll(w, 1 << 15))


def test_maps_are_objects():
    signature = "(map(string, float[]) m, seq(map(int64, float[])) s) => (float[] m, float[] s)"
    graph = import_model(parse("", signature=signature))
    assert [info.type for info in graph.signature.inputs] == ["object[]"] * 2
