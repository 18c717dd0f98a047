"""A `Compute` around a sum of products, on its way to register tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from onnxite.cpu.microkernels import Microkernel
from onnxite.graph.nodes import BackEndNode, ExprMap
from onnxite.symbolic import Expr, Var, extent_of, stride


def axes_at(place: Sequence[Expr], position: Sequence[Expr]) -> dict[Var, Expr]:
    """The values of a node's axes, when the `place` that it writes is that `position`."""
    values: dict[Var, Expr] = {}
    for index, given in zip(place, position, strict=True):
        for v in (v for v in index.free if v.extent is not None):
            step = stride(index, v)
            assert step is not None, "a dimension is its axes in row-major order"
            values[v] = given if index is v else given // step % extent_of(v)
    return values


@dataclass(frozen=True, eq=False, kw_only=True)
class _SumOfProducts(BackEndNode):
    """output[at] = epilogue(total). Only `left` depends on rows, and only the right on columns."""

    microkernel: Microkernel
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    left: Expr
    total: Var
    epilogue: Expr
    at: tuple[Expr, ...]

    def _line(self, text: Callable[[Expr], str], term: str, axes: tuple[Var, ...]) -> str:
        at, ranges = ", ".join(map(text, self.at)), ", ".join(f"{v} < {v.extent}" for v in axes)
        return f"({at}) -> {text(self.epilogue)}; total = product({term} for {ranges})"


@dataclass(frozen=True, eq=False, kw_only=True)
class Product(_SumOfProducts):
    """total = sum(left * right for summed), its operands in the microkernel's types."""

    columns: tuple[Var, ...]  # the one to vectorize is last
    summed: tuple[Var, ...]  # once laid out, `left` steps through memory with the last
    right: Expr

    @property
    def loop_axes(self) -> tuple[Var, ...]:
        return (*self.batch, *self.rows, *self.columns, *self.summed)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.left, self.right, self.epilogue, *self.at)

    @property
    def symbols_used(self) -> frozenset[Var]:
        return super().symbols_used - {*self.loop_axes, self.total}

    def map(self, change: ExprMap) -> Self:
        left, right, epilogue, *at = map(change, self.expressions)
        return replace(self, left=left, right=right, epilogue=epilogue, at=tuple(at))

    def describe(self, text: Callable[[Expr], str], operands: str) -> str:
        return self._line(text, f"{text(self.left)} by {text(self.right)}", self.loop_axes)


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedProduct(_SumOfProducts):
    """total = sum(left * right for taps, run), in the form that register tiles need.

    `left` steps through memory with `run`, and counts as zero where `guard` is false. `right` is
    the first operand: the microkernel's words, as [*batch, panel, *taps, run, column].
    """

    column: Var
    taps: tuple[Var, ...]
    run: Var
    guard: Expr
    matrix: Expr  # which of the operand's batch, counted flat
    start: Expr  # the step of the operand at which `run` begins
    steps: Expr  # in each of the operand's panels
    panel: int  # columns
    stays_cached: bool  # the operand, from one trip of a loop to the next

    @property
    def has_remainders(self) -> bool:
        """Whether a second operand holds what short sums have no room for."""
        return bool(self.microkernel.widening) and len(self.operands) > 1

    @property
    def loop_axes(self) -> tuple[Var, ...]:
        return (*self.batch, *self.rows, self.column, *self.taps, self.run)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.left, self.guard, self.matrix, self.start, self.steps, self.epilogue, *self.at)

    @property
    def symbols_used(self) -> frozenset[Var]:
        return super().symbols_used - {*self.loop_axes, self.total}

    def map(self, change: ExprMap) -> Self:
        left, guard, matrix, start, steps, epilogue, *at = map(change, self.expressions)
        moved = replace(self, left=left, guard=guard, epilogue=epilogue, at=tuple(at))
        return replace(moved, matrix=matrix, start=start, steps=steps)

    def describe(self, text: Callable[[Expr], str], operands: str) -> str:
        term = f"{text(self.left)} if {text(self.guard)}, by {operands} in panels of {self.panel}"
        scales = self.microkernel.scales
        return self._line(text, f"{term} as {scales}" if scales else term, self.loop_axes)
