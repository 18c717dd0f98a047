"""A kernel as a value, and what lowering asks of a back end."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, Protocol, TypeVar

from onnxite.graph.nodes import Node
from onnxite.loops import Buffer, Function
from onnxite.lowering.operands import Operands
from onnxite.symbolic import Dim
from onnxite.symbolic.canonical import Canonical
from onnxite.target import Target
from onnxite.target.costs import Costs

_Formula = TypeVar("_Formula")
_Formula_co = TypeVar("_Formula_co", covariant=True)


@dataclass(frozen=True)
class Kernel(Generic[_Formula_co]):
    """One node's work on flat memory, with nothing of the graph around it.

    Kernels with the same `canonical` bytes, in any process, get the same task.
    """

    formula: _Formula_co  # in the back end's terms
    buffers: tuple[Buffer, ...]  # its parameters, each with the span of memory that it may reach
    target: Target

    @cached_property
    def canonical(self) -> Canonical:
        return Canonical(self)

    @cached_property
    def name(self) -> str:
        return f"kernel_{hashlib.sha256(self.canonical.bytes).hexdigest()[:20]}"


class Site(NamedTuple):
    """What a model adds to a kernel in order to call it."""

    scratch_slot: int
    traffic: Dim  # bytes of its tensors, for a profile


class KernelCode(NamedTuple):
    launcher: Function  # (context, number, *the buffers' addresses, *symbols) gives a status
    own: tuple[Function, ...]  # what only it calls
    shared: Mapping[str, Callable[[], Function]]  # what other kernels may call too, by name
    note: str
    flops: Dim
    can_fail: bool


class KernelWriter(Protocol[_Formula]):
    @property
    def target(self) -> Target: ...

    @property
    def costs(self) -> Costs: ...

    def formula_of(self, node: Node, operands: Operands) -> _Formula:
        """For a `Producer` or a `Handwritten` node. It asks `operands` for each tensor's memory."""

    def code_of(self, kernel: Kernel[_Formula], site: Site) -> KernelCode: ...
