"""How much is worked out at compile time. Past these nothing is refused: it is left to run time."""

from __future__ import annotations

import math

from onnxite.graph import nodes
from onnxite.symbolic import Expr, Op, Reduce, estimate, find
from onnxite.symbolic.memo import memoized
from onnxite.symbolic.polynomial import Poly

_INSTRUCTIONS = frozenset((
    "add", "sub", "mul", "div", "fma", "neg", "abs", "min", "max", "sqrt", "floor", "ceil",
    "select", "branch",
))  # fmt: skip
_DEEPEST_KERNEL = 120
_DEEPEST_FORMULA = 32
_LONGEST_FORMULA = 400  # operands, as it would be written out

_MOST_STEPS = 1 << 30  # of the reductions in one node
_SPARE_BYTES = 1 << 26
_SPARE_STEPS = 1 << 31
_BYTES_PER_WEIGHT_BYTE = 32  # two bits become a float, and then some
_STEPS_PER_WEIGHT_BYTE = 256


def _levels(node: Expr) -> int:
    """About how deep it is once lowering has spelled it in instructions."""
    if not isinstance(node, Op):
        return 1
    if node.kind == "bitcast":
        return 4 if node.args[0].dtype.is_float else 1  # a chain settles the operand's NaNs
    if node.kind == "cast":
        return 4 if node.dtype.is_narrow or node.args[0].dtype.is_narrow else 1
    return 20 if node.dtype.is_float and node.kind not in _INSTRUCTIONS else 1


def _depth(node: Expr, known: dict[int, int]) -> int:
    deepest = 0
    for arg in node.args:
        if (depth := known.get(arg.serial) or _depth(arg, known)) > deepest:
            deepest = depth
    depth = known[node.serial] = deepest + _levels(node)
    return depth


def is_too_deep(formula: Expr, known: dict[int, int]) -> bool:
    """Whether lowering it might exhaust Python's stack. `known` keeps depths between calls."""
    return _depth(formula, known) > _DEEPEST_KERNEL


@memoized
def is_unwieldy(formula: Expr) -> bool:
    """Whether a size, or an element that follows from sizes, has outgrown symbolic treatment."""
    stack, length = [(formula, 0)], 0
    while stack:
        node, depth = stack.pop()
        length += sum(map(len, node.terms)) if isinstance(node, Poly) else len(node.args)
        if depth > _DEEPEST_FORMULA or length > _LONGEST_FORMULA:
            return True
        stack += [(arg, depth + _levels(node)) for arg in node.args]
    return False


class Allowance:
    """What one pass may spend on constants, so that a small model cannot fold to a huge one."""

    def __init__(self, weight_bytes: int = 0) -> None:
        self._bytes = _SPARE_BYTES + _BYTES_PER_WEIGHT_BYTE * weight_bytes
        self._steps = _SPARE_STEPS + _STEPS_PER_WEIGHT_BYTE * weight_bytes

    def spend(self, node: nodes.Node) -> bool:
        """Whether the node may be evaluated. If so, its cost is taken off."""
        (result,) = node.outputs
        size = result.likely_size * result.dtype.itemsize
        steps = result.likely_size * _steps(*node.expressions)
        if size > self._bytes or steps > min(self._steps, _MOST_STEPS):
            return False
        self._bytes, self._steps = self._bytes - size, self._steps - steps
        return True


def _steps(*formulas: Expr) -> int:
    return sum(
        math.prod(map(estimate, reduction.args[1:])) * max(_steps(reduction.body), 1)
        for reduction in find(Reduce, *formulas)
    )
