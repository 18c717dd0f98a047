"""Size: its type, its folding and lowering, and its import from ONNX."""

import numpy as np
import pytest
from onnx import helper

import onnxite
from onnxite import ops
from onnxite.dtypes import int64
from support import assert_agrees, assert_matches, compiled, make_model, random


@pytest.mark.parametrize(
    ("declared", "count"),
    [("f32[2, 3, 4]", 24), ("f32[]", 1), ("bool[2, 0, 3]", 0), ("i8[n, 0]", 0)],
)
def test_a_known_size_is_a_constant_int64_scalar(declared, count):
    graph = onnxite.trace(ops.size, x=declared)
    (result,) = graph.body.results
    assert (result.dtype, result.shape, result.constant) == (int64, (), count)
    assert not graph.body.nodes


def test_a_symbolic_size_stays_symbolic_in_later_shapes():
    graph = onnxite.trace(lambda x: ops.reshape(x, ops.unsqueeze(ops.size(x), [0])), x="f32[n, 3]")
    assert graph.body.results[0].type == "f32[3*n]"


def test_a_symbolic_size_is_computed_from_each_run_s_shape():
    model = compiled(ops.size, x="f32[a, 3, b]")
    for shape in [(2, 3, 5), (1, 3, 1), (0, 3, 9)]:
        (got,) = model.run({"x": random(*shape)}).values()
        assert_matches(got, np.int64(np.prod(shape)))


def test_the_size_of_a_shape_that_data_decides():
    nodes = [helper.make_node("NonZero", ["x"], ["at"]), helper.make_node("Size", ["at"], ["n"])]
    feeds = [{"x": x.astype(np.float32)} for x in (np.eye(3), np.zeros((3, 3)), np.ones((3, 3)))]
    assert_agrees(make_model(nodes, feeds[0], ["n"]), *feeds)
