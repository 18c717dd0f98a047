"""Sparse inputs, and the product that takes them."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import onnxite.ort
from support import assert_matches, random


def product(dtype, **attributes):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    node = helper.make_node(
        "SparseToDenseMatMul", ["a", "b"], ["y"], domain="com.microsoft", **attributes
    )
    b, y = (helper.make_tensor_value_info(name, element, [None, None]) for name in "by")
    a = helper.make_sparse_tensor_value_info("a", element, [None, None])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "g", [a, b], [y])
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def run(ort, model, a, b, form):
    shape, values, cpu = np.array(a.shape), a[a != 0], ort.OrtDevice.make("cpu", 0)
    places = np.ascontiguousarray(np.argwhere(a))
    if form == "coo":
        sparse = ort.SparseTensor.sparse_coo_from_numpy(shape, values, places, cpu)
    else:
        inner, outer = places[:, 1].copy(), np.cumsum([0, *(a != 0).sum(1)])
        sparse = ort.SparseTensor.sparse_csr_from_numpy(shape, values, inner, outer, cpu)
    feed = {
        "a": ort.OrtValue.ort_value_from_sparse_tensor(sparse),
        "b": ort.OrtValue.ortvalue_from_numpy(b),
    }
    return ort.InferenceSession(model).run_with_ort_values(["y"], feed)[0].numpy()


@pytest.mark.parametrize("form", ["coo", "csr"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("turned", [0, 1])
def test_a_sparse_input_is_multiplied(form, dtype, turned):
    a, b = (np.maximum(9 * random(*shape), 0).astype(dtype) for shape in ((5, 7), (7, 19)))
    if dtype != np.int32:
        b[2, 3] = np.inf
    a, b = (np.ascontiguousarray(x.T if turned else x) for x in (a, b))
    model = product(dtype, alpha=2.0, transA=turned, transB=turned)
    assert_matches(*(run(ort, model, a, b, form) for ort in (onnxite.ort, onnxruntime)))


def test_indices_outside_the_shape_are_refused():
    cpu, sparse = onnxite.ort.OrtDevice.make("cpu", 0), onnxite.ort.SparseTensor
    with pytest.raises(onnxite.ort.InvalidArgument, match=r"1 values in the shape \[2, 2\]"):
        sparse.sparse_coo_from_numpy([2, 2], np.ones(1), np.array([[0, 2]]), cpu)
