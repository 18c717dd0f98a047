"""Recognising a sum of products by its structure, whichever operator it came from."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import Microkernel
from onnxite.cpu.products.nodes import Product
from onnxite.dtypes import DType, float32, float64, int32
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.passes.sums import is_fixed, is_product, points
from onnxite.symbolic import (
    TRUE,
    Const,
    Expr,
    Reduce,
    Var,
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

_TOTALS = {dtype: Var("total", dtype, standard=True) for dtype in (float32, float64, int32)}


def _only_product(body: Expr, own: Sequence[Var]) -> Reduce | None:
    """The formula's one sum, if it is of products, always taken, and as long for every output."""
    sums = find(Reduce, body)
    if len(sums) != 1 or not is_product(product := sums[0]):
        return None
    if product not in walk(body, into=lambda node: not is_op(node, "branch")):
        return None
    is_even = all(extent.free.isdisjoint(own) and not extent.reads for extent in product.args[1:])
    return product if is_even else None


def _as_operand(factor: Expr, dtype: DType) -> Expr | None:
    narrow = factor.args[0] if factor.dtype is not dtype and is_op(factor, "cast") else factor
    return narrow if narrow.dtype is dtype else None


def _microkernel_for(a: Expr, b: Expr, cpu: Cpu) -> tuple[Microkernel, Expr, Expr] | None:
    """With the factors as it takes them. Integers come in the form that `integers` gives them."""
    for kernel in cpu.microkernels.values():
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


def as_product(
    axes: Sequence[Expr], body: Expr, cpu: Cpu, derived: Container[Tensor] = ()
) -> Product | None:
    """A `Compute`'s formula, if register tiles suit it. The `derived` tensors will be constants."""
    own = [v for v in axes if isinstance(v, Var)]
    if not own or (product := _only_product(body, own)) is None:
        return None
    total, costs = _TOTALS[product.dtype], cpu.costs.products
    summed = [axis(f"s{i}", extent_of(v)) for i, v in enumerate(product.axes)]
    term = substitute(product.body, dict(zip(product.axes, summed, strict=True)))
    if not is_op(term, "mul"):
        return None
    summed, (a, b) = split_axes(summed, term.args)
    if (found := _microkernel_for(a, b, cpu)) is None:
        return None
    kernel, *factors = found
    if extent_of(summed[-1]) % kernel.depth != 0:
        return None
    parts = [*factors, replace_in(body, {product: total}), *axes]
    own, (a, b, epilogue, *at) = split_axes(own, parts)
    lanes = cpu.lanes(total.dtype)

    def arrangement(left: Expr, right: Expr) -> Product:
        columns = [v for v in own if v in right.free and v not in left.free]
        columns.sort(key=lambda v: (extent_of(v) % lanes == 0, min(points([v]), lanes)))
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
        columns = points(option.columns)
        wide = columns >= costs.least_column_fill * lanes and columns > 1
        is_chosen = looked_up(option.right, (*option.columns, *summed)) is not None
        return wide, is_chosen or is_fixed(option.right, derived), own[-1] in option.columns

    best = arrangement(a, b)
    if kernel.left is kernel.right and kernel.total.is_float:
        best = max(best, arrangement(b, a), key=merit)
    wide, fixed, _ = merit(best)
    return best if wide and (fixed or points(best.rows) >= costs.fewest_rows_to_pack) else None


def find_products(graph: Graph, cpu: Cpu) -> Graph:
    def found(node: nodes.Node) -> nodes.Node:
        if isinstance(node, nodes.Compute) and (product := as_product(node.axes, node.body, cpu)):
            return replace(product, outputs=node.outputs, origins=node.origins)
        return node

    return graph.with_nodes(found)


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
    runs.sort(key=lambda run: (points(run.axes), run.axes[-1] is product.summed[-1]))
    return runs[::-1]
