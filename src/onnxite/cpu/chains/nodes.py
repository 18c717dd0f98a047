"""Stages that run together, a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from onnxite.cpu.products.nodes import PackedProduct
from onnxite.graph import Tensor
from onnxite.graph.nodes import BackEndNode, Compute
from onnxite.symbolic import MAX_SIZE, Expr, Var

Stage: TypeAlias = Compute | PackedProduct

FIRST, LAST = (Var(name, bounds=(0, MAX_SIZE), standard=True) for name in ("first", "last"))


def place_of(node: Stage) -> tuple[Expr, ...]:
    """The position in its output that the stage writes."""
    return node.axes if isinstance(node, Compute) else node.at


@dataclass(frozen=True, eq=False)
class Link:
    """A stage, and the part of its output that one step computes."""

    node: Stage
    pinned: tuple[int, ...]  # dimensions held at one position, the same in every stage
    sliding: int  # the dimension that steps advance along
    # The first and last position that the next stage needs for its own FIRST to LAST.
    needed: tuple[Expr, Expr] = (FIRST, LAST)


@dataclass(frozen=True, eq=False, kw_only=True)
class Chain(BackEndNode):
    """Only the last stage's output is ever whole."""

    links: tuple[Link, ...]

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(link.node for link in self.links)

    def inputs(self) -> list[Tensor]:
        inner = {stage.output for stage in self.stages}
        used = (x for stage in self.stages for x in stage.inputs() if x not in inner)
        return list(dict.fromkeys(used))

    def describe(self, text: Callable[[Expr], str], operands: str) -> str:
        return f"chain along dimension {self.links[-1].sliding}:"
