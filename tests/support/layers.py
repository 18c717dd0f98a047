"""Small networks with weights, and how far two results lie apart."""

from itertools import pairwise

import numpy as np
from onnx.helper import make_node

from support.arrays import random
from support.models import make_model


def apart(got, want):
    return np.linalg.norm(np.float64(got) - want) / np.linalg.norm(np.float64(want))


def weights(*shape, depth, seed=0):
    return random(*shape, seed=seed) / np.float32(np.sqrt(depth))


def with_any_batch(model):
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "n"
    return model


def perceptron(*widths, **replaced):
    """Its layers are named `layer0` and so on, and their weights `w0`."""
    nodes, constants = [], {}
    for i, (depth, columns) in enumerate(pairwise(widths)):
        constants |= {f"w{i}": weights(depth, columns, depth=depth, seed=i)}
        nodes += [
            make_node("MatMul", [f"h{i}" if i else "x", f"w{i}"], [f"p{i}"], name=f"layer{i}"),
            make_node("Relu", [f"p{i}"], [f"h{i + 1}"]),
        ]
    nodes[-1] = make_node("Identity", nodes[-1].input, ["y"])
    example = {"x": random(1, widths[0])}
    return with_any_batch(make_model(nodes, example, ["y"], constants | replaced))


def residual_network():
    """For `pictures`."""
    shapes = {"a": (32, 3, 3, 3), "b": (32, 32, 3, 3), "c": (32, 32, 1, 1), "d": (40, 16, 3, 3)}
    constants = {
        n: weights(*s, depth=np.prod(s[1:]), seed=i) for i, (n, s) in enumerate(shapes.items())
    }
    constants |= {"bias": random(32) / 4, "zero": np.float32(0), "six": np.float32(6)}
    nodes = [
        make_node("Conv", ["x", "a", "bias"], ["p"], pads=[1] * 4),
        make_node("Relu", ["p"], ["stem"]),
        make_node("Conv", ["stem", "b"], ["q"], pads=[1] * 4),
        make_node("Clip", ["q", "zero", "six"], ["inner"]),
        make_node("Conv", ["inner", "c", "bias"], ["r"]),
        make_node("Add", ["r", "stem"], ["joined"]),
        make_node("Conv", ["joined", "d"], ["y"], pads=[1] * 4, strides=[2, 2], group=2),
    ]
    return with_any_batch(make_model(nodes, {"x": pictures(1)}, ["y"], constants))


def pictures(count, seed=0):
    return random(count, 3, 9, 11, seed=seed)
