"""What the portable passes ask of a back end."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple, Protocol

from onnxite.dtypes import Array
from onnxite.graph import Tensor
from onnxite.symbolic import Expr, Var
from onnxite.target.costs import Costs


class FastProduct(NamedTuple):
    """How a back end would run a sum of products, which is far faster than any other formula."""

    batch: tuple[Var, ...]  # the axes that both operands depend on
    rows: tuple[Var, ...]  # the left operand alone
    columns: tuple[Var, ...]  # the right operand alone
    suits_epilogue: bool  # whether further work on its results is best done in the same kernel
    reads_in_place: bool  # whether the left operand needs no copy
    padding: Expr  # the condition outside which the left operand is zero
    pads_cheaply: bool


class BackEnd(Protocol):
    @property
    def costs(self) -> Costs: ...

    def excess(self, codes: Array, rows: int) -> Array:
        """Of 8-bit weights, [column, tap, run], that meet so many rows: the factor by which each
        column is too large for the fastest sums.
        """

    def fast_product(
        self, axes: Sequence[Expr], body: Expr, derived: Container[Tensor] = ()
    ) -> FastProduct | None:
        """None unless this `Compute` would run as one. The `derived` tensors will be constants."""
