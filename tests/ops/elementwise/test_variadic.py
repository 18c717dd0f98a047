"""Min, Max, Sum and Mean of any number of inputs."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxite
from onnxite import ops
from onnxite.driver.compiler import build
from onnxite.driver.options import Options
from onnxite.target import host
from support import assert_agrees, assert_matches, compiled, make_model, random

OPERATORS = {"Min": ops.minimum, "Max": ops.maximum, "Sum": ops.sum, "Mean": ops.mean}
each_operator = pytest.mark.parametrize("name", OPERATORS)


def of_all(name):
    return lambda **inputs: OPERATORS[name](*inputs.values())


def expected(name, inputs):
    return getattr(np, name.lower())(np.stack(np.broadcast_arrays(*inputs)), axis=0)


@each_operator
def test_type_inference(name):
    graph = onnxite.trace(of_all(name), a="f16[3, 1]", b="f16[n, 1, 4]", c="f16[]")
    assert graph.outputs[0].type == "f16[n, 3, 4]"


@each_operator
@pytest.mark.parametrize(
    ("b", "message"), [("f32[4]", "do not broadcast"), ("f64[3]", "differ in type")]
)
def test_inputs_that_do_not_fit(name, b, message):
    with pytest.raises(onnxite.OnnxiteError, match=message):
        onnxite.trace(of_all(name), a="f32[3]", b=b)


@each_operator
def test_one_loop_and_no_copy(name):
    types = {"a": "f32[n, 64]", "b": "f32[64]", "c": "f32[n, 1]", "d": "f32[m, 64]"}
    graph = onnxite.trace(of_all(name), **types)
    (kernel,) = build(graph, Options(host())).plan.kernels
    assert kernel.result == graph.outputs[0].type


@each_operator
def test_import_where_symbols_turn_out_to_be_one_or_zero(name):
    shapes = [[(5, 19), (19,), (2, 5, 19)], [(1, 19), (1,), (2, 5, 1)], [(0, 1), (3,), (1, 1, 1)]]
    feeds = [
        {n: random(*s, seed=ord(n)) for n, s in zip("abc", row, strict=True)} for row in shapes
    ]
    model = make_model([make_node(name, list("abc"), ["y"])], feeds[0], ["y"], symbolic="abc")
    assert_agrees(model, *feeds)


@each_operator
@pytest.mark.parametrize("count", [1, 70])
def test_any_number_of_inputs(name, count):
    inputs = {f"x{i}": random(9, seed=i) for i in range(count)}
    model = make_model([make_node(name, list(inputs), ["y"])], inputs, ["y"])
    assert_matches(onnxite.compile(model)(**inputs), expected(name, list(inputs.values())))


@each_operator
def test_nan_wins_from_any_position(name):
    inputs = np.where(np.eye(3, 4), np.nan, random(3, 4))
    types = dict.fromkeys("abc", "f32[4]")
    model = compiled(of_all(name), **types)
    assert_matches(model(*inputs), expected(name, inputs))


def test_a_mean_of_halves_does_not_overflow():
    x = np.float16([60000, 2048])
    assert_matches(compiled(lambda x: ops.mean(x, x, x), x="f16[2]")(x), x, rtol=0, atol=0)


def test_sizes_that_clash_at_run_time():
    model = compiled(of_all("Sum"), a="f32[n]", b="f32[m]")
    with pytest.raises(onnxite.OnnxiteError, match=r"(?s)do not broadcast.*f32\[2\].*f32\[3\]"):
        model(random(2), random(3))
