"""A tensor that could never be stored is out of memory, even where fusion would not store it.

Otherwise one wild size, given to an Expand or a Pad before a sum, makes a kernel that never ends.
"""

from __future__ import annotations

from onnxite.dtypes import float64
from onnxite.graph import nodes
from onnxite.graph.tracer import current, require
from onnxite.symbolic import Dim, Expr, cast, estimate, follows_from_shapes, maximum, rough_product

_WILD_LENGTH = 1 << 30
_HARMLESS_BYTES = 1 << 32  # a kernel gets through this many in seconds, whatever `max_memory` is


def _may_be_wild(dim: Dim) -> bool:
    return (isinstance(dim, Expr) and not follows_from_shapes(dim)) or estimate(dim) >= _WILD_LENGTH


def require_storable(node: nodes.Compute) -> None:
    """Only the first tensor to have a dimension answers for it. Those that follow, such as
    attention's scores, may well be larger than memory.
    """
    x, tracer = node.output, current()
    new = [dim for dim in x.shape if not tracer.recall(("dimension", dim))]
    for dim in new:
        tracer.remember(("dimension", dim), True)
    wild = set(filter(_may_be_wild, new))
    if not wild or any(wild <= set(y.shape) or y.size == x.size for y in node.inputs()):
        return
    size = rough_product(x.shape) * x.dtype.itemsize
    room = cast(maximum(nodes.MAX_MEMORY, _HARMLESS_BYTES), float64)
    require(size <= room, "out of memory: its result would not fit in max_memory", x)
