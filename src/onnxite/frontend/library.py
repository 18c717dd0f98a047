"""What each node of a model means: its opsets, its own functions, and the registered operators."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from onnxite.custom import find_custom
from onnxite.errors import ModelError, UnsupportedError
from onnxite.frontend.limits import MAX_NODES
from onnxite.frontend.onnx_core import pb
from onnxite.frontend.schemas import find_schema
from onnxite.frontend.structure import (
    Body,
    Node,
    check_nesting,
    domain_of,
    read_function,
    read_graph,
    require_closed,
)
from onnxite.ops.registry import lookup

Opsets = Mapping[str, int]

OLDEST_OPSET = 7
# What `ops` implements. A newer `onnx` may know later opsets, whose meanings may have changed.
NEWEST: Opsets = {
    "": 29,
    "ai.onnx.ml": 5,
    "ai.onnx.preview": 1,
    "ai.onnx.preview.training": 1,
    "ai.onnx.training": 1,
}


def read_opsets(imports: Iterable[pb.OperatorSetIdProto], outer: Opsets) -> Opsets:
    return {**outer, **{domain_of(entry.domain): entry.version for entry in imports}}


def opset_of(node: Node, opsets: Opsets) -> int:
    return opsets.get(node.domain, NEWEST.get(node.domain, 1))


def model_opsets(model: pb.ModelProto) -> Opsets:
    if model.opset_import:
        return read_opsets(model.opset_import, {})
    if not 0 < model.ir_version < 3:
        raise ModelError("the model imports no opset")
    return {"": 1}


def upgraded(model: pb.ModelProto, outputs: Sequence[str]) -> pb.ModelProto:
    """The model, converted if it uses a meaning that ended before the oldest opset we implement."""
    opset = model_opsets(model).get("", OLDEST_OPSET)
    if opset >= OLDEST_OPSET:
        return model
    body = read_graph(model.graph, outputs)
    used = {node.op for node in body.walk() if not node.domain}
    if not any((s := find_schema("", op, OLDEST_OPSET)) and s.since > opset for op in used):
        return model
    require_closed(body)
    ordered = pb.ModelProto()
    ordered.CopyFrom(model)
    del ordered.graph.node[:]
    ordered.graph.node.extend(node.proto for node in body.nodes)
    declared = {value.name: value for value in model.graph.output}
    del ordered.graph.output[:]
    ordered.graph.output.extend(declared.get(n, pb.ValueInfoProto(name=n)) for n in outputs)
    if not ordered.opset_import:
        ordered.opset_import.add(domain="", version=opset)
    from onnx import version_converter

    try:
        return version_converter.convert_version(ordered, OLDEST_OPSET)
    except Exception as error:  # the converter raises many kinds
        raise UnsupportedError(
            f"opset {opset} is below {OLDEST_OPSET}, and ONNX cannot convert the model: {error}"
        ) from None


class Function:
    def __init__(self, proto: pb.FunctionProto, opsets: Opsets) -> None:
        self.proto, self.opsets = proto, read_opsets(proto.opset_import, opsets)
        self.name = f"{proto.domain}.{proto.name}".lstrip(".")

    @cached_property
    def body(self) -> Body:
        return read_function(self.proto)

    @cached_property
    def defaults(self) -> Node:
        """A call that has just the attributes' default values."""
        return Node(pb.NodeProto(attribute=self.proto.attribute_proto), 0)


class Library:
    def __init__(self, model: pb.ModelProto) -> None:
        self.opsets = model_opsets(model)
        self._functions = {
            (domain_of(f.domain), f.name, f.overload): Function(f, self.opsets)
            for f in model.functions
        }

    def function(self, node: Node, opset: int) -> Function | None:
        """The model's own definition of the node. ONNX's operators and the user's come first."""
        found = self._functions.get((node.domain, node.op, node.proto.overload))
        if found is None or find_custom(node.domain, node.op):
            return None
        return None if find_schema(node.domain, node.op, opset) else found

    def survey(self, main: Body) -> int:
        """Refuse, before any work, a model that is too large or has operators that we lack.

        Returns its number of nodes once its functions are inlined.
        """
        unsupported: set[str] = set()
        sizes: dict[Function, int] = {}

        def size(body: Body, opsets: Opsets, callers: tuple[Function, ...]) -> int:
            total = 0
            for node in body.walk():
                opset = opset_of(node, opsets)
                if opset > NEWEST.get(node.domain, opset):
                    raise UnsupportedError(
                        f"opset {opset} of {node.domain or 'ai.onnx'} is newer than "
                        f"{NEWEST[node.domain]}, the newest that Onnxite knows"
                    )
                function = self.function(node, opset)
                if function is None and not is_supported(node.domain, node.op, opset):
                    unsupported.add(_label(node, opset))
                total += 1 if function is None else 1 + called(function, callers)
            if total > MAX_NODES:
                raise UnsupportedError(
                    f"the model has more than {MAX_NODES:,} nodes once its functions are inlined"
                )
            return total

        def called(function: Function, callers: tuple[Function, ...]) -> int:
            if function in callers:
                cycle = " -> ".join(f.name for f in (*callers[callers.index(function) :], function))
                raise ModelError(f"a function is recursive: {cycle}")
            if function not in sizes:
                check_nesting(len(callers) + 1)
                try:
                    require_closed(function.body)
                except ModelError as error:
                    raise ModelError(f"function {function.name}: {error}") from None
                sizes[function] = size(function.body, function.opsets, (*callers, function))
            return sizes[function]

        count = size(main, self.opsets, ())
        if unsupported:
            raise UnsupportedError(f"unsupported operators: {', '.join(sorted(unsupported))}")
        return count


def is_supported(domain: str, op: str, opset: int) -> bool:
    schema = find_schema(domain, op, opset)
    return lookup(domain, op, opset) is not None or bool(schema and schema.has_body)


def _label(node: Node, opset: int) -> str:
    name = f"{node.domain}.{node.op}".lstrip(".")
    if not find_schema(node.domain, node.op, opset) and find_schema(
        node.domain, node.op, NEWEST.get(node.domain, 1)
    ):
        return f"{name} (not in opset {opset})"
    return f"{name}:{node.proto.overload}" if node.proto.overload else name
