"""The rows in which a formula may differ from the tensor that it otherwise copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxite.graph import nodes
from onnxite.symbolic import Dim, Expr, Var, as_index, extent_of, is_op, maximum, minimum, stride


class Rows(NamedTuple):
    """So many from `first` on have this `value`. Both numbers may depend on the axes before."""

    axis: int
    first: Expr
    length: Expr
    value: Expr
    wraps: bool = False  # round the end


def _gaps(condition: Expr, holds: bool = True) -> Iterator[Expr | None]:
    """Indices that are all positive just where the condition is as `holds` says. None stands for
    a part that is of another form.
    """
    if is_op(condition, "not"):
        yield from _gaps(condition.args[0], not holds)
    elif is_op(condition, "and" if holds else "or"):
        for part in condition.args:
            yield from _gaps(part, holds)
    elif is_op(condition, "lt") and all(side.is_index for side in condition.args):
        low, high = condition.args
        yield high - low if holds else low - high + 1
    else:
        yield None


def _along(node: nodes.Compute, axis: int, row: Var, is_new: Expr, new: Expr) -> Rows | None:
    size, gaps = extent_of(row), [*_gaps(is_new)]
    first, end, used = as_index(0), size, 0
    for gap in gaps:
        if gap is None or not gap.free.isdisjoint(node.axes[axis + 1 :]):
            continue
        if (step := stride(gap, row)) == 1:
            first, used = maximum(first, row - gap + 1), used + 1
        elif step == -1:
            end, used = minimum(end, gap + row), used + 1
        for turn in (x for x in gap.args if is_op(x, "mod") and x.args[1] is size):
            count, value = gap + turn, new if len(gaps) == 1 else node.body
            if stride(turn.args[0], row) == 1 and row not in count.free:
                return Rows(axis, (row - turn.args[0]) % size, minimum(count, size), value, True)
    return Rows(axis, first, end - first, new if used == len(gaps) else node.body) if used else None


def changed_rows(node: nodes.Compute, is_new: Expr, new: Expr, old: Sequence[Dim]) -> Rows | None:
    """It is `new` where it `is_new`, and else copies a tensor of the `old` shape."""
    grown = {d for d, size in enumerate(node.output.shape) if size != old[d]}
    for axis, row in reversed([*enumerate(node.axes)]):
        if (
            isinstance(row, Var)
            and grown <= {axis}
            and (rows := _along(node, axis, row, is_new, new))
        ):
            return rows
    return None
