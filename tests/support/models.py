"""Building and compiling small models."""

from unittest import mock

import numpy as np
from onnx import helper, numpy_helper

import onnxite
from onnxite.driver.recipe import Recipe


def make_model(nodes, inputs, outputs, constants=None, opset=21, symbolic=()):
    """`inputs` are example arrays by name. Those in `symbolic` get a symbol for each dimension."""
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"{name}{i}" for i in range(x.ndim)] if name in symbolic else x.shape,
        )
        for name, x in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    weights = [numpy_helper.from_array(np.asarray(x), n) for n, x in (constants or {}).items()]
    domains = {node.domain for node in nodes} - {""}
    opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(d, 1) for d in domains]]
    graph = helper.make_graph(nodes, "test", declared, results, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def graph_of(source):
    return Recipe.of(source).graph()


def compiled(function, **types):
    return onnxite.compile(onnxite.trace(function, **types))


def compiled_for(target, function, **types):
    """As `compiled`, with code for a lesser CPU than this one."""
    from onnxite import target as targets

    with mock.patch.object(targets, "host", return_value=target):
        return compiled(function, **types)


def outputs_of(model, feed):
    return list(onnxite.compile(model).run(feed).values())
