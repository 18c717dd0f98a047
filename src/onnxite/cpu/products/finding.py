"""Recognising a sum of products by its structure, whichever operator it came from."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import Format, Microkernel
from onnxite.cpu.products.nodes import Product
from onnxite.dtypes import DType, float32, float64, int32
from onnxite.graph import Read, Tensor
from onnxite.passes.sums import is_fixed, is_product, points
from onnxite.symbolic import (
    TRUE,
    Const,
    Dim,
    Expr,
    Reduce,
    Var,
    all_of,
    axis,
    extent_of,
    find,
    is_op,
    split_axes,
    stride,
    substitute,
    walk,
)
from onnxite.symbolic import replace as replace_in

Size = Callable[[Sequence[Var]], Dim]

_EXACT: tuple[Format, ...] = ("float32", "float64", "bytes", "pairs")
_TOTALS = {dtype: Var("total", dtype, standard=True) for dtype in (float32, float64, int32)}


def _only_product(body: Expr, own: Sequence[Var]) -> Reduce | None:
    """The formula's one sum, if it is of products, always taken, and as long for every output."""
    sums = find(Reduce, body)
    if len(sums) != 1 or not is_product(product := sums[0]):
        return None
    if product not in walk(body, into=lambda node: node.reads and not is_op(node, "branch")):
        return None
    is_even = all(extent.free.isdisjoint(own) and not extent.reads for extent in product.args[1:])
    return product if is_even else None


def _as_operand(factor: Expr, dtype: DType) -> Expr | None:
    narrow = factor.args[0] if factor.dtype is not dtype and is_op(factor, "cast") else factor
    return narrow if narrow.dtype is dtype else None


def _microkernel_for(a: Expr, b: Expr, cpu: Cpu) -> tuple[Microkernel, Expr, Expr] | None:
    """With the factors as it takes them. Integers come in the form that `integers` gives them."""
    for kernel in (cpu.microkernels[name] for name in _EXACT if name in cpu.microkernels):
        left, right = _as_operand(a, kernel.left), _as_operand(b, kernel.right)
        if kernel.total is a.dtype and left is not None and right is not None:
            return kernel, left, right
    return None


def looked_up(right: Expr, axes: Sequence[Var]) -> tuple[Expr, Var, Expr] | None:
    """If `right` is one of several constant matrices over `axes`, which data chooses: the choice,
    an axis that runs over the options, and `right` along that axis.
    """
    choices = {
        (index, size)
        for read in find(Read, right)
        if read.tensor.constant is not None
        for index, size in zip(read.args, read.tensor.shape, strict=True)
        if index.free.isdisjoint(axes) and not is_fixed(index)
    }
    # Under a branch, the choice may be out of range.
    if len(choices) != 1 or any(is_op(node, "branch") for node in walk(right)):
        return None
    ((choice, size),) = choices
    option = axis("option", size)
    each = replace_in(right, {choice: option})
    return (choice, option, each) if each.free <= {option, *axes} and is_fixed(each) else None


def _is_in_small_groups(own: Sequence[Var], factors: Sequence[Expr], lanes: int) -> bool:
    """Whether groups of a few channels each mix among themselves. A tile would have one group for
    its columns, where a plain loop fills its vectors with several.
    """
    for read in find(Read, *factors):
        for index in read.args:
            for node in index.args:
                if (
                    is_op(node, "floordiv")
                    and node.args[0] in own
                    and isinstance(node.args[1], Const)
                ):
                    size, member = node.args[1].value, index - node * node.args[1]
                    if (
                        isinstance(member, Var)
                        and member.extent == size
                        and size in range(2, lanes)
                        and not lanes % size
                    ):
                        return True
    return False


def arrangements(
    axes: Sequence[Expr], body: Expr, cpu: Cpu, derived: Container[Tensor] = ()
) -> list[Product]:
    """A `Compute`'s formula with each factor as the left operand, the better first."""
    own = [v for v in axes if isinstance(v, Var)]
    if not own or (product := _only_product(body, own)) is None:
        return []
    total = _TOTALS[product.dtype]
    summed = [axis(f"s{i}", extent_of(v)) for i, v in enumerate(product.axes)]
    term = substitute(product.body, dict(zip(product.axes, summed, strict=True)))
    if not is_op(term, "mul"):
        return []
    summed, (a, b) = split_axes(summed, term.args)
    if (found := _microkernel_for(a, b, cpu)) is None:
        return []
    kernel, *factors = found
    if extent_of(summed[-1]) % kernel.depth != 0:
        return []
    if _is_in_small_groups(own, factors, cpu.lanes(total.dtype)) and total.dtype is float32:
        return []
    parts = [*factors, replace_in(body, {product: total}), *axes]
    own, (a, b, epilogue, *at) = split_axes(own, parts)
    lanes = cpu.lanes(total.dtype)

    def arrangement(left: Expr, right: Expr) -> Product:
        columns = [v for v in own if v in right.free and v not in left.free]
        columns.sort(key=lambda v: (extent_of(v) % lanes == 0, min(points([v], ample=True), lanes)))
        return Product(
            microkernel=kernel,
            batch=tuple(v for v in own if v in right.free and v in left.free),
            rows=tuple(v for v in own if v not in right.free),
            columns=tuple(columns),
            summed=tuple(summed),
            left=left,
            right=right,
            total=total,
            epilogue=epilogue,
            at=tuple(at),
        )

    def merit(option: Product) -> tuple[bool, bool, bool]:
        """Columns that fill lanes; constants packed once; the output's last axis as columns."""
        is_wide = points(option.columns, ample=True) >= _fewest_columns(option, cpu)
        return is_wide, _is_packed_once(option, derived), own[-1] in option.columns

    options = [arrangement(a, b)]
    if kernel.left is kernel.right and kernel.total.is_float:
        options.append(arrangement(b, a))
    return sorted(options, key=merit, reverse=True)


def _is_packed_once(node: Product, derived: Container[Tensor]) -> bool:
    is_chosen = looked_up(node.right, (*node.columns, *node.summed)) is not None
    return is_chosen or is_fixed(node.right, derived)


def _fewest_columns(node: Product, cpu: Cpu) -> int:
    return max(math.ceil(cpu.costs.products.least_column_fill * cpu.lanes(node.total.dtype)), 2)


def suits_tiles(node: Product, size: Size, cpu: Cpu, derived: Container[Tensor] = ()) -> Expr:
    """Whether tiles beat a reduction for each output, where axes span `size(axes)` points."""
    pays = (
        _is_packed_once(node, derived) or size(node.rows) >= cpu.costs.products.fewest_rows_to_pack
    )
    return all_of((size(node.columns) >= _fewest_columns(node, cpu), pays))


def as_product(
    axes: Sequence[Expr], body: Expr, cpu: Cpu, derived: Container[Tensor] = ()
) -> Product | None:
    """A `Compute`'s formula, if tiles may suit it. The `derived` tensors will be constants."""
    for best in arrangements(axes, body, cpu, derived)[:1]:
        if suits_tiles(best, partial(points, ample=True), cpu, derived) is TRUE:
            return best
    return None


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


def possible_runs(product: Product) -> list[Run]:
    """The longest first. None unless the left operand is a plain, perhaps padded, read."""
    read, guard = unguarded(product.left)
    if not isinstance(read, Read) or guard.reads or any(index.reads for index in read.args):
        return []
    steppers: dict[Var, int] = {}
    for v in product.summed:
        moved = [d for d, index in enumerate(read.args) if v in index.free]
        can_pad = guard is TRUE or (v not in guard.free and isinstance(v.extent, Const))
        if can_pad and len(moved) == 1 and stride(read.args[moved[0]], v) == 1:
            steppers[v] = moved[0]
    runs = []
    for v, dimension in steppers.items():
        if extent_of(v) % product.microkernel.depth != 0:
            continue
        runs.append(Run((v,), (dimension,)))
        if read.args[dimension] is v and v.extent == read.tensor.shape[dimension]:
            outer = [w for w, d in steppers.items() if d != dimension]
            runs += [Run((w, v), (steppers[w], dimension)) for w in outer[-1:]]
    runs.sort(key=lambda run: (points(run.axes, ample=True), run.axes[-1] is product.summed[-1]))
    return runs[::-1]
