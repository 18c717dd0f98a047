"""What many tests share: building small models, and independent judges."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxite
from onnxite.driver.recipe import Recipe

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_matches(got, want, rtol=1e-4, atol=1e-5):
    """Types and shapes are equal; floats are close, with NaN equal to NaN; the rest is exact."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if "float" in want.dtype.name:
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)
    else:
        np.testing.assert_array_equal(got, want)


def compiled(function, **types):
    return onnxite.compile(onnxite.trace(function, **types))


def graph_of(source):
    return Recipe.of(source).graph()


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


def run_onnxruntime(model, feeds):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def assert_agrees(model, *feeds, judge=run_onnxruntime, **tolerance):
    """One compile gives the judge's outputs on each of the feeds."""
    ours = onnxite.compile(model)
    for feed in feeds:
        for got, want in zip(ours.run(feed).values(), judge(model, feed), strict=True):
            assert_matches(got, want, **tolerance)


def read_tensors(folder: Path, prefix):
    files = sorted(folder.glob(f"{prefix}_*.pb"), key=lambda f: int(f.stem.split("_")[1]))
    return {t.name: numpy_helper.to_array(t) for t in map(onnx.load_tensor, files)}


def compiled_for(target, function, **types):
    """As `compiled`, with code for a lesser CPU than this one."""
    from onnxite import target as targets

    with mock.patch.object(targets, "host", return_value=target):
        return compiled(function, **types)


def assert_folded_and_run(name, inputs, want, opset=29, rtol=1e-4, atol=1e-5, **attributes):
    """One node gives `want`, both on constants and on inputs that are fed. Returns both results."""
    arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
    nodes = [helper.make_node(name, list(arrays), ["y"], **attributes)]
    folded = onnxite.compile(make_model(nodes, {}, ["y"], arrays, opset))()
    run = onnxite.compile(make_model(nodes, arrays, ["y"], opset=opset))(**arrays)
    for got in folded, run:
        assert_matches(got, want, rtol, atol)
    return folded, run
