"""A kernel's view of memory: reads of tensors become loads from its parameters."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite.dtypes import DType
from onnxite.graph import Read, Tensor
from onnxite.loops import Buffer, Load, parameter
from onnxite.lowering.expansion import expand
from onnxite.lowering.memory import Views
from onnxite.symbolic import Dim, Expr, Var, as_index, rewriter
from onnxite.target import Target


class Parameters:
    """The same buffer for the same position and type, so that equal kernels are equal values."""

    def __init__(self) -> None:
        self._addresses: list[Var] = []
        self._buffers: dict[tuple[int, DType, Expr], Buffer] = {}

    def address(self, position: int) -> Var:
        while len(self._addresses) <= position:
            self._addresses.append(parameter(f"p{len(self._addresses)}"))
        return self._addresses[position]

    def buffer(self, position: int, dtype: DType, extent: Expr) -> Buffer:
        key = (position, dtype, extent)
        if key not in self._buffers:
            self._buffers[key] = Buffer(self.address(position), dtype, extent)
        return self._buffers[key]


def offset_of(at: Sequence[Dim], strides: Sequence[Dim]) -> Expr:
    return sum((as_index(i) * step for i, step in zip(at, strides, strict=True)), as_index(0))


class Operands:
    """The tensors that one kernel touches, in the order of its parameters."""

    def __init__(self, views: Views, parameters: Parameters, target: Target) -> None:
        self._views, self._parameters = views, parameters
        self.buffers: dict[Tensor, Buffer] = {}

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
        element = self.buffer(x)[offset_of(at, self._views[x].strides)]
        assert isinstance(element, Load)
        return element
