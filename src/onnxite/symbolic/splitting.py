"""Splitting loop axes, so that quotients and remainders of them become axes themselves."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite.symbolic.expr import Expr, Op, Var, extent_of
from onnxite.symbolic.rewrite import find, substituter
from onnxite.symbolic.shapes import axis


def split_axes(axes: Sequence[Var], exprs: Sequence[Expr]) -> tuple[list[Var], list[Expr]]:
    """New axes that cover the same points in the same order, and `exprs` in terms of them."""
    axes, exprs = list(axes), list(exprs)
    while True:
        for node in find(Op, *exprs):
            if node.kind not in ("floordiv", "mod"):
                continue
            whole, size = node.args
            if not isinstance(whole, Var) or whole not in axes or size.reads or size.lo < 0:
                continue
            if all(v.extent is None for v in size.free) and extent_of(whole) % size == 0:
                break
        else:
            return axes, exprs
        outer, inner = axis(f"{whole}o", extent_of(whole) // size), axis(f"{whole}i", size)
        position = axes.index(whole)
        axes[position : position + 1] = [outer, inner]
        exprs = list(map(substituter({whole: outer * size + inner}), exprs))
