"""The float32 twin of a float16 or bfloat16 model: what such a model means to Onnxite.

Other implementations round after some nodes, or after all. The twin leaves them no such choice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
    shape_inference,
)

Body: TypeAlias = GraphProto | FunctionProto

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


def _bodies(model: ModelProto) -> list[Body]:
    found: list[Body] = [model.graph, *model.functions]
    for body in found:
        found += [a.g for node in body.node for a in node.attribute if a.HasField("g")]
    return found


def _declared(body: Body) -> list[ValueInfoProto]:
    ends = [*body.input, *body.output] if isinstance(body, GraphProto) else []
    return [*body.value_info, *ends]


def _element_types(model: ModelProto) -> dict[str, int]:
    found: dict[str, int] = {}
    for body in _bodies(shape_inference.infer_shapes(model)):
        found |= {value.name: value.type.tensor_type.elem_type for value in _declared(body)}
        if isinstance(body, GraphProto):
            found |= {tensor.name: tensor.data_type for tensor in body.initializer}
    return found


def _rounds_to(node: NodeProto, types: Callable[[], dict[str, int]]) -> int | None:
    """The narrow type that a cast rounds to. One to the operand's own type does nothing."""
    to: int | None = None
    if node.op_type == "Cast":
        to = next((attribute.i for attribute in node.attribute if attribute.name == "to"), None)
    elif node.op_type == "CastLike":
        to = types().get(node.input[1])
    return to if to in _ELEMENTS and to != types().get(node.input[0]) else None


def _widen(body: Body, types: Callable[[], dict[str, int]]) -> None:
    if isinstance(body, GraphProto):
        _widen_tensors(body.initializer)
    for value in _declared(body):
        if value.type.tensor_type.elem_type in _ELEMENTS:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for position, node in reversed(list(enumerate(body.node))):
        narrow = _rounds_to(node, types)
        _widen_tensors(attribute.t for attribute in node.attribute)
        for attribute in node.attribute:
            if attribute.name in ("dtype", "output_dtype", "to") and attribute.i in _ELEMENTS:
                attribute.i = TensorProto.FLOAT
        if narrow is not None:
            source, node.input[0] = node.input[0], f"{node.output[0]}@rounded"
            body.node.insert(
                position, helper.make_node("Cast", [source], node.input[:1], to=narrow)
            )


def twin(model: ModelProto) -> ModelProto:
    """The model in float32, where a Cast to a narrow type is followed by a Cast back."""
    copy, types = ModelProto(), cache(lambda: _element_types(model))
    copy.CopyFrom(model)
    for body in _bodies(copy):
        _widen(body, types)
    return copy
