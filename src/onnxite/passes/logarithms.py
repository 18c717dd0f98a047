"""The logarithm in a log-softmax or a log-sum-exp that a model spells out, to full accuracy."""

from __future__ import annotations

from dataclasses import replace

from onnxite import symbolic as sym
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.symbolic import Expr, Reduce, apply, is_op


def sharpen_logarithms(graph: Graph) -> Graph:
    """In log(sum(exp(x - max(x)))) the largest term is 1, and adding to it loses the small ones:
    a confident class gets a log-probability of exactly 0. Summing them apart keeps them. This
    changes rounding.
    """
    producers: dict[Tensor, nodes.Compute] = {
        node.output: node for node in graph.body.walk() if isinstance(node, nodes.Compute)
    }

    def formula(expr: Expr) -> Expr:
        """What a value is, seen through tensors."""
        while isinstance(expr, Read) and (made := producers.get(expr.tensor)):
            expr = made.element(expr.args)
        return expr

    def sharpened(node: nodes.Node) -> nodes.Node:
        if not isinstance(node, nodes.Compute) or not is_op(node.body, "log"):
            return node
        total = formula(node.body.args[0])
        if not isinstance(total, Reduce) or total.combiner != "add":
            return node
        term = formula(total.body)
        if not is_op(term, "exp") or not is_op(shift := formula(term.args[0]), "sub"):
            return node
        peak = formula(shift.args[1])
        if not isinstance(peak, Reduce) or peak.combiner != "max":
            return node
        is_peak = sym.equal(term.args[0], 0)
        rest = total.rebind(sym.select(is_peak, 0, term), total.axes)
        peaks = total.rebind(sym.cast(is_peak, term.dtype), total.axes)
        result = sym.select(peaks > 0, apply("log1p", rest + (peaks - 1)), apply("log", rest))
        return replace(node, body=result)

    return graph.with_nodes(sharpened)
