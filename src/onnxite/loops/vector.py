"""Expressions that exist only in the loop IR: lanes, operations across them, and addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxite.dtypes import DType, int64
from onnxite.symbolic import Combiner, Expr, Var, as_index, axis
from onnxite.symbolic.scalar import vector_op


def lane(count: int) -> Var:
    """The vector 0, 1, ..., count - 1."""
    return axis("lane", count, lanes=count)


def is_lane(var: Var) -> bool:
    return var.lanes > 1 and var.extent is not None


def across(combiner: Combiner, vector: Expr) -> Expr:
    """All lanes combined into a scalar, as a balanced tree."""
    return vector_op("across", vector.dtype, (vector,), 1, combiner)


def any_lane(mask: Expr) -> Expr:
    return mask if mask.lanes == 1 else across("max", mask)


def shuffle(a: Expr, b: Expr, picks: Sequence[int]) -> Expr:
    """Lanes picked from those of `a` followed by those of `b`."""
    return vector_op("shuffle", a.dtype, (a, b), len(picks), tuple(picks))


class Dot(NamedTuple):
    """A lane of the first operand is full of `left`, and one of the second has as many `right`."""

    left: DType
    right: DType
    instruction: str  # LLVM's name for one that takes both as wide as `left`, or else empty
    adds: bool  # whether that takes the total too
    in_halves: bool = False  # each half of a lane has a total of its own, of 16 bits, which wraps
    keeps_order: bool = False  # among its like, which LLVM would regroup with no registers to spare

    def __str__(self) -> str:
        return f"{self.left} by {self.right}"


def dot(form: Dot, total: Expr, a: Expr, b: Expr) -> Expr:
    """`total` plus, in each lane, the dot product of the small numbers packed in `a` and `b`."""
    return vector_op("dot", total.dtype, (total, a, b), max(total.lanes, a.lanes, b.lanes), form)


def address_of(name: str) -> Expr:
    """Where a function or a global of the module is."""
    return as_index(vector_op("address", int64, (), 1, name))
