"""A kernel's view of memory: reads of tensors become loads from its parameters."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from onnxite.graph import Read, Tensor
from onnxite.graph.tensor import stored
from onnxite.loops import Buffer, Load, parameter
from onnxite.lowering.memory import Views, offset_of
from onnxite.lowering.vector_math.expansion import expand
from onnxite.symbolic import Dim, Expr, Shape, minimum, rewriter
from onnxite.symbolic.shapes import sum_of
from onnxite.target import Target


@cache  # so that kernels share one
def _zeros(size: int) -> Tensor:
    return stored(np.broadcast_to(np.uint8(0), size))


class Window(NamedTuple):
    """The part of a tensor that a buffer holds: it starts at the offset `origin`."""

    buffer: Buffer
    origin: Dim
    strides: Shape


class Operands:
    """The tensors that one kernel touches, in the order of its parameters."""

    def __init__(self, views: Views, target: Target) -> None:
        self.views = views
        self.buffers: dict[Tensor, Buffer] = {}
        self.windows: dict[Tensor, Window] = {}  # of tensors that live only inside this kernel

        self._gathered: set[Tensor] = set()  # at places that data chooses

        def lowered(node: Expr) -> Expr | None:
            if isinstance(node, Read):
                return self.element(node.tensor, node.args)
            return expand(node, target)

        self.lower = rewriter(lowered)

    def buffer(self, x: Tensor) -> Buffer:
        if x not in self.buffers:
            span = self.views.span(x.shape, self.views[x].strides)
            self.buffers[x] = Buffer(parameter(f"p{len(self.buffers)}"), x.dtype, span)
        return self.buffers[x]

    def element(self, x: Tensor, at: Sequence[Dim]) -> Load:
        buffer, origin, strides = self.windows.get(x) or (self.buffer(x), 0, self.views[x].strides)
        element = buffer[offset_of(at, strides) - origin]
        if any(isinstance(index, Expr) and index.reads for index in at):
            self._gathered.add(x)
        assert isinstance(element, Load)
        return element

    def traffic(self, results: Sequence[Tensor]) -> Dim:
        """In bytes. Of a table, no more is taken to be read than there are results."""
        most = sum_of(x.size for x in results)
        return sum_of(
            (minimum(x.size, most) if x in self._gathered else x.size) * x.dtype.itemsize
            for x in self.buffers
        )

    def zeros(self, size: int) -> Expr:
        """The address of so many zero bytes."""
        return self.buffer(_zeros(size)).address
