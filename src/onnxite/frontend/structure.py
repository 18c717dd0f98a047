"""A graph's or a function's nodes: those that its outputs need, in an order that works."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxite.errors import ModelError, UnsupportedError
from onnxite.frontend.limits import MAX_NESTING
from onnxite.frontend.onnx_core import pb
from onnxite.frontend.tensors import Stored


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise UnsupportedError(f"subgraphs and functions are nested more than {MAX_NESTING} deep")


class Node:
    def __init__(
        self, proto: pb.NodeProto, depth: int, siblings: Sequence[pb.NodeProto] = ()
    ) -> None:
        self.proto, self.domain, self.op = proto, domain_of(proto.domain), proto.op_type
        self.inputs, self.outputs = list(proto.input), list(proto.output)
        self._depth, self._siblings = depth, siblings
        for name in (self.op, self.domain, *(attribute.name for attribute in proto.attribute)):
            if isinstance(name, bytes):  # as protobuf gives a string that does not decode
                raise ModelError(f"{self}: the name {name!r} is not UTF-8")

    @cached_property
    def graphs(self) -> dict[str, Body]:
        if (self.domain, self.op) == ("ai.onnx.preview.training", "Gradient"):
            return {"forward": self._differentiated()}
        return {
            attribute.name: read_graph(attribute.g, depth=self._depth + 1)
            for attribute in self.proto.attribute
            if attribute.type == attribute.GRAPH and not attribute.ref_attr_name
        }

    def _differentiated(self) -> Body:
        """Gradient names a part of the graph around it, which is a subgraph in all but form."""
        check_nesting(self._depth + 1)
        named = {a.name: a.strings or [a.s] for a in self.proto.attribute}
        xs, zs, y = (
            [s.decode(errors="replace") for s in named.get(key, ()) if s]
            for key in ("xs", "zs", "y")
        )
        others = [proto for proto in self._siblings if proto != self.proto]
        between = [proto for proto in others if {*xs, *zs}.isdisjoint(proto.output)]
        return arrange([Node(p, self._depth + 1, others) for p in between], [*xs, *zs], y, {})

    @cached_property
    def uses(self) -> list[str]:
        """Its inputs, and the outer values that its subgraphs read."""
        captured = [name for body in self.graphs.values() for name in body.captures]
        return [name for name in dict.fromkeys((*self.inputs, *captured)) if name]

    def __str__(self) -> str:
        return f"{self.op} {self.proto.name or next(filter(None, self.outputs), '')!r}"


@dataclass(frozen=True, eq=False)
class Body:
    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Sequence[Node]
    constants: dict[str, Stored]
    captures: dict[str, str]  # each name that it uses and does not define, and the first user
    declared: Sequence[pb.ValueInfoProto] = ()  # the inputs' types, which a function lacks
    declared_outputs: Sequence[pb.ValueInfoProto] = ()

    @cached_property
    def last_uses(self) -> dict[str, int]:
        """The position of the last node to use each name; past the end for an output."""
        last = {name: i for i, node in enumerate(self.nodes) for name in node.uses}
        return last | dict.fromkeys(self.outputs, len(self.nodes))

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.graphs.values():
                yield from body.walk()


def _producers(nodes: Iterable[Node], given: Collection[str]) -> dict[str, Node]:
    producers: dict[str, Node] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in producers or name in given:
                raise ModelError(f"{node}: its output {name!r} is defined more than once")
            producers[name] = node
    return producers


def _needed(outputs: Iterable[str], producers: dict[str, Node]) -> set[Node]:
    needed: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = producers.get(pending.pop())
        if node is not None and node not in needed:
            needed.add(node)
            pending += node.uses
    return needed


def _sorted(nodes: Iterable[Node], producers: dict[str, Node]) -> list[Node]:
    """Each node after those it uses. Nodes that are in order already stay as they are."""
    done: dict[Node, None] = {}
    for first in nodes:
        path = {} if first in done else {first: iter(first.uses)}
        while path:
            node, uses = next(reversed(path.items()))
            name = next((n for n in uses if n in producers and producers[n] not in done), None)
            if name is None:
                done[path.popitem()[0]] = None
            elif producers[name] in path:
                raise ModelError(
                    f"the graph has a cycle: {node} uses {name!r}, which depends on it"
                )
            else:
                path[producers[name]] = iter(producers[name].uses)
    return list(done)


def arrange(
    nodes: Sequence[Node],
    inputs: Sequence[str],
    outputs: Sequence[str],
    constants: dict[str, Stored],
) -> Body:
    given = {*inputs, *constants}
    producers = _producers(nodes, given)
    needed = _needed(outputs, producers)
    ordered = _sorted((node for node in nodes if node in needed), producers)
    users: dict[str, Node | None] = dict.fromkeys(filter(None, outputs))
    users |= {name: node for node in reversed(ordered) for name in node.uses}
    captures = {
        name: str(user or "")
        for name, user in users.items()
        if name not in given and name not in producers
    }
    used = {name: tensor for name, tensor in constants.items() if name in users}
    return Body(inputs, outputs, ordered, used, captures)


def initializers(graph: pb.GraphProto) -> dict[str, Stored]:
    dense: dict[str, Stored] = {tensor.name: tensor for tensor in graph.initializer}
    return dense | {tensor.values.name: tensor for tensor in graph.sparse_initializer}


def read_graph(graph: pb.GraphProto, outputs: Sequence[str] | None = None, depth: int = 0) -> Body:
    check_nesting(depth)
    constants = initializers(graph)
    declared = [value for value in graph.input if value.name not in constants]
    body = arrange(
        [Node(proto, depth, graph.node) for proto in graph.node],
        [value.name for value in declared],
        [value.name for value in graph.output] if outputs is None else outputs,
        constants,
    )
    return replace(body, declared=declared, declared_outputs=graph.output)


def read_function(function: pb.FunctionProto) -> Body:
    nodes = [Node(proto, 0, function.node) for proto in function.node]
    return arrange(nodes, list(function.input), list(function.output), {})


def require_closed(body: Body) -> None:
    """A model's graph and a function have no outer values to read."""
    for name, user in body.captures.items():
        if user:
            raise ModelError(f"{user}: its input {name!r} is not defined")
        raise ModelError(f"the output {name!r} is not defined")
