"""One-node models, for the tests of the tensor and ai.onnx.ml operators."""

import numpy as np
from onnx import helper

import onnxite
from support import assert_agrees, make_model

EDGE_SIZES = (1, 7, 8, 9, 33)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def node_model(op, inputs, constants=None, *, order=None, outputs=1, opset=21, **attributes):
    """The node is named 'it', and the input `x` is symbolic. `order` lists the node's inputs."""
    names = [f"y{i}" for i in range(outputs)]
    order = order or [*inputs, *(constants or {})]
    node = helper.make_node(op, order, names, name="it", **attributes)
    return make_model([node], inputs, names, constants, opset, symbolic=["x"])


def check(op, feeds, constants=None, *, judging=None, **options):
    """One compile agrees with a judge on each feed."""
    assert_agrees(node_model(op, feeds[0], constants, **options), *feeds, **(judging or {}))


def run(model, feed):
    return list(onnxite.compile(model).run(feed).values())
