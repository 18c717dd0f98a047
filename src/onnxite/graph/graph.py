"""A whole model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from onnxite.dtypes import PRECISIONS, Precision
from onnxite.graph.nodes import Node, Region, Update
from onnxite.graph.printer import format_graph
from onnxite.graph.tensor import Tensor
from onnxite.runtime.program import StateInfo
from onnxite.runtime.signature import Signature
from onnxite.symbolic import Shape


@dataclass(frozen=True, eq=False)
class State:
    """An input that an output of the last run left, in memory that the caller keeps."""

    info: StateInfo
    given: Tensor  # as the model declares it, which names its dimensions
    stored: Tensor  # the graph's input
    final: Shape | None  # as `given` ends up; None if one of the last results replaces it


@dataclass(frozen=True, eq=False)
class Graph:
    """A symbol takes its value from the first input dimension that it is."""

    inputs: tuple[Tensor, ...]
    body: Region
    signature: Signature
    strings: tuple[str, ...] = ()  # the string constants, by number
    # The axes of a tensor from slowest to fastest in memory, where that is not row-major.
    layouts: Mapping[Tensor, tuple[int, ...]] = field(default_factory=dict)
    weight_bytes: int = 0  # of its constants before any pass
    # By origin: how narrow a product may be; and whether the model itself lets one that has
    # quantized weights round its activations to 8 bits.
    precisions: Mapping[str, Precision] = field(default_factory=dict)
    may_round: Mapping[str, bool] = field(default_factory=dict)
    # The tables of floats that some tables of codes were rounded from.
    rounded_tables: Mapping[Tensor, Tensor] = field(default_factory=dict)
    states: tuple[State, ...] = ()

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.body.results

    @property
    def fed(self) -> tuple[Tensor, ...]:
        """The inputs that are no states."""
        return self.inputs[: len(self.inputs) - len(self.states)]

    @property
    def returned(self) -> tuple[Tensor, ...]:
        """The outputs that replace no state."""
        return self.outputs[: len(self.outputs) - sum(x.final is None for x in self.states)]

    def with_regions(self, change: Callable[[Region], Region]) -> Graph:
        """`change` applied to every region, from the innermost out."""
        return replace(self, body=self.body.transform(change))

    def with_nodes(self, change: Callable[[Node], Node]) -> Graph:
        """`change` applied to every node."""
        return self.with_regions(lambda r: Region(tuple(map(change, r.nodes)), r.results))

    def __str__(self) -> str:
        return format_graph(self.inputs, self.body, self.layouts)

    def memory_order(self, x: Tensor) -> list[int]:
        """The tensor's axes from slowest to fastest, but for those of length 1."""
        return [d for d in self.layouts.get(x, range(x.rank)) if x.shape[d] != 1]

    def precision_of(self, node: Node) -> Precision:
        """A kernel may do the work of several layers, and is as wide as any of them must be."""
        own = (self.precisions[origin] for origin in node.origins if origin in self.precisions)
        return min(own, key=PRECISIONS.index, default="f32")

    def state_numbers(self) -> dict[Tensor, int]:
        """The tensors that lie in a state's memory."""
        updates = (node for node in self.body.walk() if isinstance(node, Update))
        first = {state.stored: number for number, state in enumerate(self.states)}
        return first | {node.outputs[0]: node.state for node in updates} if first else {}

    def reader_counts(self) -> Counter[Tensor]:
        """How many nodes use each tensor. Being a region's result counts too."""
        readers = Counter(self.outputs)
        for node in self.body.walk():
            readers.update(node.inputs())
            readers.update(x for region in node.regions for x in region.results)
        return readers
