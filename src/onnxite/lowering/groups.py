"""Reads that are the same for each small group of neighbouring lanes, as in a grouped convolution.

One whole vector holds what all the groups need, and a shuffle spreads it.
"""

from __future__ import annotations

from onnxite.loops import Load
from onnxite.symbolic import Const, Var, is_op, stride
from onnxite.symbolic.polynomial import terms_of


def group_size(x: Load, axis: Var, lanes: int) -> int | None:
    """g, if the index has `axis` only as `axis // g * g`, and the buffer holds whole groups."""
    for node in x.index.args:
        if not is_op(node, "floordiv") or node.args[0] is not axis:
            continue
        size = node.args[1]
        if not isinstance(size, Const) or not 1 < size.value < lanes or lanes % size.value:
            continue
        if (
            terms_of(x.index).get((node,)) == size.value
            and stride(x.index - node * size, axis) == 0
        ):
            is_whole = x.buffer.extent is not None and x.buffer.extent % size == 0
            return size.value if is_whole else None
    return None
