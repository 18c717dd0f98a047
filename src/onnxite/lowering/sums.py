"""Floats are summed in blocks, each from zero, since a long running total swamps its terms.

Blocks are twice as long as those of ONNX Runtime's products, so errors are at most twice its own.
"""

from __future__ import annotations

from onnxite.symbolic import Dim, Expr, as_index, clamp

LONGEST_PLAIN_SUM = 256
LONGEST_OVER_WEIGHTS = 512  # where one factor is constant
_LONGEST_BLOCK = 2048


def block_length(terms: Dim, least: int = LONGEST_PLAIN_SUM) -> Expr:
    """The terms in a block. A very long sum has longer ones, or their totals would drift too."""
    return clamp(as_index(terms) // LONGEST_PLAIN_SUM, least, _LONGEST_BLOCK)
