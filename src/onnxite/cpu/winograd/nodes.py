"""A 3x3 convolution that Winograd's algorithm computes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxite.cpu.products.nodes import PackedProduct
from onnxite.symbolic import Expr


@dataclass(frozen=True, eq=False, kw_only=True)
class Winograd(PackedProduct):
    """A product whose two taps slide over its last two rows, computed `block` x `block` outputs at
    a time. A second operand holds the transformed weights, packed like the first, and a third the
    importance of each position of `run`, in a patch and in a core, by which outliers are found.
    """

    fewest_pixels: int  # of all images, below which the direct sum is faster
    block: int

    def describe(self, text: Callable[[Expr], str], operands: str) -> str:
        return f"{super().describe(text, operands)}, by winograd {self.block}x{self.block}"
