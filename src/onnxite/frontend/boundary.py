"""A model's inputs and outputs, of any ONNX type, as a graph's plain tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnxite import symbolic as sym
from onnxite.dtypes import DType, as_dtype, object_
from onnxite.errors import ModelError, UnsupportedError
from onnxite.frontend.inputs import Shapes, declared_shape, input_shape
from onnxite.frontend.limits import MAX_RANK
from onnxite.frontend.onnx_core import pb
from onnxite.graph import Graph, Tensor
from onnxite.graph.boundary import Boundary, describe
from onnxite.graph.tracer import current
from onnxite.ops.control.containers import Value
from onnxite.ops.control.forms import ANY_SHAPE, Form, form_of
from onnxite.runtime.signature import Signature, TensorInfo


def _element(tensor: pb.TypeProto.Tensor) -> DType:
    if tensor.elem_type <= 0:
        raise ModelError("it has no element type")
    return as_dtype(tensor.elem_type)


def read_type(kind: pb.TypeProto) -> Form:
    """Of a shape, only the rank is taken: models misstate the rest for what containers hold.

    Maps, and sequences of them, are single Python objects.
    """
    which, item = kind.WhichOneof("value"), kind.sequence_type.elem_type
    if which == "optional_type":
        return replace(read_type(kind.optional_type.elem_type), optional=True)
    if which == "map_type" or item.HasField("map_type"):
        return Form(object_, {0: ()})
    if which == "tensor_type" or item.HasField("tensor_type"):
        is_sequence = which == "sequence_type"
        tensor = (item if is_sequence else kind).tensor_type
        # Exporters write an empty shape where they mean to give none.
        rank = len(declared_shape(tensor) or ())
        return Form(_element(tensor), {rank: (None,) * rank} if rank else ANY_SHAPE, is_sequence)
    if which is None:
        raise ModelError("it has no type")
    inner = f" of {item.WhichOneof('value')}" if which == "sequence_type" else ""
    raise UnsupportedError(f"a {which}{inner} is not supported".replace("_type", ""))


def _describe(name: str, form: Form) -> TensorInfo:
    shape = None
    if len(form.shapes) == 1:
        (dims,) = form.shapes.values()
        shape = tuple("?" if n is None else n if isinstance(n, int) else sym.show(n) for n in dims)
    return TensorInfo(name, form.dtype.name, shape, form.sequence, form.optional)


class ModelBoundary:
    def __init__(self) -> None:
        self._boundary = Boundary()
        self._inputs: list[TensorInfo] = []

    def input(self, declared: pb.ValueInfoProto, shapes: Shapes) -> Value:
        name = declared.name
        if any(info.name == name for info in self._inputs):
            raise ModelError(f"input {name!r} is declared more than once")
        try:
            form = read_type(declared.type)
        except (ModelError, UnsupportedError) as error:
            raise type(error)(f"input {name!r}: {error}") from None
        if form.dtype is object_ and not form.optional:
            tensor = self._tensor(name, object_, ())
            if values := declared.type.map_type.value_type.tensor_type.elem_type:
                current().remember(("map values", tensor), as_dtype(values))
            return tensor
        if not form.sequence and not form.optional:
            return self._tensor(name, form.dtype, input_shape(declared, shapes))
        if name in shapes:
            form = replace(form, shapes={len(shapes[name]): (None,) * len(shapes[name])})
        self._inputs.append(_describe(name, form))
        ports = [
            self._boundary.input(
                f"{name} (part {i})", dtype, [n if isinstance(n, int) else None for n in shape]
            )
            for i, (dtype, shape) in enumerate(form.ports)
        ]
        return form.rebuild(iter(ports))

    def _tensor(self, name: str, dtype: DType, shape: Sequence[int | str | None]) -> Tensor:
        if len(shape) > MAX_RANK:
            raise UnsupportedError(f"input {name!r} has rank {len(shape)}; the limit is {MAX_RANK}")
        tensor = self._boundary.input(name, dtype, shape)
        self._inputs.append(describe(name, tensor))
        return tensor

    def finish(self, outputs: Sequence[tuple[str, Value]], metadata: Mapping[str, str]) -> Graph:
        infos, ports = [], []
        for name, value in outputs:
            form = replace(form_of(value), items=None)
            infos.append(_describe(name, form))
            ports += [(name, x) for x in form.flatten(value)]
        signature = Signature(tuple(self._inputs), tuple(infos), dict(metadata))
        return replace(self._boundary.finish(ports), signature=signature)
