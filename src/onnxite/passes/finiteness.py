"""Codes with a fixed scale cannot carry NaN or infinity, so a run that has either is stopped."""

from __future__ import annotations

import numpy as np

from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.primitives import define
from onnxite.graph.tracer import literal
from onnxite.symbolic import Const, Expr, Op, Reduce, is_op, reduce, walk

# Of finite operands they give finite results, or else such large ones that the last code suits.
_TAME = frozenset((
    "add", "sub", "mul", "fma", "neg", "abs", "min", "max", "cast", "select", "branch", "tanh",
    "erf", "sigmoid", "floor", "ceil", "round", "sin", "cos",
))  # fmt: skip
_ADVICE = "NaN or infinity, which the fixed scales of a calibrated model cannot carry"


def _may_replace_missing(condition: Expr) -> bool:
    """Whether it is a mask, or a test for one value such as NaN."""
    return any(
        (isinstance(part, Read) and part.dtype.kind == "bool")
        or (is_op(part, "eq") and part.args[0].dtype.is_float)
        for part in walk(condition)
    )


def _is_tame(part: Expr) -> bool:
    """Whether to check its operands will do, in place of its result."""
    if is_op(part, "select") and part.dtype.is_float and _may_replace_missing(part.args[0]):
        return False
    if not isinstance(part, Op) or not part.dtype.is_float or part.kind in _TAME:
        return True
    if not is_op(part, "div"):
        return False
    divisor = part.args[1]
    return not divisor.reads and not (isinstance(divisor, Const) and divisor.value == 0)


class Watch:
    """Follows the top region's nodes in order, and gives the checks that its sites need."""

    def __init__(self, graph: Graph) -> None:
        # The inputs that, if they are finite, make a tensor so. One that is absent may be anything.
        self._doubts = {x: frozenset([x]) for x in graph.inputs}
        self._checked: set[Tensor] = set()

    def _doubts_of(self, x: Tensor) -> frozenset[Tensor] | None:
        if not x.dtype.is_float or x in self._checked:
            return frozenset()
        if x.constant is not None:
            return frozenset() if np.isfinite(x.constant).all() else None
        return self._doubts.get(x)

    def note(self, node: nodes.Node) -> None:
        if isinstance(node, nodes.Compute):
            parts = list(walk(node.body, into=lambda part: not isinstance(part, Read)))
            # Padding for a maximum is infinite, and never the result.
            is_pool = is_op(node.body, "branch") or any(isinstance(p, Reduce) for p in parts)
            numbers = [p.value for p in parts if isinstance(p, Const) and p.dtype.is_float]
            if not all(map(_is_tame, parts)) or not all(
                np.isfinite(n) or (is_pool and n < 0) for n in numbers
            ):
                return
        elif not isinstance(node, nodes.Concat):
            return
        doubts = [self._doubts_of(x) for x in node.inputs()]
        if None not in doubts:
            self._doubts[node.outputs[0]] = frozenset().union(*filter(None, doubts))

    def checks(self, site: Tensor, reader: str) -> list[nodes.Node]:
        """An input is checked in its place where that will do, which leaves the site unstored."""
        doubts = self._doubts_of(site)
        found: list[nodes.Node] = []
        for x in (
            [site] if doubts is None else sorted(doubts - self._checked, key=lambda x: x.serial)
        ):
            self._checked.add(x)
            is_finite = lambda *at, x=x: abs(x[at]) < np.inf
            flag = define((), lambda x=x, test=is_finite: reduce("min", x.shape, test))
            text = f"{reader}: its operand holds" if doubts is None else f"input {x.name!r} holds"
            check = nodes.Check(
                condition=flag.output[()],
                message=literal(f"{text} {_ADVICE}"),
                kind="run" if doubts is None else "input",
            )
            found += [flag, check]
        return found
