"""The primitives. Nodes are immutable: a pass builds new ones over the same tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

from onnxite.graph.tensor import Read, Tensor
from onnxite.loops import ir, parameter
from onnxite.symbolic import INT_MAX, Expr, Var, as_index, convert, find, ravel, substitute

ExprMap: TypeAlias = Callable[[Expr], Expr]

MAX_MEMORY = Var("max_memory", bounds=(1, INT_MAX), standard=True)  # the run's


@dataclass(frozen=True, eq=False, kw_only=True)
class Node:
    outputs: tuple[Tensor, ...] = ()
    operands: tuple[Tensor, ...] = ()  # used whole, as opposed to read by an expression
    regions: tuple[Region, ...] = ()
    origins: tuple[str, ...] = ()  # the model's nodes that it came from

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    @property
    def symbols_used(self) -> frozenset[Var]:
        """The variables of its expressions, but for those that it ranges over itself."""
        return frozenset(v for expr in self.expressions for v in expr.free)

    @property
    def binds(self) -> tuple[Var, ...]:
        """The symbols that take their values here."""
        return ()

    def map(self, change: ExprMap) -> Self:
        """The node with each of its own expressions changed."""
        return self

    def inputs(self) -> list[Tensor]:
        """The tensors that the node itself uses; its regions' are apart."""
        found = self.__dict__.get("_inputs")  # every pass asks; `cached_property` takes a lock
        if found is None:
            reads = [read.tensor for read in find(Read, *self.expressions)]
            found = self.__dict__["_inputs"] = tuple(dict.fromkeys((*self.operands, *reads)))
        return list(found)


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes in order. They may use any tensor or symbol defined before, inside or outside."""

    nodes: tuple[Node, ...]
    results: tuple[Tensor, ...]

    def walk(self) -> Iterator[Node]:
        """Every node in program order, nested ones before their owner."""
        for node in self.nodes:
            for region in node.regions:
                yield from region.walk()
            yield node

    def transform(self, change: Callable[[Region], Region]) -> Region:
        """`change` applied to every region, from the innermost out."""
        nodes = tuple(
            replace(node, regions=tuple(r.transform(change) for r in node.regions))
            if node.regions
            else node
            for node in self.nodes
        )
        return change(Region(nodes, self.results))


@dataclass(frozen=True, eq=False, kw_only=True)
class Producer(Node):
    """Writes each element of its one output, wherever in memory that is to lie."""

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Compute(Producer):
    """output[axes] = body. Maps, reindexing, gathers, windows and reductions are all this."""

    axes: tuple[Expr, ...]  # a variable for each dimension, or 0 where that is 1
    body: Expr

    def element(self, at: Sequence[Expr]) -> Expr:
        """The formula of one element."""
        pairs = zip(self.axes, at, strict=True)
        return substitute(self.body, {v: i for v, i in pairs if isinstance(v, Var)})

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.body,)

    @property
    def symbols_used(self) -> frozenset[Var]:
        return self.body.free.difference(self.axes)

    def map(self, change: ExprMap) -> Self:
        body = change(self.body)
        return self if body is self.body else replace(self, body=body)


@dataclass(frozen=True, eq=False, kw_only=True)
class BackEndNode(Producer, ABC):
    """What a back end's passes make of one or more `Compute` nodes."""

    @property
    def stages(self) -> tuple[Producer, ...]:
        """The nodes that run inside it."""
        return ()

    @abstractmethod
    def describe(self, text: Callable[[Expr], str], operands: str) -> str:
        """Its line in a printed graph."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Node):
    """The operands side by side. Their producers write them in place where they can."""

    axis: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Handwritten(Node):
    """Loops written by hand, run once for each `task`, in any order and perhaps at once.

    The first outputs start as copies of the operands. Each output is dense, in its buffer.
    """

    buffers: tuple[ir.Buffer, ...]
    task: Var
    work: Expr  # roughly, operations in each task
    body: tuple[ir.Stmt, ...]
    # If it has one store, which only overwrites: the element, in the loops' variables.
    overwrites: tuple[Expr, ...] = ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(e for stmt in ir.statements(self.body) for e in ir.operands(stmt))

    @property
    def symbols_used(self) -> frozenset[Var]:
        own = (self.task, *[buffer.address for buffer in self.buffers])
        return frozenset(ir.free_variables(self.body)).difference(own)

    def map(self, change: ExprMap) -> Self:
        return replace(self, body=tuple(ir.map_statements(self.body, change)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Update(Handwritten):
    """Overwrites a state in place, which first grows to the output's size. The operand is the state
    so far, if any of that is to stay. It runs even if nothing reads its output.
    """

    state: int

    def storing(self, output: Tensor, at: Sequence[Expr]) -> Update:
        """The same values, in another element of another tensor."""
        buffer = ir.Buffer(parameter("out"), output.dtype, as_index(output.size))
        body = tuple(ir.map_statements(self.body, lambda expr: expr))
        (store,) = (stmt for stmt in ir.statements(body) if isinstance(stmt, ir.Store))
        store.buffer, store.index = buffer, ravel(at, output.shape)
        store.value = convert(store.value, output.dtype)
        return replace(self, outputs=(output,), buffers=(buffer,), body=body, overwrites=tuple(at))


@dataclass(frozen=True, eq=False, kw_only=True)
class Bind(Node):
    """A symbol takes a value that depends on data."""

    symbol: Var
    value: Expr

    @property
    def binds(self) -> tuple[Var, ...]:
        return (self.symbol,)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.value,)

    def map(self, change: ExprMap) -> Self:
        return replace(self, value=change(self.value))


@dataclass(frozen=True, eq=False, kw_only=True)
class Check(Node):
    """Stop the run unless `condition` holds. `message` is a format string over `values`."""

    condition: Expr
    message: str
    values: tuple[Expr, ...] = ()
    kind: Literal["input", "run", "assumption"] = "run"

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.condition, *self.values)

    def map(self, change: ExprMap) -> Self:
        values = tuple(map(change, self.values))
        return replace(self, condition=change(self.condition), values=values)


@dataclass(frozen=True, eq=False, kw_only=True)
class Draw(Node):
    """An int64 scalar that is new each time the node runs: the key of a random operator."""

    repeatable: bool  # whether every run of the model sees the same series


@dataclass(frozen=True, eq=False, kw_only=True)
class Defining(Node):
    """A node that learns some of its outputs' dimensions as it runs."""

    symbols: tuple[Var, ...] = ()

    @property
    def binds(self) -> tuple[Var, ...]:
        return self.symbols


@dataclass(frozen=True, eq=False, kw_only=True)
class If(Defining):
    """The results of the first region if `condition` holds, else those of the second."""

    condition: Expr

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.condition,)

    def map(self, change: ExprMap) -> Self:
        return replace(self, condition=change(self.condition))


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Defining):
    """Run the region while `counter` is below `limit` and the first state, a bool, is true.

    The states start as the operands, and the region's first results replace them. The outputs are
    the last states, then each further result stacked along a new first axis.
    """

    counter: Var
    limit: Expr
    states: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Host(Defining):
    """A call to the host operator `name`."""

    name: str
    attributes: Mapping[str, Any]


def either(condition: Expr, then: Sequence[Node], otherwise: Sequence[Node]) -> If:
    """Two ways to one tensor: the output of the last node of each."""
    (x,) = then[-1].outputs
    arms = [
        (*arm[:-1], replace(arm[-1], outputs=(Tensor(x.dtype, x.shape),)))
        for arm in (then, otherwise)
    ]
    regions = tuple(Region(arm, arm[-1].outputs) for arm in arms)
    return If(outputs=(x,), regions=regions, condition=condition, origins=then[-1].origins)
