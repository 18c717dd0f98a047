"""Keeping a chain's NaNs the same for any number of threads.

Where two NaNs meet, the order of the operands decides which survives, and LLVM orders them freely
in each copy of a formula: a loop's body, its tail, a tile of each height. Only in a `Chain` does
the thread count decide which copy computes an element. So there a computed NaN becomes the standard
one wherever its bits can be seen. A NaN that is only moved keeps its bits. (Winograd's tiles also
follow the thread count, but a block with a NaN is computed directly, in tiles of one height.)
"""

from __future__ import annotations

import math
from dataclasses import replace

from onnxite.cpu.chains.nodes import Chain, Stage
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.symbolic import Const, Expr, is_nan, is_op, rewriter, select


def _shows_bits(x: Expr) -> bool:
    """Floats of under 8 bits have no NaN, and make one a zero by its sign."""
    return is_op(x, "bitcast") or (is_op(x, "cast") and x.dtype.is_float and x.dtype.bits < 8)


class _Settler:
    def __init__(self, result: Tensor) -> None:
        self._seen = {result}  # tensors whose bits matter
        self._done: dict[Expr, Expr] = {}

    def _settled(self, x: Expr) -> Expr:
        if x not in self._done:
            self._done[x] = self._settle(x)
        return self._done[x]

    def _settle(self, x: Expr) -> Expr:
        if isinstance(x, Read):
            self._seen.add(x.tensor)
            return x
        if not x.dtype.is_float or isinstance(x, Const) or _shows_bits(x):
            return x
        if is_op(x, "select") and is_op(test := x.args[0], "lt") and x.args[1] in test.args:
            return select(test, x.args[1], self._settled(x.args[2]))  # a NaN fails the test
        if any(is_op(x, kind) for kind in ("select", "branch", "cast")):
            return x.rebuild([self._settled(arg) for arg in x.args])
        return select(is_nan(x), math.nan, x)

    def _with_settled_operand(self, x: Expr) -> Expr | None:
        return x.rebuild([self._settled(x.args[0])]) if _shows_bits(x) else None

    def stage(self, node: Stage) -> Stage:
        """Call it on a stage's readers first."""
        node = node.map(rewriter(self._with_settled_operand))
        if node.output not in self._seen:
            return node
        if isinstance(node, PackedProduct):
            return replace(node, epilogue=self._settled(node.epilogue))
        return replace(node, body=self._settled(node.body))


def _settled(node: nodes.Node) -> nodes.Node:
    if not isinstance(node, Chain):
        return node
    settler = _Settler(node.output)
    backwards = [replace(link, node=settler.stage(link.node)) for link in reversed(node.links)]
    return replace(node, links=tuple(reversed(backwards)))


def settle_nans(graph: Graph) -> Graph:
    return graph.with_nodes(_settled)
