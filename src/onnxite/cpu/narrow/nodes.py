"""Activations, rounded to blocks of 8-bit codes as the run makes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from onnxite.cpu.microkernels import Rounded
from onnxite.graph.nodes import BackEndNode, ExprMap
from onnxite.symbolic import Expr, Var


@dataclass(frozen=True, eq=False, kw_only=True)
class Rounding(BackEndNode):
    """output[rows] = the words of `body` along the `inner` axes, filled up with zeros."""

    rows: tuple[Var, ...]
    inner: tuple[Var, ...]
    body: Expr
    form: Rounded

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.body,)

    @property
    def symbols_used(self) -> frozenset[Var]:
        return self.body.free.difference(self.rows, self.inner)

    def map(self, change: ExprMap) -> Self:
        return replace(self, body=change(self.body))

    def describe(self, text: Callable[[Expr], str], operands: str) -> str:
        rows, inner = ", ".join(map(text, self.rows)), ", ".join(map(text, self.inner))
        return f"({rows}) -> blocks of {self.form.size} codes({text(self.body)} for {inner})"
