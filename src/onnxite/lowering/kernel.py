"""A kernel as a value, and what lowering asks of a back end."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Generic, NamedTuple, Protocol, TypeVar

from onnxite.graph.nodes import Node
from onnxite.loops import Buffer, Function
from onnxite.lowering.operands import Operands
from onnxite.symbolic import Dim, Expr, Var
from onnxite.symbolic.canonical import Canonical
from onnxite.target import Target
from onnxite.target.costs import Costs

_Formula = TypeVar("_Formula")
_Formula_co = TypeVar("_Formula_co", covariant=True)


class _Nameless(Canonical):
    """What a model calls its sizes changes no code."""

    def traits(self, node: Expr) -> str:
        if isinstance(node, Var) and not node.standard:
            return self.spell(node.traits()[1:])
        return super().traits(node)


@cache
def _digest(target: Target) -> str:
    return hashlib.sha256(Canonical(target).bytes).hexdigest()


@dataclass(frozen=True)
class Kernel(Generic[_Formula_co]):
    """One node's work on flat memory, with nothing of the graph around it.

    Kernels with the same `canonical` bytes, in any process, get the same task.
    """

    formula: _Formula_co  # in the back end's terms
    buffers: tuple[Buffer, ...]  # its parameters, each with the span of memory that it may reach
    target: Target
    traffic: Dim  # bytes of its tensors, for a profile

    def __reduce__(self) -> tuple[object, ...]:
        return Kernel, (self.formula, self.buffers, self.target, self.traffic)

    @cached_property
    def canonical(self) -> Canonical:
        return _Nameless((self.formula, self.buffers, self.traffic, _digest(self.target)))

    @cached_property
    def name(self) -> str:
        return f"kernel_{hashlib.sha256(self.canonical.bytes).hexdigest()[:20]}"


class Named(Protocol):
    @property
    def name(self) -> str: ...


class KernelCode(NamedTuple):
    # The last is exported: (context, number, scratch slot, *the buffers' addresses, *symbols).
    functions: tuple[Function, ...]
    routines: tuple[Named, ...]  # what other kernels may call too
    note: str
    flops: Dim
    density: int  # as in `KernelInfo`


class KernelWriter(Protocol[_Formula]):
    @property
    def target(self) -> Target: ...

    @property
    def costs(self) -> Costs: ...

    def formula_of(self, node: Node, operands: Operands) -> _Formula:
        """For a `Producer` or a `Handwritten` node. It asks `operands` for each tensor's memory."""

    def code_of(
        self, kernel: Kernel[_Formula], name: str, symbols: Sequence[Var]
    ) -> KernelCode: ...
