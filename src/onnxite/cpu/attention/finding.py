"""Recognising a softmax between two products, whichever operators spell it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

from onnxite.cpu.attention.nodes import Attention
from onnxite.cpu.description import Cpu
from onnxite.cpu.products.nodes import PackedProduct, axes_at
from onnxite.dtypes import float32
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.symbolic import (
    TRUE,
    Const,
    Expr,
    Reduce,
    Var,
    as_index,
    extent_of,
    find,
    is_nan,
    is_op,
    select,
    substitute,
    substituter,
)


def _is_over_row(total: Expr, combiner: str, element: Expr, key: Var) -> bool:
    """Whether `total` combines the `element` at each `key`."""
    return (
        isinstance(total, Reduce)
        and total.combiner == combiner
        and total.args[1:] == (extent_of(key),)
        and substitute(total.body, {total.axes[0]: key}) is element
    )


def _normalized(share: Expr, key: Var) -> Expr | None:
    """What `share` is the part of, in its row's sum."""
    for total, element in product(find(Reduce, share)[:1], share.args):
        is_its_sum = _is_over_row(total, "add", element, key)
        if is_its_sum and share in (element / total, element * (1 / total)):
            return element
    return None


def _exponentiated(power: Expr, key: Var) -> Expr | None:
    """What `power` is the exponential of, less its row's maximum."""
    if not is_op(power, "exp") or not is_op(shifted := power.args[0], "sub"):
        return None
    return shifted.args[0] if _is_over_row(shifted.args[1], "max", shifted.args[0], key) else None


def _without_clearing(weight: Expr) -> Expr:
    for share in weight.args[1:] if is_op(weight, "select") else ():
        if not isinstance(share, Const) and weight is select(is_nan(share), 0, share):
            return share
    return weight


def _is_plain(node: nodes.Node | None) -> bool:
    return (
        type(node) is PackedProduct
        and node.total.dtype is float32
        and node.microkernel.scales is None
    )


def _aligned(scores: PackedProduct, values: PackedProduct, read: Read) -> PackedProduct | None:
    """`scores` in the axes of `values`, if `read` is its element for their row and run."""
    if any(index.reads for index in read.args):  # a table of rows can hold no gather
        return None
    pairs = zip(scores.at, read.args, strict=True)
    keys = [(own, at) for own, at in pairs if scores.column in own.free or values.run in at.free]
    if keys != [(scores.column, values.run)] or scores.column.extent is not values.run.extent:
        return None
    axes = axes_at(scores.at, read.args)
    del axes[scores.column]
    if any(not axes[v].free.isdisjoint(values.rows) for v in scores.batch if v in axes):
        return None
    return replace(scores.map(substituter(axes)), batch=values.batch, rows=values.rows)


def _ending_in(
    values: PackedProduct, private: Mapping[Tensor, nodes.Node], cpu: Cpu
) -> tuple[Attention, list[nodes.Node]] | None:
    """And the nodes that it takes in. `private` has the makers of tensors with one reader."""
    if values.taps or values.guard is not TRUE:
        return None
    taken: list[nodes.Node] = []

    def formula(read: Expr | None) -> Expr | None:
        if not isinstance(read, Read) or not isinstance(
            maker := private.get(read.tensor), nodes.Compute
        ):
            return None
        if read.tensor in [r.tensor for r in find(Read, values.epilogue)]:
            return None
        taken.append(maker)
        return maker.element(read.args)

    if (weight := formula(values.left)) is None:
        return None
    share = _without_clearing(weight)
    if (power := formula(_normalized(share, values.run))) is None:
        return None
    read = _exponentiated(power, values.run)
    if not isinstance(read, Read) or not _is_plain(maker := private.get(read.tensor)):
        return None
    assert isinstance(maker, PackedProduct)
    if (scores := _aligned(maker, values, read)) is None:
        return None
    taken.append(maker)
    panels = max(cpu.costs.attention.keys // scores.panel, 1)
    found = Attention(
        outputs=values.outputs,
        origins=tuple(dict.fromkeys(o for node in (*taken[::-1], values) for o in node.origins)),
        scores=scores,
        values=replace(values, left=read),
        clears_nans=share is not weight,
        block=panels * scores.panel,
        leaps=(panels * scores.steps, as_index(panels * scores.panel)),
    )
    return found, taken


def find_attention(graph: Graph, cpu: Cpu) -> Graph:
    readers = graph.reader_counts()

    def visit(region: nodes.Region) -> nodes.Region:
        private = {x: node for node in region.nodes for x in node.outputs if readers[x] == 1}
        absorbed: set[nodes.Node] = set()
        body = []
        for node in reversed(region.nodes):
            if node in absorbed:
                continue
            if isinstance(node, PackedProduct) and _is_plain(node):
                node, taken = _ending_in(node, private, cpu) or (node, [])
                absorbed.update(taken)
            body.append(node)
        return nodes.Region(tuple(reversed(body)), region.results)

    return graph.with_regions(visit)
