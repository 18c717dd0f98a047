"""An ONNX graph, traced through the operator library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import numpy_helper

from onnxite.dtypes import as_dtype
from onnxite.errors import InputError, ModelError, OnnxiteError, UnsupportedError
from onnxite.graph import Graph, Tensor, constant
from onnxite.graph.boundary import Boundary
from onnxite.graph.tracer import current, tracing
from onnxite.ops.registry import lookup

Shapes = Mapping[str, Sequence[int | str | None]]


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if attribute.type == attribute.STRINGS:
        return [text.decode() for text in value]
    return value.decode() if isinstance(value, bytes) else value


def _apply(node: onnx.NodeProto, opset: int, values: dict[str, Tensor]) -> None:
    operator = lookup(_domain(node.domain), node.op_type, opset)
    assert operator is not None
    missing = [name for name in node.input if name and name not in values]
    if missing:
        raise ModelError(f"its input {missing[0]!r} is not defined")
    inputs = [values[name] if name else None for name in node.input]
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    context = {"opset": opset, "outputs": len(node.output)}
    attributes |= {k: v for k, v in context.items() if k in operator.parameters.parameters}
    try:
        operator.parameters.bind(*inputs, **attributes)
    except TypeError as error:
        raise ModelError(f"its inputs or attributes do not fit: {error}") from None
    result = operator.function(*inputs, **attributes)
    for name, tensor in zip(
        node.output, result if isinstance(result, tuple) else [result], strict=False
    ):
        if name:
            tensor.name = tensor.name or name
            values[name] = tensor


def _declared_shape(value: onnx.ValueInfoProto) -> list[int | str | None]:
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else None
        if dim.dim_param in ("", "?", "-1")
        else dim.dim_param
        for dim in value.type.tensor_type.shape.dim
    ]


def import_model(model: onnx.ModelProto, shapes: Shapes | None = None) -> Graph:
    """The model's graph. `shapes` replaces the declared shapes of the inputs that it names."""
    opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
    graph, shapes = model.graph, shapes or {}
    unsupported = {
        f"{node.domain}.{node.op_type}".lstrip(".")
        for node in graph.node
        if lookup(_domain(node.domain), node.op_type, opsets.get(_domain(node.domain), 1)) is None
    }
    if unsupported:
        raise UnsupportedError(f"unsupported operators: {', '.join(sorted(unsupported))}")
    with tracing():
        values = {
            t.name: constant(numpy_helper.to_array(t), name=t.name) for t in graph.initializer
        }
        boundary = Boundary()
        for value in graph.input:
            if value.name not in values:
                dtype = as_dtype(value.type.tensor_type.elem_type)
                shape = shapes.get(value.name, _declared_shape(value))
                values[value.name] = boundary.input(value.name, dtype, shape)
        if unknown := set(shapes) - set(boundary.inputs):
            raise InputError(
                f"shapes names {sorted(unknown)}; the inputs are {list(boundary.inputs)}"
            )
        for node in graph.node:
            opset = opsets.get(_domain(node.domain), 1)
            name = node.name or next(iter(node.output), "")
            origin = current().origin = f"{node.op_type} {name!r} (opset {opset})"
            try:
                _apply(node, opset, values)
            except OnnxiteError as error:
                raise type(error)(f"{origin}: {error}") from None
        outputs = [(value.name, values[value.name]) for value in graph.output]
        return boundary.finish(outputs, {entry.key: entry.value for entry in model.metadata_props})
