"""The float32 twin of a float16 or bfloat16 model: what such a model means to Onnxite.

Other implementations round after some nodes, or after all. The twin leaves them no such choice.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, TensorProto, helper, numpy_helper

_ELEMENTS = TensorProto.FLOAT16, TensorProto.BFLOAT16
NARROW = tuple(map(helper.tensor_dtype_to_np_dtype, _ELEMENTS))


def wide(dtype: Any) -> np.dtype[Any]:
    """The type that such a tensor has between nodes."""
    return np.dtype(np.float32 if np.dtype(dtype) in NARROW else dtype)


def _widen_tensors(tensors: Iterable[TensorProto]) -> None:
    for tensor in tensors:
        if tensor.data_type in _ELEMENTS:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _widen(body: GraphProto | FunctionProto) -> None:
    declared = [*body.value_info]
    if isinstance(body, GraphProto):
        declared += [*body.input, *body.output]
        _widen_tensors(body.initializer)
    for value in declared:
        if value.type.tensor_type.elem_type in _ELEMENTS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for position, node in reversed(list(enumerate(body.node))):
        _widen_tensors(attribute.t for attribute in node.attribute)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _widen(attribute.g)
            elif attribute.name in ("dtype", "output_dtype") and attribute.i in _ELEMENTS:
                attribute.i = TensorProto.FLOAT
            elif (node.op_type, attribute.name) == ("Cast", "to") and attribute.i in _ELEMENTS:
                name = node.output[0]
                node.output[0] = f"{name}@rounded"
                back = helper.make_node("Cast", node.output, [name], to=TensorProto.FLOAT)
                body.node.insert(position + 1, back)


def twin(model: ModelProto) -> ModelProto:
    """The model in float32, where each Cast to a narrow type is followed by a Cast back."""
    copy = ModelProto()
    copy.CopyFrom(model)
    _widen(copy.graph)
    for function in copy.functions:
        _widen(function)
    return copy
