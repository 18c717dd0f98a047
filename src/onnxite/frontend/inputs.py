"""Which of a graph's declared inputs are fed at run time, and with what shapes.

The importer makes an input of each value in `fed_inputs(model, shapes)`, which hides any
initializer of that name, and gives a tensor among them the shape `input_shape(value, shapes)`.

`shapes` alone says which variant of a model is meant: it gives the rank of an input that declares
none, and makes a true input of an initializer that would otherwise be a constant.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import onnx

from onnxite.errors import InputError

Shapes = Mapping[str, Sequence[int | str | None]]

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input
_FEW_ELEMENTS = 1024


class UnknownRankError(InputError):
    """An input declares no rank, and `shapes` gives none."""


def overridable(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The initializers that are only the default values of inputs."""
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return {}
    declared = {value.name for value in model.graph.input}
    return {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in declared}


def fed_inputs(model: onnx.ModelProto, shapes: Shapes) -> list[onnx.ValueInfoProto]:
    """The inputs of the compiled code, in the graph's order.

    A few small defaults are meant to be overridden, and stay inputs. More than that are weights
    that an exporter listed, and are worth folding and packing: they are constants.
    """
    graph, defaults = model.graph, overridable(model)
    are_few = sum(math.prod(tensor.dims) for tensor in defaults.values()) <= _FEW_ELEMENTS
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {tensor.values.name for tensor in graph.sparse_initializer}
    constants -= {name for name in defaults if are_few or name in shapes}
    fed = []
    for value in graph.input:
        if value.name in constants:
            continue
        if value.name in defaults and not value.type.tensor_type.HasField("shape"):
            default = defaults[value.name]
            unknown = [None] * len(default.dims)
            value = onnx.helper.make_tensor_value_info(value.name, default.data_type, unknown)
        fed.append(value)
    names = [value.name for value in fed]
    if unknown_names := sorted(set(shapes) - set(names)):
        raise InputError(f"shapes names {unknown_names}; the inputs are {names}")
    return fed


def declared_shape(tensor: onnx.TypeProto.Tensor) -> list[int | str | None] | None:
    """None stands for a dimension, or a whole shape, that the model leaves open."""
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else None
        if dim.dim_param in ("", "?", "-1")
        else dim.dim_param
        for dim in tensor.shape.dim
    ]


def input_shape(value: onnx.ValueInfoProto, shapes: Shapes) -> Sequence[int | str | None]:
    """The shape to compile a tensor input for, or an optional one."""
    kind = value.type
    if kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    shape = shapes.get(value.name, declared_shape(kind.tensor_type))
    if shape is None:
        raise UnknownRankError(f"input {value.name!r} declares no rank: give its shape")
    return shape
