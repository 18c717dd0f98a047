"""Giving a product its left operand in a narrower form, made where the floats were."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxite.cpu.narrow.nodes import Rounding
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.dtypes import int32
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.passes.sums import points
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
    ravel,
    stride,
    substitute,
)


class Rows(NamedTuple):
    """A left operand, as rows that a product reads whole: it takes the one at `at`."""

    axes: tuple[Var, ...]
    inner: tuple[Var, ...]  # the product's last summed axes
    body: Expr
    at: tuple[Expr, ...]


def rows_of(node: PackedProduct, graph: Graph) -> Rows | None:
    """Windows that overlap share the rows of their tensor. None unless rows have a fixed length."""
    read, summed = node.left, (*node.taps, node.run)
    if not isinstance(read, Read) or not all(isinstance(v.extent, Const) for v in summed):
        return None
    own = tuple(v for v in (*node.batch, *node.rows) if v in read.free)
    shifting = [
        i for i in read.args if not i.free.isdisjoint(node.taps) and not i.free.isdisjoint(own)
    ]
    size = math.prod(estimate(n, ample=True) for n in read.tensor.shape)
    if node.guard is TRUE and (not shifting or points([*own, *summed], ample=True) <= size):
        return Rows(own, summed, read, own)
    if node.run not in read.free:
        return None
    x, (*outer, last) = read.tensor, graph.memory_order(read.tensor)
    groups = tuple(v for v in node.batch if v in read.args[last].free)
    if not read.args[last].free <= {node.run, *groups} or not node.guard.free.isdisjoint(groups):
        return None
    axes = {d: axis(f"r{d}", x.shape[d]) for d in outer}
    body = x[[axes.get(d, index) for d, index in enumerate(read.args)]]
    return Rows(
        (*axes.values(), *groups), (node.run,), body, (*[read.args[d] for d in outer], *groups)
    )


def _runs_along(formula: Expr, inner: Sequence[Var], graph: Graph) -> bool:
    """Whether a row needs each reduction once, and whole vectors of what it reads."""
    if not all(total.free.isdisjoint(inner) for total in find(Reduce, formula)):
        return False
    for read in (read for read in find(Read, formula) if inner[-1] in read.free):
        *outer, last = (read.args[d] for d in graph.memory_order(read.tensor))
        if stride(last, inner[-1]) != 1 or any(inner[-1] in index.free for index in outer):
            return False
    return True


def _with_formula(rows: Rows, maker: nodes.Node | None, graph: Graph) -> Rows | None:
    """The rows computed in place of being read, if `maker` is a map that they would not repeat."""
    if not isinstance(maker, nodes.Compute) or not isinstance(rows.body, Read):
        return None
    formula = maker.element(rows.body.args)
    is_once = points([*rows.axes, *rows.inner], ample=True) <= points(
        [v for v in maker.axes if isinstance(v, Var)], ample=True
    )
    has_own_sums = all(total.free.issuperset(rows.axes) for total in find(Reduce, formula))
    fits = is_once and has_own_sums and _runs_along(formula, rows.inner, graph)
    return rows._replace(body=formula) if fits else None


class Rounder:
    """For one region. `private` has the makers of its tensors that have one reader."""

    def __init__(self, graph: Graph, private: Mapping[Tensor, nodes.Node]) -> None:
        self._graph, self._private = graph, private
        self._made: dict[object, Tensor] = {}

    def reading_blocks(
        self, node: PackedProduct, rows: Rows, factors: Tensor | None, before: list[nodes.Node]
    ) -> PackedProduct:
        """The nodes `before` it may gain the one that rounds its rows, times `factors`."""
        form, origins = node.microkernel.rounded, node.origins
        assert form is not None and isinstance(rows.body, Read)
        maker = self._private.get(rows.body.tensor)
        if maker and (computed := _with_formula(rows, maker, self._graph)):
            rows, origins = computed, maker.origins
        if factors is not None:
            position = ravel(rows.inner, [*map(extent_of, rows.inner)])
            rows = rows._replace(body=rows.body * factors[position])
        own, count = (*rows.axes, *rows.inner), len(rows.axes)
        axes = tuple(axis(f"r{i}", extent_of(v)) for i, v in enumerate(own))
        body = substitute(rows.body, dict(zip(own, axes, strict=True)))
        run = axis("word", -(-points(rows.inner) // form.size) * form.words)
        if (key := (body, axes, count, form)) not in self._made:
            words = self._made[key] = Tensor(int32, [*map(extent_of, (*rows.axes, run))])
            outer, inner = axes[:count], axes[count:]
            before.append(
                Rounding(
                    outputs=(words,), origins=origins, rows=outer, inner=inner, body=body, form=form
                )
            )
        taps = tuple(v for v in node.taps if v not in rows.inner)
        return replace(node, taps=taps, run=run, left=self._made[key][*rows.at, run])
