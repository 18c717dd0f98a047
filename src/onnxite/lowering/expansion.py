"""Operations that no instruction does, spelled in ones that vectorize."""

from __future__ import annotations

from onnxite.symbolic import Expr
from onnxite.target import Target


def expand(node: Expr, target: Target) -> Expr | None:
    """What replaces this one node, if anything. Its operands are already expanded."""
    return None
