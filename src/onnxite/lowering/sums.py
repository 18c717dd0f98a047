"""Floats are summed in blocks, each from zero, since a long running total swamps its terms."""

from __future__ import annotations

from onnxite.symbolic import Dim, Expr, as_index, clamp

# Twice the shortest block of ONNX Runtime's products, which keeps our error within twice its own.
LONGEST_PLAIN_SUM = 256
_LONGEST_BLOCK = 2048


def block_length(terms: Dim) -> Expr:
    """The terms in a block. A very long sum has longer ones, or their totals would drift too."""
    return clamp(as_index(terms) // LONGEST_PLAIN_SUM, LONGEST_PLAIN_SUM, _LONGEST_BLOCK)
