"""Concat's empty operands, against ONNX Runtime."""

import onnx.parser
import pytest

import onnxite
from support import assert_agrees, random
from support.arrays import ints


def joining(inputs, body="y = Concat<axis = 0>(a, b)"):
    text = f"g ({inputs}) => (float[?, ?] y) {{ {body} }}"
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')


@pytest.mark.parametrize("b", ["float[3, 5] b", "float[k, 5] b", "float[3, l] b", "float[k, l] b"])
@pytest.mark.parametrize("order", ["a, b", "b, a", "a, b, a"])
def test_an_empty_operand_may_have_any_width(b, order):
    model = joining(f"float[m, n] a, {b}", f"y = Concat<axis = 0>({order})")
    shapes = [(2, 5), (0, 0), (0, 9), (0, 5)]
    assert_agrees(model, *({"a": random(*shape), "b": random(3, 5)} for shape in shapes))


def test_beside_an_operand_whose_shape_is_data():
    body = "r = Reshape(b, shape) y = Concat<axis = 0>(a, r)"
    feed = {"a": random(0, 9), "b": random(15), "shape": ints(3, 5)}
    assert_agrees(joining("float[m, n] a, float[15] b, int64[2] shape", body), feed)


def test_if_all_are_empty_the_first_gives_the_width():
    assert_agrees(joining("float[m, n] a, float[k, 5] b"), {"a": random(0, 3), "b": random(0, 5)})


def test_an_operand_that_is_not_empty_must_fit():
    model = onnxite.compile(joining("float[m, n] a, float[k, l] b"))
    with pytest.raises(onnxite.OnnxiteError, match="differ along axis 1"):
        model(random(1, 4), random(3, 5))
