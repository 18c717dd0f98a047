"""The primitives. Nodes are immutable: a pass builds new ones over the same tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

from onnxite.graph.tensor import Read, Tensor
from onnxite.loops import ir
from onnxite.runtime.signature import Signature
from onnxite.symbolic import INT_MAX, Expr, Var, find, substitute, symbol

ExprMap: TypeAlias = Callable[[Expr], Expr]

MAX_MEMORY = Var("max_memory", bounds=(1, INT_MAX))  # the run's; every graph may use it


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
    def binds(self) -> tuple[Var, ...]:
        """The symbols that take their values here."""
        return ()

    def map(self, change: ExprMap) -> Self:
        """The node with each of its own expressions changed."""
        return self

    def inputs(self) -> list[Tensor]:
        """The tensors that the node itself uses; its regions' are apart."""
        reads = (read.tensor for read in find(Read, *self.expressions))
        return list(dict.fromkeys((*self.operands, *reads)))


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
class Compute(Node):
    """output[axes] = body. Maps, reindexing, gathers, windows and reductions are all this."""

    axes: tuple[Expr, ...]  # a variable for each dimension, or 0 where that is 1
    body: Expr
    place: tuple[Expr, ...] | None = None  # inside a `Chain`, `axes` cover only part of the output

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def at(self) -> tuple[Expr, ...]:
        return self.axes if self.place is None else self.place

    def element(self, at: Sequence[Expr]) -> Expr:
        """The formula of one element."""
        pairs = zip(self.axes, at, strict=True)
        return substitute(self.body, {v: i for v, i in pairs if isinstance(v, Var)})

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.body,)

    def map(self, change: ExprMap) -> Self:
        return replace(self, body=change(self.body))


@dataclass(frozen=True)
class Blocks:
    """Packed weights that are (code - zero) * scale, with a scale for every `size` steps.

    A block is rows of 32-bit words: the scales, the zero points unless all are `zero`, and then
    the unsigned codes, consecutive steps in a word from its lowest bits up.
    """

    size: int
    bits: int
    zero: int | None

    def __str__(self) -> str:
        zero = "" if self.zero is None else f"z{self.zero}"
        return f"q{self.bits}x{self.size}{zero}"

    @property
    def head(self) -> int:
        return 2 if self.zero is None else 1

    @property
    def rows(self) -> int:
        return self.head + self.size * self.bits // 32


@dataclass(frozen=True, eq=False, kw_only=True)
class Contract(Node):
    """A `Compute` around a sum of products, put in the form that register tiles need.

        total = sum(left * right for taps, run);  output[at] = epilogue(total)

    `left` does not depend on `column`, steps through memory with `run`, and counts as zero where
    `guard` is false. `right` is the one operand, packed as [*batch, panel, *taps, run, column].
    For an int32 total, an element of it holds the int8 of as many steps as fill a lane of `left`.
    """

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    column: Var
    taps: tuple[Var, ...]
    run: Var
    left: Expr
    guard: Expr
    matrix: Expr  # which of the operand's batch, counted flat
    panel: int  # columns
    total: Var
    epilogue: Expr
    at: tuple[Expr, ...]
    blocks: Blocks | None = None

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def loop_axes(self) -> tuple[Var, ...]:
        return (*self.batch, *self.rows, self.column, *self.taps, self.run)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.left, self.guard, self.matrix, self.epilogue, *self.at)

    def map(self, change: ExprMap) -> Self:
        left, guard, matrix, epilogue, *at = map(change, self.expressions)
        return replace(self, left=left, guard=guard, matrix=matrix, epilogue=epilogue, at=tuple(at))


@dataclass(frozen=True, eq=False, kw_only=True)
class Winograd(Contract):
    """A contraction whose two taps slide over its last two rows, computed `block` x `block`
    outputs at a time. A second operand holds the transformed weights, packed like the first,
    and a third the importance of each step of `run`, by which a patch's range of values is judged.
    """

    block: int


FIRST, LAST = symbol("first"), symbol("last")


@dataclass(frozen=True, eq=False)
class Link:
    """A stage of a `Chain`, and the part of its output that one step computes."""

    node: Compute | Contract
    pinned: tuple[int, ...]  # dimensions held at one position, the same in every stage
    sliding: int  # the dimension that steps advance along
    # The first and last position that the next stage needs for its own FIRST to LAST.
    needed: tuple[Expr, Expr] = (FIRST, LAST)


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(Node):
    """Stages that run together a few rows at a time. Only the last one's output is ever whole."""

    links: tuple[Link, ...]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def inputs(self) -> list[Tensor]:
        inner = {link.node.output for link in self.links}
        used = (x for link in self.links for x in link.node.inputs() if x not in inner)
        return list(dict.fromkeys(used))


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

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(e for stmt in ir.statements(self.body) for e in ir.operands(stmt))

    def map(self, change: ExprMap) -> Self:
        return replace(self, body=tuple(ir.map_statements(self.body, change)))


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


@dataclass(frozen=True, eq=False)
class Graph:
    """A whole model. A symbol takes its value from the first input dimension that it is."""

    inputs: tuple[Tensor, ...]
    body: Region
    signature: Signature
    strings: tuple[str, ...] = ()  # the string constants, by number
    # The axes of a tensor from slowest to fastest in memory, where that is not row-major.
    layouts: Mapping[Tensor, tuple[int, ...]] = field(default_factory=dict)
    weight_bytes: int = 0  # of its constants before any pass

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.body.results

    def __str__(self) -> str:
        from onnxite.graph.printer import format_graph  # it imports this module

        return format_graph(self)
