"""Which of a graph's declared inputs are fed at run time, and with what shapes.

The importer makes an input of each value in `fed_inputs(model, shapes)`, which hides any
initializer of that name, and gives a tensor among them the shape `input_shape(value, shapes)`.

`shapes` alone says which variant of a model is meant: it gives the rank of an input that declares
none, and makes a true input of an initializer that would otherwise be a constant.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxite.dtypes import as_dtype, object_
from onnxite.errors import InputError
from onnxite.frontend.onnx_core import pb
from onnxite.frontend.tensors import to_array
from onnxite.runtime.program import Declared
from onnxite.runtime.signature import Signature, TensorInfo

Shapes = Mapping[str, Sequence[int | str | None]]

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input
_FEW_ELEMENTS = 1024


class UnknownRankError(InputError):
    """An input declares no rank, and `shapes` gives none."""


def overridable(model: pb.ModelProto) -> dict[str, pb.TensorProto]:
    """The initializers that are only the default values of inputs."""
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return {}
    declared = {value.name for value in model.graph.input}
    return {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in declared}


def tensor_type(element: int, shape: Sequence[int | str | None] | None) -> pb.TypeProto:
    kind = pb.TypeProto()
    kind.tensor_type.elem_type = element
    if shape is not None:
        kind.tensor_type.shape.SetInParent()
        for dim in shape:
            field = "dim_param" if isinstance(dim, str) else "dim_value"
            kind.tensor_type.shape.dim.add(**{field: dim})
    return kind


def _inputs(model: pb.ModelProto) -> Iterator[pb.ValueInfoProto]:
    """The declared inputs. One that has a default and no rank takes its default's, and a
    sparse one is dense.
    """
    defaults = overridable(model)
    for value in model.graph.input:
        if value.type.HasField("sparse_tensor_type"):
            sparse = value.type.sparse_tensor_type
            shape = declared_shape(sparse)
            value = pb.ValueInfoProto(name=value.name, type=tensor_type(sparse.elem_type, shape))
        if value.name in defaults and not value.type.tensor_type.HasField("shape"):
            default = defaults[value.name]
            kind = tensor_type(default.data_type, [None] * len(default.dims))
            value = pb.ValueInfoProto(name=value.name, type=kind)
        yield value


def fed_inputs(model: pb.ModelProto, shapes: Shapes) -> list[pb.ValueInfoProto]:
    """The inputs of the compiled code, in the graph's order.

    A few small defaults are meant to be overridden, and stay inputs. More than that are weights
    that an exporter listed, and are worth folding and packing: they are constants.
    """
    graph, defaults = model.graph, overridable(model)
    are_few = sum(math.prod(tensor.dims) for tensor in defaults.values()) <= _FEW_ELEMENTS
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {tensor.values.name for tensor in graph.sparse_initializer}
    constants -= {name for name in defaults if are_few or name in shapes}
    fed = [value for value in _inputs(model) if value.name not in constants]
    names = [value.name for value in fed]
    if unknown_names := sorted(set(shapes) - set(names)):
        raise InputError(f"shapes names {unknown_names}; the inputs are {names}")
    return fed


def declared_shape(
    tensor: pb.TypeProto.Tensor | pb.TypeProto.SparseTensor,
) -> list[int | str | None] | None:
    """None stands for a dimension, or a whole shape, that the model leaves open."""
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else None
        if dim.dim_param in ("", "?", "-1") or isinstance(dim.dim_param, bytes)  # not UTF-8
        else dim.dim_param
        for dim in tensor.shape.dim
    ]


def input_shape(value: pb.ValueInfoProto, shapes: Shapes) -> Sequence[int | str | None]:
    """The shape to compile a tensor input for, or an optional one."""
    kind = value.type
    if kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    shape = shapes.get(value.name, declared_shape(kind.tensor_type))
    if shape is None:
        raise UnknownRankError(
            f"input {value.name!r} declares no rank, so it is compiled on first use: "
            "to compile it now, give its shape"
        )
    return shape


def sized_shapes(model: pb.ModelProto, sizes: Mapping[str, int]) -> Shapes:
    """The shapes of the inputs that have a dimension whose name or denotation is in `sizes`."""
    shapes = {}
    for value in model.graph.input if sizes else ():
        tensor = value.type.tensor_type
        given = [sizes.get(d.dim_param, sizes.get(d.denotation)) for d in tensor.shape.dim]
        if any(size is not None for size in given):
            pairs = zip(given, declared_shape(tensor) or (), strict=True)
            shapes[value.name] = [dim if size is None else size for size, dim in pairs]
    return shapes


def _describe(value: pb.ValueInfoProto, shapes: Shapes) -> TensorInfo:
    kind, name = value.type, value.name
    if optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    if kind.HasField("map_type"):
        return TensorInfo(name, object_.name, ())
    shape = shapes.get(name, declared_shape(kind.tensor_type))
    dims = tuple(f"{name}.{i}" if dim is None else dim for i, dim in enumerate(shape or ()))
    element = as_dtype(kind.tensor_type.elem_type or object_)
    return TensorInfo(name, element.name, None if shape is None else dims, sequence, optional)


def declared_signature(
    model: pb.ModelProto, shapes: Shapes, outputs: Sequence[str] | None
) -> Signature:
    """What the file claims, for a model that cannot be typed yet."""
    graph = model.graph
    known = {value.name: value for value in (*graph.value_info, *graph.output)}
    names = [value.name for value in graph.output] if outputs is None else outputs
    return Signature(
        tuple(_describe(value, shapes) for value in fed_inputs(model, shapes)),
        tuple(_describe(known.get(name, pb.ValueInfoProto(name=name)), {}) for name in names),
        {entry.key: entry.value for entry in model.metadata_props},
    )


def _spelled(kind: pb.TypeProto) -> str:
    def name(number: int) -> str:
        return str(pb.TensorProto.DataType.Name(as_dtype(number).onnx)).lower()

    if kind.HasField("sequence_type"):
        return f"seq({_spelled(kind.sequence_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({name(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
    return f"tensor({name(kind.tensor_type.elem_type)})"


def declared(model: pb.ModelProto, shapes: Shapes) -> Declared:
    defaults, fed = overridable(model), {value.name for value in fed_inputs(model, shapes)}
    about: dict[str, str | int] = {
        "producer_name": model.producer_name,
        "domain": model.domain,
        "version": model.model_version,
        "description": model.doc_string,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
    }
    return Declared(
        tuple(_describe(value, shapes) for value in _inputs(model) if value.name in defaults),
        {name: np.array(to_array(defaults[name])) for name in defaults if name in fed},
        about,
        {
            value.name: _spelled(value.type)
            for value in (*model.graph.input, *model.graph.output)
            if value.type.HasField("map_type")
            or value.type.sequence_type.elem_type.HasField("map_type")
        },
        output_shapes={
            value.name: tuple(shape)
            for value in model.graph.output
            if (shape := declared_shape(value.type.tensor_type))
        },
    )
