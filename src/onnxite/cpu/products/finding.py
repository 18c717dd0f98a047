"""Recognising a sum of products by its structure, whichever operator it came from."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from onnxite.dtypes import float32, float64, int8, int32
from onnxite.graph import Read, Tensor
from onnxite.symbolic import (
    TRUE,
    Const,
    Expr,
    Reduce,
    Var,
    axis,
    estimate,
    extent_of,
    find,
    is_op,
    replace,
    split_axes,
    stride,
    substitute,
    walk,
)
from onnxite.target import Target

_FEWEST_ROWS_TO_PACK = 4
# One variable for all totals of a type, so that equal epilogues are one expression.
_TOTALS = {dtype: Var("total", dtype) for dtype in (float32, float64, int32)}


@dataclass(frozen=True)
class Contraction:
    """output[at] = epilogue(total), where total = sum(left * right for summed).

    `left` depends on no column, and `right` on no row. For an int32 total both are narrower.
    """

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]  # the one to vectorize is last
    summed: tuple[Var, ...]
    left: Expr
    right: Expr
    total: Var
    epilogue: Expr
    at: tuple[Expr, ...]

    @property
    def group(self) -> int:
        """The steps that a tile takes at once."""
        return self.total.dtype.itemsize // self.left.dtype.itemsize


def points(axes: Sequence[Var]) -> int:
    return math.prod(estimate(extent_of(v)) for v in axes)


def is_product(node: Expr) -> bool:
    return (
        isinstance(node, Reduce)
        and node.combiner == "add"
        and node.dtype in _TOTALS
        and is_op(node.body, "mul")
        and all(side.reads for side in node.body.args)
    )


def is_fixed(side: Expr, derived: Container[Tensor] = ()) -> bool:
    return all(r.tensor.constant is not None or r.tensor in derived for r in find(Read, side))


def analyse(
    axes: Sequence[Expr], body: Expr, target: Target, derived: Container[Tensor] = ()
) -> Contraction | None:
    """The `Compute` as a contraction, if register tiles suit it. `derived` will be constants."""
    sums = find(Reduce, body)
    if len(sums) != 1 or not is_product(product := sums[0]):
        return None
    if product not in walk(body, into=lambda node: not is_op(node, "branch")):
        return None
    own = [v for v in axes if isinstance(v, Var)]
    if any(not extent.free.isdisjoint(own) or extent.reads for extent in product.args[1:]):
        return None
    total = _TOTALS[product.dtype]
    summed = [axis(f"s{i}", extent_of(v)) for i, v in enumerate(product.axes)]
    term = substitute(product.body, dict(zip(product.axes, summed, strict=True)))
    if not is_op(term, "mul"):
        return None
    summed, sides = split_axes(summed, term.args)
    if total.dtype is int32:  # only in the form that `passes.quantized` gives it
        sides = [side.args[0] if is_op(side, "cast") else side for side in sides]
        if [side.dtype for side in sides] != [target.dot_operand, int8]:
            return None
    own, (a, b, epilogue, *at) = split_axes(own, [*sides, replace(body, {product: total}), *axes])

    def arrangement(left: Expr, right: Expr) -> Contraction:
        columns = [v for v in own if v in right.free and v not in left.free]
        lanes = target.lanes(total.dtype)
        columns.sort(key=lambda v: (extent_of(v) % lanes == 0, min(points([v]), lanes)))
        batch = [v for v in own if v in right.free and v in left.free]
        rows = [v for v in own if v not in right.free]
        return Contraction(
            tuple(batch),
            tuple(rows),
            tuple(columns),
            tuple(summed),
            left,
            right,
            total,
            epilogue,
            tuple(at),
        )

    def merit(option: Contraction) -> tuple[bool, bool, bool]:
        """Columns that fill lanes; constants packed once; the output's last axis as columns."""
        wide = (
            4 * points(option.columns) >= target.lanes(total.dtype) and points(option.columns) > 1
        )
        return wide, is_fixed(option.right, derived), own[-1] in option.columns

    if not own:
        return None
    best = arrangement(a, b)
    if total.dtype is not int32:
        best = max(best, arrangement(b, a), key=merit)
    if extent_of(summed[-1]) % best.group != 0:
        return None
    wide, fixed, _ = merit(best)
    # Packing on every run has to be paid for by several rows.
    return best if wide and (fixed or points(best.rows) >= _FEWEST_ROWS_TO_PACK) else None


def unguarded(left: Expr) -> tuple[Expr, Expr]:
    """The value, and the condition outside which it is zero."""
    guard: Expr = TRUE
    while is_op(left, "branch") and isinstance(fill := left.args[2], Const) and fill.value == 0:
        guard, left = guard & left.args[0], left.args[1]
    return left, guard


@dataclass(frozen=True)
class Run:
    """How tiles can walk the left operand: `axes` are summed axes, the innermost last, that
    step through memory if the operand's `dimensions` are its fastest, in that order.
    """

    axes: tuple[Var, ...]
    dimensions: tuple[int, ...]


def possible_runs(contraction: Contraction) -> list[Run]:
    """The longest first. None unless the left operand is a plain, perhaps padded, read."""
    read, guard = unguarded(contraction.left)
    if not isinstance(read, Read) or guard.reads or any(index.reads for index in read.args):
        return []
    steppers: dict[Var, int] = {}
    for v in contraction.summed:
        moved = [d for d, index in enumerate(read.args) if v in index.free]
        can_pad = guard is TRUE or (v not in guard.free and isinstance(v.extent, Const))
        if can_pad and len(moved) == 1 and stride(read.args[moved[0]], v) == 1:
            steppers[v] = moved[0]
    runs = []
    for v, dimension in steppers.items():
        if extent_of(v) % contraction.group != 0:
            continue
        runs.append(Run((v,), (dimension,)))
        if read.args[dimension] is v and v.extent == read.tensor.shape[dimension]:
            outer = [w for w, d in steppers.items() if d != dimension]
            runs += [Run((w, v), (steppers[w], dimension)) for w in outer[-1:]]
    runs.sort(key=lambda run: (points(run.axes), run.axes[-1] is contraction.summed[-1]))
    return runs[::-1]
