"""Operations that no instruction does, spelled in ones that vectorize."""

from __future__ import annotations

from onnxite.dtypes import float32
from onnxite.lowering.vector_math import conversions, elementary
from onnxite.symbolic import Expr, Op
from onnxite.target import Target


def expand(node: Expr, target: Target) -> Expr | None:
    """What replaces this one node, if anything. Its operands are already expanded."""
    if not isinstance(node, Op):
        return None
    if node.dtype is float32 and node.kind in elementary.FUNCTIONS:
        return elementary.FUNCTIONS[node.kind](*node.args, target)
    if node.kind == "cast" and (node.dtype.is_narrow or node.args[0].dtype.is_narrow):
        return conversions.convert(node.args[0], node.dtype, target)
    return None
