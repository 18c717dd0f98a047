"""From a product's integer sum to the next layer's code in as few steps as can be.

Between the two lie scales, a bias, perhaps a residual and a clip, and a division by the next scale.
Their constants are multiplied out, which leaves one multiply-add for each term. That changes
rounding, so it is done only where `scaled_sum` or `in_steps` has given that up.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxite.dtypes import ROUNDERS, Array, float32
from onnxite.graph import Graph, nodes
from onnxite.graph.evaluator import evaluate_compute
from onnxite.graph.primitives import is_constant, tabulate
from onnxite.graph.tensor import stored
from onnxite.ops.quantized.linear import floored
from onnxite.passes.quantized_forms import is_in_steps, is_scaled_sum
from onnxite.symbolic import Const, Expr, Op, apply, const, is_op, rewriter, select, walk

_ZERO, _ONE, _ROUNDER = (const(n, float32) for n in (0, 1, ROUNDERS[float32]))


def _values(value: Expr) -> Array | None:
    """Of a constant that differs along one axis at most."""
    if len(value.free) > 1 or any(v.extent is None for v in value.free):
        return None
    table = tabulate(value, [*value.free])
    return evaluate_compute(table, {}) if is_constant(table) else None


def _folded(value: Expr) -> Expr:
    values = _values(value)
    assert values is not None
    return stored(values)[[*value.free]]


class _Line(NamedTuple):
    """The sum of each term times its factor, and the offset; then held within the bounds."""

    terms: tuple[tuple[Expr, Expr], ...]
    offset: Expr = _ZERO
    least: Expr | None = None
    greatest: Expr | None = None

    @property
    def constants(self) -> list[Expr]:
        bounds = (x for x in (self.least, self.greatest) if x is not None)
        return [*[factor for _, factor in self.terms], self.offset, *bounds]

    def scaled(self, kind: str, by: Expr) -> _Line:
        def scale(x: Expr) -> Expr:
            return apply(kind, x, by)

        least, greatest = (x if x is None else scale(x) for x in (self.least, self.greatest))
        terms = tuple((term, scale(factor)) for term, factor in self.terms)
        return _Line(terms, scale(self.offset), least, greatest)


def _unbounded(value: Expr) -> _Line:
    line = _line(value)
    return line if line.least is line.greatest is None else _Line(((value, _ONE),))


def _line(value: Expr) -> _Line:
    if _values(value) is not None:
        return _Line((), value)
    kind, args = (value.kind, value.args) if isinstance(value, Op) else ("", ())
    if kind == "fma":
        scaled = args[0] * args[1]
        return _line(scaled if args[2] is _ZERO else scaled + args[2])
    if kind == "add":
        a, b = map(_unbounded, args)
        return _Line(a.terms + b.terms, a.offset + b.offset)
    for x, other in (
        (args, args[::-1]) if kind in ("mul", "min", "max") else [args] * (kind == "div")
    ):
        if kind in ("mul", "div") and (factors := _values(other)) is not None:
            return (_line(x) if (factors > 0).all() else _unbounded(x)).scaled(kind, other)
        if kind == "max" and isinstance(other, Const):
            return _unbounded(x)._replace(least=other)
        if kind == "min" and isinstance(other, Const) and (line := _line(x)).greatest is None:
            return line._replace(greatest=other)
    return _Line(((value, _ONE),))


def _spelled(line: _Line) -> Expr | None:
    """Without its bounds. None unless its constants make small tables of finite numbers."""
    tables = map(_values, line.constants)
    if not line.terms or not all(x is not None and np.isfinite(x).all() for x in tables):
        return None
    total = _folded(line.offset)
    for term, factor in line.terms:
        total = apply("fma", term, _folded(factor), total)
    return total


def _shortened(node: Expr) -> Expr | None:
    """`node`, if it is the float whose low bits become a code."""
    if not is_op(node, "select") or not is_op(rounded := node.args[1], "add"):
        return None
    if rounded.args[1] is not _ROUNDER or node is not floored(rounded):
        return None
    line = _line(rounded.args[0])
    if (steps := _spelled(line)) is None:
        return None
    rounded = steps + _ROUNDER  # rounding keeps order, so the bounds may come after it
    least = _ONE if line.least is None else _folded(floored(line.least + _ROUNDER))
    rounded = select(rounded > least, rounded, least)
    if line.greatest is None:
        return rounded
    greatest = _folded(floored(line.greatest + _ROUNDER))
    return select(rounded < greatest, rounded, greatest)


def _merged(node: Expr) -> Expr | None:
    """A scaled sum, with the constant that is added to it or multiplies it."""
    if not (is_op(node, "add") or is_op(node, "mul")) or not any(map(is_scaled_sum, node.args)):
        return None
    if _ROUNDER in node.args:  # it would leave the offset no fraction
        return None
    line = _line(node)
    return _spelled(line) if len(line.terms) == 1 and line.terms[0][0] is not node else None


def _is_free(body: Expr) -> bool:
    return any(is_scaled_sum(part) or is_in_steps(part) for part in walk(body))


def shorten_requantizing(graph: Graph) -> Graph:
    def visit(node: nodes.Node) -> nodes.Node:
        if not isinstance(node, nodes.Compute) or not _is_free(node.body):
            return node
        return replace(node, body=rewriter(_merged)(rewriter(_shortened)(node.body)))

    return graph.with_nodes(visit)
