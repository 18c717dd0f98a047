"""A kernel's view of memory: reads of tensors become loads from its parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxite.dtypes import DType
from onnxite.graph import Read, Tensor
from onnxite.loops import Buffer, Load, parameter
from onnxite.lowering.memory import Views
from onnxite.lowering.vector_math.expansion import expand
from onnxite.symbolic import Dim, Expr, Shape, Var, as_index, rewriter, symbol
from onnxite.target import Target


class Parameters:
    """The same buffer for the same position and type, so that equal kernels are equal values."""

    def __init__(self) -> None:
        self._addresses: list[Var] = []
        self._symbols: dict[tuple[str, int], Var] = {}
        self._buffers: dict[tuple[int, DType, Expr], Buffer] = {}

    def address(self, position: int) -> Var:
        while len(self._addresses) <= position:
            self._addresses.append(parameter(f"p{len(self._addresses)}"))
        return self._addresses[position]

    def symbol(self, name: str, likely: int = 1) -> Var:
        if (name, likely) not in self._symbols:
            self._symbols[name, likely] = symbol(name, likely)
        return self._symbols[name, likely]

    def local(self, position: int, dtype: DType, extent: Expr) -> Buffer:
        """A buffer in the kernel's scratch memory."""
        key = (-1 - position, dtype, extent)
        if key not in self._buffers:
            self._buffers[key] = Buffer(self.symbol(f"local{position}"), dtype, extent)
        return self._buffers[key]

    def buffer(self, position: int, dtype: DType, extent: Expr) -> Buffer:
        key = (position, dtype, extent)
        if key not in self._buffers:
            self._buffers[key] = Buffer(self.address(position), dtype, extent)
        return self._buffers[key]


def offset_of(at: Sequence[Dim], strides: Sequence[Dim]) -> Expr:
    return sum((as_index(i) * step for i, step in zip(at, strides, strict=True)), as_index(0))


class Window(NamedTuple):
    """The part of a tensor that a buffer holds: it starts at the offset `origin`."""

    buffer: Buffer
    origin: Dim
    strides: Shape


class Operands:
    """The tensors that one kernel touches, in the order of its parameters."""

    def __init__(self, views: Views, parameters: Parameters, target: Target) -> None:
        self._views, self._parameters = views, parameters
        self.buffers: dict[Tensor, Buffer] = {}
        self.windows: dict[Tensor, Window] = {}  # of tensors that live only inside this kernel

        def lowered(node: Expr) -> Expr | None:
            return (
                self.element(node.tensor, node.args)
                if isinstance(node, Read)
                else expand(node, target)
            )

        self.lower = rewriter(lowered)

    def buffer(self, x: Tensor) -> Buffer:
        if x not in self.buffers:
            last = offset_of([n - 1 for n in x.shape], self._views[x].strides)
            self.buffers[x] = self._parameters.buffer(len(self.buffers), x.dtype, last + 1)
        return self.buffers[x]

    def element(self, x: Tensor, at: Sequence[Dim]) -> Load:
        buffer, origin, strides = self.windows.get(x) or (self.buffer(x), 0, self._views[x].strides)
        element = buffer[offset_of(at, strides) - origin]
        assert isinstance(element, Load)
        return element
