"""An ONNX graph, traced through the operator library."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from onnxite.custom import find_custom
from onnxite.dtypes import as_dtype
from onnxite.errors import InputError, ModelError, OnnxiteError, ShapeError, UnsupportedError
from onnxite.frontend.boundary import ModelBoundary, read_type
from onnxite.frontend.channel_blocks import channel_block
from onnxite.frontend.forks import Path, Scope, with_known_lengths
from onnxite.frontend.inputs import Shapes, declared_shape, fed_inputs
from onnxite.frontend.library import Function, Library, Opsets, opset_of, upgraded
from onnxite.frontend.limits import MAX_NODES, MAX_RANK, MAX_TRACES_PER_NODE, SPARE_TRACES
from onnxite.frontend.onnx_core import pb
from onnxite.frontend.repeats import traced_once
from onnxite.frontend.schemas import Schema, find_schema
from onnxite.frontend.structure import (
    Body,
    Node,
    check_nesting,
    initializers,
    read_graph,
    require_closed,
)
from onnxite.frontend.tensors import Stored, contents_of, to_array
from onnxite.graph import Graph, Tensor, constant
from onnxite.graph.boundary import tracing
from onnxite.graph.tracer import current
from onnxite.ops.control.containers import Listed, Maybe, Packed, Value
from onnxite.ops.control.subgraphs import Declared, DeclaredTensor, Subgraph, squeeze_to_any_rank
from onnxite.ops.registry import Operator, lookup
from onnxite.runtime.pairs import state_pairs
from onnxite.target import Target, host

Operands = Sequence[Value | None]

_Kind = pb.AttributeProto
_SINGLE = {
    _Kind.FLOAT: "f", _Kind.INT: "i", _Kind.STRING: "s", _Kind.TENSOR: "t", _Kind.GRAPH: "g",
    _Kind.SPARSE_TENSOR: "sparse_tensor", _Kind.TYPE_PROTO: "tp",
}  # fmt: skip


def _held(attribute: pb.AttributeProto) -> Any:
    if attribute.type in _SINGLE:
        return getattr(attribute, _SINGLE[attribute.type])
    if attribute.type == _Kind.UNDEFINED:
        return None
    return list(getattr(attribute, _Kind.AttributeType.Name(attribute.type).lower()))


class Attribute:
    """Read on first use, and once: it may hold weights."""

    def __init__(self, proto: pb.AttributeProto, graph: Subgraph | None = None) -> None:
        self.proto, self._graph = proto, graph

    @cached_property
    def value(self) -> Any:
        def plain(item: Any) -> Any:
            if isinstance(item, Stored):
                return to_array(item)
            if isinstance(item, pb.TypeProto):
                return read_type(item)
            return item.decode() if isinstance(item, bytes) else item

        try:
            value = self._graph or _held(self.proto)
            if not isinstance(value, list):
                return plain(value)
            return value if value and type(value[0]) in (int, float) else list(map(plain, value))
        except ValueError as error:
            raise ModelError(f"its attribute {self.proto.name!r} is malformed: {error}") from None

    @property
    def literal(self) -> Any:
        """For Constant, which leaves a large tensor in its file."""
        return contents_of(self.proto.t) if self.proto.type == self.proto.TENSOR else self.value


class Call(NamedTuple):
    node: Node
    opset: int
    inputs: Operands
    attributes: dict[str, Attribute]


@dataclass(frozen=True)
class Frame:
    """What the nodes of one graph or function call share."""

    opsets: Opsets
    attributes: Mapping[str, Attribute] = field(default_factory=dict)  # that they may refer to
    depth: int = 0
    is_expansion: bool = False  # ONNX wrote them, so errors speak of the node that they replace


class Importer:
    def __init__(
        self, library: Library, count: int, facts: Mapping[str, Any], types: Mapping[str, int]
    ) -> None:
        """`count` is the model's number of nodes. An operator may ask for `facts` by name.

        `types` has the element types that the main graph declares for its values.
        """
        self._facts, self._types = facts, types
        self._library, self._traced = library, 0
        self._traces_left = SPARE_TRACES + MAX_TRACES_PER_NODE * count
        # A body may be traced many times, and its weights must not multiply.
        self._constants: dict[tuple[Body, str], Tensor] = {}
        self._literals: dict[tuple[Attribute, ...], Operands] = {}
        self._attributes: dict[tuple[Node, str], Attribute] = {}

    def run(self, body: Body, scope: Scope, frame: Frame) -> list[Value | None]:
        """The body's outputs. `scope` holds its inputs, and takes its other values."""
        check_nesting(frame.depth)
        for name, stored in body.constants.items():
            if name not in scope.maps[0]:
                if (body, name) not in self._constants:
                    self._constants[body, name] = constant(contents_of(stored), name=name)
                scope[name] = self._constants[body, name]
        path, last_uses = Path(scope, partial(self._apply, frame=frame)), body.last_uses
        for position, node in enumerate(body.nodes):
            path.feed(node, lambda name, now=position: last_uses.get(name, -1) > now)  # type: ignore[misc]
        path.close()
        return [scope[name] if name else None for name in body.outputs]

    def _subgraph(self, body: Body, scope: Scope, frame: Frame) -> Subgraph:
        def call(inputs: Sequence[Value]) -> list[Value]:
            if len(inputs) != len(body.inputs):
                raise ModelError(f"its subgraph takes {len(body.inputs)} inputs, not {len(inputs)}")
            inner = scope.new_child(dict(zip(body.inputs, inputs, strict=True)))
            results = self.run(body, inner, replace(frame, depth=frame.depth + 1))
            if any(value is None for value in results):
                raise ModelError("an output of its subgraph is not defined")
            return [value for value in results if value is not None]

        types = [(value.name, value.type.tensor_type) for value in body.declared]
        declared = [Declared(name, t.elem_type, declared_shape(t) or ()) for name, t in types]
        results = [*map(_declared_tensor, body.declared_outputs)]
        return Subgraph(call, declared or [*map(Declared, body.inputs)], len(body.outputs), results)

    def _read_attributes(self, node: Node, scope: Scope, frame: Frame) -> dict[str, Attribute]:
        found = {}
        for proto in node.proto.attribute:
            name = proto.name
            if proto.ref_attr_name:
                if proto.ref_attr_name in frame.attributes:
                    found[name] = frame.attributes[proto.ref_attr_name]
            elif name in node.graphs:
                found[name] = Attribute(proto, self._subgraph(node.graphs[name], scope, frame))
            elif not name.startswith("__"):  # ONNX sets those aside for tools
                found[name] = self._attributes.setdefault((node, name), Attribute(proto))
        return found

    def _apply(self, node: Node, scope: Scope, frame: Frame) -> None:
        self._traced += 1
        if self._traced > MAX_NODES:
            raise UnsupportedError(f"the model expands to more than {MAX_NODES:,} nodes")
        self._traces_left -= not frame.is_expansion
        if self._traces_left < 0:
            raise UnsupportedError(
                "too many ranks or shapes depend on branches and loops: the model's nodes would "
                f"be compiled more than {MAX_TRACES_PER_NODE} times each"
            )
        tracer, opset = current(), opset_of(node, frame.opsets)
        outer, label = tracer.origin, f"{node} (opset {opset})"
        tracer.origin = outer if frame.is_expansion else label
        try:
            inputs = [scope[name] if name else None for name in node.inputs]
            while inputs and inputs[-1] is None:
                inputs.pop()
            call = Call(node, opset, inputs, self._read_attributes(node, scope, frame))
            _define(node, self._evaluate(call, scope, frame), scope)
        except OnnxiteError as error:
            if frame.is_expansion:
                raise
            raise type(error)(f"{label}: {error}") from error.__cause__
        finally:
            tracer.origin = outer

    def _evaluate(self, call: Call, scope: Scope, frame: Frame) -> Operands:
        node, opset = call.node, call.opset
        if (function := self._library.function(node, opset)) is not None:
            return self._inline(function, call, ChainMap(), frame)
        trace = partial(self._trace, call, scope, frame)
        if node.domain or frame.is_expansion or find_custom("", node.op):
            return trace()
        results = [self._types.get(name, 0) if name else None for name in node.outputs]
        return traced_once(trace, (node.op, opset, *results), call.inputs, _protos(call).items())

    def _trace(self, call: Call, scope: Scope, frame: Frame) -> Operands:
        node, opset = call.node, call.opset
        schema, protos = find_schema(node.domain, node.op, opset), _protos(call)
        if schema is not None and not frame.is_expansion:
            schema.check_node(node, call.inputs, protos)
            schema.check_types(call.inputs)
        inputs = [_operand(value, i, schema) for i, value in enumerate(call.inputs)]
        call = call._replace(inputs=inputs)
        if (operator := lookup(node.domain, node.op, opset)) is not None:
            if (node.domain, node.op) != ("", "Constant"):
                return self._operate(operator, call, scope, frame)
            key = tuple(call.attributes.values())
            if key not in self._literals:
                self._literals[key] = self._operate(operator, call, scope, frame)
            return self._literals[key]
        if schema is None or not schema.has_body:
            raise UnsupportedError(f"it needs the unsupported operator {node.op}")
        function = Function(schema.expand(node, opset, inputs, protos), frame.opsets)
        defaults = {name: Attribute(proto) for name, proto in schema.defaults.items()}
        call = call._replace(attributes=defaults | call.attributes)
        # The expansion may hold the node's subgraphs, which read outer values.
        return self._inline(function, call, scope, replace(frame, is_expansion=True))

    def _inline(self, function: Function, call: Call, outer: Scope, frame: Frame) -> Operands:
        body = function.body
        if len(call.inputs) > len(body.inputs):
            raise ModelError(f"it has {len(call.inputs)} inputs, and takes {len(body.inputs)}")
        given: dict[str, Value | None] = dict.fromkeys(body.inputs)
        scope = outer.new_child(given | dict(zip(body.inputs, call.inputs, strict=False)))
        inner = Frame(function.opsets, {}, frame.depth + 1, frame.is_expansion)
        defaults = self._read_attributes(function.defaults, scope, inner)
        return self.run(body, scope, replace(inner, attributes=defaults | call.attributes))

    def _operate(self, operator: Operator, call: Call, scope: Scope, frame: Frame) -> Operands:
        node, inputs = call.node, call.inputs
        is_literal = (node.domain, node.op) == ("", "Constant")
        keywords = {k: x.literal if is_literal else x.value for k, x in call.attributes.items()}
        for name in node.graphs.keys() - keywords.keys():
            keywords[name] = self._subgraph(node.graphs[name], scope, frame)
        context = {"opset": call.opset, "outputs": len(node.outputs), **self._facts}
        context["declared_types"] = [self._types.get(name, 0) for name in node.outputs]
        keywords |= {k: v for k, v in context.items() if k in operator.parameters.parameters}
        if misfit := operator.misfit(len(inputs), tuple(keywords)):
            raise ModelError(f"its inputs or attributes do not fit: {misfit}")
        function = operator.function
        if (node.domain, node.op) == ("", "Squeeze"):
            function = squeeze_to_any_rank
        return with_known_lengths(partial(_call, function, keywords), inputs)


def _call(function: Callable[..., Any], keywords: dict[str, Any], inputs: Operands) -> list[Value]:
    try:
        result = function(*inputs, **keywords)
    except (OnnxiteError, MemoryError):
        raise
    except Exception as error:
        # Operators take for granted what valid nodes have, such as a stride for each axis.
        operands = "    ".join(str(x) for x in inputs if isinstance(x, Tensor))
        cause = f"{type(error).__name__}: {error}"
        raise ShapeError(f"its inputs or attributes do not fit ({cause})\n  {operands}") from error
    return list(result) if isinstance(result, tuple) else [result]


def _declared_tensor(value: pb.ValueInfoProto) -> DeclaredTensor | None:
    tensor = value.type.tensor_type
    return (as_dtype(tensor.elem_type), declared_shape(tensor) or ()) if tensor.elem_type else None


def _protos(call: Call) -> dict[str, pb.AttributeProto]:
    return {name: attribute.proto for name, attribute in call.attributes.items()}


def _operand(value: Value | None, position: int, schema: Schema | None) -> Value | None:
    """A loop's state is optional on every trip if it is on the first, so a plain use unwraps it."""
    if isinstance(value, Maybe) and not (schema and schema.takes_optional(position)):
        value = value.get()
    if schema is None and isinstance(value, Listed | Packed):
        raise ModelError(f"its input {position} is a sequence, not a tensor")
    return value


def _define(node: Node, results: Operands, scope: Scope) -> None:
    for position, name in enumerate(node.outputs):
        if not name:
            continue
        value = results[position] if position < len(results) else None
        if value is None:
            raise ModelError(f"it gives no value for its output {name!r}")
        if isinstance(value, Tensor):
            if value.rank > MAX_RANK:
                raise UnsupportedError(f"its result has rank {value.rank}; the limit is {MAX_RANK}")
            value.name = value.name or name
        scope[name] = value


def _chosen(graph: pb.GraphProto, outputs: Sequence[str] | None) -> list[str]:
    if outputs is None:
        if not graph.output or not all(value.name for value in graph.output):
            raise ModelError("the graph has no outputs, or one with no name")
        return [value.name for value in graph.output]
    if isinstance(outputs, str) or not outputs:
        raise InputError(f"outputs must be a list of one or more names, got {outputs!r}")
    known = {name for node in graph.node for name in node.output if name}
    known |= {*initializers(graph), *[value.name for value in graph.input]}
    if unknown := [name for name in outputs if name not in known]:
        raise InputError(f"outputs names {unknown}, which the model's graph does not define")
    return list(outputs)


def import_model(
    model: pb.ModelProto,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    target: Target | None = None,
    state: Mapping[str, str] | bool = False,
) -> Graph:
    """The model's graph, with only the nodes that its outputs need.

    `shapes` replaces the declared shapes of the inputs that it names. `outputs` replaces the
    declared outputs with any of the main graph's values. `target`, by default the host, settles
    what ONNX Runtime leaves to the CPU. `state` pairs inputs with outputs that share their memory.
    """
    names, shapes = _chosen(model.graph, outputs), shapes or {}
    inputs, metadata = fed_inputs(model, shapes), {e.key: e.value for e in model.metadata_props}
    model = upgraded(model, names)
    body, library = read_graph(model.graph, names), Library(model)
    require_closed(body)
    count = library.survey(body)
    facts = {"channel_block": channel_block(model, target or host())}
    declared = (*model.graph.value_info, *model.graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in declared}
    with tracing():
        boundary = ModelBoundary()
        scope: Scope = ChainMap({value.name: boundary.input(value, shapes) for value in inputs})
        for name in state_pairs(state, [value.name for value in inputs], names):
            current().remember(("state", id(scope[name])), True)
        results = Importer(library, count, facts, types).run(body, scope, Frame(library.opsets))
        named = [(name, x) for name, x in zip(names, results, strict=True) if x is not None]
        return boundary.finish(named, metadata)
