"""What ONNX's schemas say of a node: whether it is well formed, and what it expands to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from onnxite.dtypes import object_
from onnxite.errors import ModelError, UnsupportedError
from onnxite.frontend.inputs import tensor_type
from onnxite.frontend.onnx_core import defs, pb
from onnxite.frontend.structure import Node
from onnxite.graph import Tensor
from onnxite.ops.control.containers import Listed, Maybe, Packed, Value
from onnxite.symbolic import show

Attributes = Mapping[str, pb.AttributeProto]

_TENSOR_NAMES = {
    number: f"tensor({name.lower()})" for name, number in pb.TensorProto.DataType.items()
}


class Formal(NamedTuple):
    name: str
    types: frozenset[str]
    variable: str | None  # inputs that share one have the same type
    required: bool


class Schema:
    """An `OpSchema`, read once: each access to one builds its fields anew."""

    def __init__(self, schema: Any) -> None:  # ONNX's stub for `OpSchema` is incomplete
        self._schema, self.since = schema, schema.since_version
        self.has_body = schema.has_function or schema.has_context_dependent_function
        self._attributes = {k: (int(a.type), a.required) for k, a in schema.attributes.items()}
        self._inputs = [
            Formal(
                formal.name,
                frozenset(formal.types),
                formal.type_str if formal.is_homogeneous else None,
                formal.option == defs.OpSchema.FormalParameterOption.Single,
            )
            for formal in schema.inputs
        ]
        self._most, self._most_outputs = schema.max_input, schema.max_output

    @cached_property
    def defaults(self) -> Attributes:
        """The public `default_value` parses these bytes too, but only `import onnx` defines it."""
        parse = pb.AttributeProto.FromString
        given = {name: parse(a._default_value) for name, a in self._schema.attributes.items()}
        return {name: default for name, default in given.items() if default.type}

    def _formal(self, position: int) -> Formal:
        return self._inputs[min(position, len(self._inputs) - 1)]

    def takes_optional(self, position: int) -> bool:
        return any(name.startswith("optional") for name in self._formal(position).types)

    def check_node(self, node: Node, inputs: Sequence[object], attributes: Attributes) -> None:
        if len(inputs) > self._most:
            raise ModelError(f"it has {len(inputs)} inputs, and takes at most {self._most}")
        if any(node.outputs[self._most_outputs :]):
            raise ModelError(
                f"it has {len(node.outputs)} outputs, and gives at most {self._most_outputs}"
            )
        for position, formal in enumerate(self._inputs):
            if formal.required and (position >= len(inputs) or inputs[position] is None):
                raise ModelError(f"its input {formal.name!r} is missing")
        kind = pb.AttributeProto.AttributeType.Name
        for name, (expected, required) in self._attributes.items():
            if name not in attributes:
                if required:
                    raise ModelError(f"its attribute {name!r} is missing")
            elif attributes[name].type != expected:
                got = kind(attributes[name].type)
                raise ModelError(f"its attribute {name!r} must be {kind(expected)}, not {got}")
        if unknown := sorted(attributes.keys() - self._attributes.keys()):
            raise ModelError(f"it has no attribute {unknown[0]!r} in this opset")

    def check_types(self, inputs: Sequence[Value | None]) -> None:
        bound: dict[str, str] = {}
        for position, value in enumerate(inputs):
            if value is None or value.dtype is object_:
                continue
            formal, name = self._formal(position), _type_name(value)
            if name not in formal.types and f"optional({name})" not in formal.types:
                raise ModelError(f"its input {formal.name!r} cannot be a {name}")
            if formal.variable and bound.setdefault(formal.variable, name) != name:
                raise ModelError(f"its inputs differ in type: {bound[formal.variable]} and {name}")

    def expand(
        self, node: Node, opset: int, inputs: Sequence[Value | None], attributes: Attributes
    ) -> pb.FunctionProto:
        """The function that defines this use of the operator."""
        schema = self._schema
        fixed, varying = (
            schema.function_opset_versions,
            schema.context_dependent_function_opset_versions,
        )
        versions = sorted({*fixed, *varying})
        version = max((v for v in versions if v <= opset), default=versions[0])
        if version in varying:
            call = pb.NodeProto(op_type=node.op, domain=node.domain, output=node.outputs)
            call.input.extend(node.inputs[: len(inputs)])
            call.attribute.extend(_named({**self.defaults, **attributes}))
            types = [_type_proto(value).SerializeToString() for value in inputs]
            text = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        else:
            text = schema.get_function_with_opset_version(version)
        if not text:
            raise UnsupportedError("ONNX defines no expansion for these inputs and attributes")
        function = pb.FunctionProto()
        function.ParseFromString(text)
        return function


@cache
def find_schema(domain: str, op: str, opset: int) -> Schema | None:
    try:
        return Schema(defs.get_schema(op, opset, domain))
    except (defs.SchemaError, TypeError):
        return None


def _named(attributes: Attributes) -> Iterable[pb.AttributeProto]:
    """One that came by reference has the name that it had in the caller."""
    for name, attribute in attributes.items():
        copy = pb.AttributeProto()
        copy.CopyFrom(attribute)
        copy.name = name
        yield copy


def _type_name(value: Value) -> str:
    if isinstance(value, Maybe):
        return _type_name(value.value)
    name = _TENSOR_NAMES[value.dtype.onnx]
    return f"seq({name})" if isinstance(value, Listed | Packed) else name


def _type_proto(value: Value | None) -> pb.TypeProto:
    if not isinstance(value, Tensor):
        return pb.TypeProto()
    dims = [dim if isinstance(dim, int) else show(dim) for dim in value.shape]
    return tensor_type(value.dtype.onnx, dims)
