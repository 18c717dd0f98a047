"""Float16 and bfloat16 graphs, whose judge is their float32 twin.

Such a tensor is float32 between nodes, and rounds only at a Cast and at the model's outputs. ONNX
Runtime also rounds around the few operators for which it has a float16 kernel, so it is never
shown the narrow types.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from onnxite.dtypes import Array

FLOAT16, BFLOAT16 = NARROW = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
_ELEMENTS = TensorProto.FLOAT16, TensorProto.BFLOAT16


def wide(dtype: Any) -> np.dtype[Any]:
    """The type that such a tensor has between nodes."""
    return np.dtype(np.float32 if np.dtype(dtype) in NARROW else dtype)


def rounded(x: Any, dtype: Any) -> Array:
    with np.errstate(all="ignore"):
        return np.array(x, wide(dtype)).astype(dtype)


def cast_type(node: NodeProto) -> np.dtype[Any] | None:
    if node.op_type != "Cast":
        return None
    return helper.tensor_dtype_to_np_dtype(helper.get_node_attr_value(node, "to"))


def _widen(graph: GraphProto) -> None:
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in _ELEMENTS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in graph.initializer:
        if tensor.data_type in _ELEMENTS:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for position, node in reversed(list(enumerate(graph.node))):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _widen(attribute.g)
        if node.op_type == "Cast" and cast_type(node) in NARROW:
            name = node.output[0]
            node.output[0] = f"{name}_rounded"
            back = helper.make_node("Cast", node.output, [name], to=TensorProto.FLOAT)
            graph.node.insert(position + 1, back)


def twin(graph: GraphProto) -> GraphProto:
    """The graph in float32, where each Cast to a narrow type is followed by a Cast back."""
    copy = GraphProto()
    copy.CopyFrom(graph)
    _widen(copy)
    return copy
