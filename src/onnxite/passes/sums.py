"""What passes ask of the sums in a formula."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from onnxite.dtypes import float32, float64, int32
from onnxite.graph import Read, Tensor
from onnxite.symbolic import Expr, Reduce, Var, estimate, extent_of, find, is_op


def points(axes: Sequence[Var], *, ample: bool = False) -> int:
    """How many they likely span."""
    return math.prod(estimate(extent_of(v), ample=ample) for v in axes)


def is_product(node: Expr) -> bool:
    return (
        isinstance(node, Reduce)
        and node.combiner == "add"
        and node.dtype in (float32, float64, int32)
        and is_op(node.body, "mul")
        and all(side.reads for side in node.body.args)
    )


def is_fixed(side: Expr, derived: Container[Tensor] = ()) -> bool:
    """Whether it reads only constants, and tensors that are `derived` from them."""
    return all(r.tensor.constant is not None or r.tensor in derived for r in find(Read, side))
