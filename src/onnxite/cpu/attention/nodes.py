"""A softmax between two products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxite.cpu.products.nodes import PackedProduct
from onnxite.graph import Tensor
from onnxite.graph.nodes import BackEndNode
from onnxite.symbolic import Expr, Var


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(BackEndNode):
    """`values`, whose left operand is the softmax of each row of `scores`. No row is ever whole.

    Both have the same batch and row axes. The columns of `scores` are the run of `values`.
    """

    scores: PackedProduct
    values: PackedProduct
    clears_nans: bool  # whether a row of weights that are NaN counts as zeros
    block: int  # keys that are taken together
    leaps: tuple[Expr, Expr]  # the steps of each stage's operand from one block to the next

    @property
    def stages(self) -> tuple[PackedProduct, PackedProduct]:
        return self.scores, self.values

    @property
    def symbols_used(self) -> frozenset[Var]:
        return self.scores.symbols_used.union(
            self.values.symbols_used, *[x.free for x in self.leaps]
        )

    def inputs(self) -> list[Tensor]:
        used = (*self.scores.inputs(), *self.values.inputs())
        return [x for x in dict.fromkeys(used) if x is not self.scores.output]

    def describe(self, text: Callable[[Expr], str], operands: str) -> str:
        return "attention, with a softmax between:"
