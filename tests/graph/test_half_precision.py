"""float16 and bfloat16 are float32 between nodes. Only a Cast or an output rounds."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper, parser

import onnxite
from onnxite import ops
from support import assert_matches, compiled, random

HALF, BRAIN = np.float16, ml_dtypes.bfloat16
X = HALF([300, -400, 3])  # whose squares, but for the last, are beyond float16
BODY = """(int64 i, bool go, float16[3] s) => (bool on, float16[3] next, float16[3] item) {
    on = Identity(go)  next = Mul(s, x)  item = Identity(next)
}"""
# Each takes `big`, the squares of x, to `moved`, which holds the same values.
ROUTES = {
    "elementwise": "less = Neg(big)  moved = Abs(less)",
    "own type": "moved = Cast<to=10>(big)",
    "like itself": "moved = CastLike(big, x)",
    "where": "all = Equal(x, x)  moved = Where(all, big, x)",
    "gather": "at = Constant<value_ints=[0, 1, 2]>()  moved = Gather(big, at)",
    "concat": "both = Concat<axis=0>(x, big)  rest, moved = Split<num_outputs=2>(both)",
    "pad": """more = Constant<value_ints=[1, 1]>()  less = Neg(more)
        padded = Pad(big, more)  moved = Pad(padded, less)""",
    "scatter": "at = Constant<value_ints=[0, 1, 2]>()  moved = ScatterElements(x, at, big)",
    "sort": """k = Constant<value_ints=[3]>()  best, at = TopK(big, k)
        moved = ScatterElements(x, at, best)""",
    "if": """moved = If(yes) <then_branch = a () => (float16[3] p) { p = Identity(big) },
        else_branch = b () => (float16[3] q) { q = Identity(x) }>""",
    "loop state": f"""n = Constant<value_int=1>()
        moved, items = Loop(n, yes, x) <body = body {BODY}>""",
    "scan output": f"""n = Constant<value_int=1>()
        last, items = Loop(n, yes, x) <body = body {BODY}>  moved = Squeeze(items)""",
    "sequence": """one = Cast<to=7>(yes)  parts = SplitToSequence(big, one)
        moved = ConcatFromSequence<axis=0>(parts)""",
    "optional": "maybe = Optional(big)  moved = OptionalGetElement(maybe)",
}


def model_of(signature, nodes, **constants):
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 26]> g {signature} {{{nodes}}}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in constants.items())
    return onnxite.compile(model)


@pytest.mark.parametrize("route", ROUTES)
def test_a_value_beyond_float16_survives(route):
    nodes = f"big = Mul(x, x)  {ROUTES[route]}  y = Sqrt(moved)"
    model = model_of("(float16[3] x, bool yes) => (float16[3] y)", nodes)
    assert_matches(model(X, np.array(True)), abs(X), 0, 0)


@pytest.mark.parametrize("shape", [(), (3,), (5000,)])
def test_constants_fold_as_they_would_run(shape):
    model = model_of("() => (y)", "big = Mul(w, w)  y = Sqrt(big)", w=np.full(shape, 300, HALF))
    assert_matches(model(), np.full(shape, 300, HALF), 0, 0)


def test_bfloat16_keeps_its_low_bits_between_nodes():
    model = model_of("(bfloat16[1] x, bfloat16[1] d) => (y)", "s = Add(x, d)  y = Sub(s, x)")
    assert_matches(model(np.array([256], BRAIN), np.array([0.5], BRAIN)), np.array([0.5], BRAIN))


@pytest.mark.parametrize("cast", ["Cast<to=10>(x)", "CastLike(x, like)"])
def test_a_cast_rounds(cast):
    nodes = f"half = {cast}  y = Cast<to=1>(half)"
    x = np.float32([1.0001, 7e4, 1e-9])
    got = model_of("(float[3] x) => (y)", nodes, like=HALF(0))(x)
    assert_matches(got, np.float32([1, np.inf, 0]), 0, 0)


def test_an_output_is_rounded_but_not_what_follows_it():
    model = model_of("(float16[3] x) => (big, y)", "big = Mul(x, x)  y = Sqrt(big)")
    big, y = model(X)
    assert_matches(big, HALF([np.inf, np.inf, 9]))
    assert_matches(y, abs(X), 0, 0)


def test_bits_and_text_are_those_of_the_rounded_value():
    nodes = "third = Reciprocal(x)  bits = BitCast<to=4>(third)  text = Cast<to=8>(third)"
    bits, text = model_of("(float16[1] x) => (bits, text)", nodes)(HALF([3]))
    assert bits.view(HALF) == HALF(1 / 3)
    assert float(text[0]) == pytest.approx(float(HALF(1 / 3)), rel=1e-7)


def test_a_numpy_operator_gets_its_declared_type():
    onnxite.numpy_op("", "Same")(lambda x: x)
    model = model_of("(float16[3] x) => (y)", "big = Mul(x, x)  y = Same(big)")
    assert_matches(model(X), HALF([np.inf, np.inf, 9]))


def test_traced_functions_follow_the_same_rule():
    model = compiled(lambda x: ops.sqrt(x * x * 1e6) / 1000, x="f16[3]")
    assert_matches(model(X), abs(X), 0, 0)


def test_weights_stay_narrow():
    table, w = random(512, 256, dtype=HALF), random(128, 256, dtype=HALF)
    nodes = "e = Gather(table, ids)  r = Relu(e)  t = Transpose(w)  y = MatMul(r, t)"
    model = model_of("(int64[n] ids) => (y)", nodes, table=table, w=w)
    assert model._program.weights.size < 1.1 * (table.nbytes + w.nbytes)
    want = np.maximum(table[:5], 0).astype(np.float32) @ w.T.astype(np.float32)
    assert_matches(model(np.arange(5)), want.astype(HALF), rtol=1e-3, atol=1e-3)
