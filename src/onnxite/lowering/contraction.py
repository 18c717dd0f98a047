"""What the schedules of a contraction share: its description, and the call of a tile."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from onnxite.graph.nodes import Blocks
from onnxite.loops import Buffer, Builder, Load
from onnxite.lowering.tiles import Tile, Unpacking
from onnxite.symbolic import (
    Const,
    Dim,
    Expr,
    Var,
    as_index,
    ceil_div,
    equal,
    extent_of,
    maximum,
    minimum,
    select,
)

UseTile = Callable[[Tile | Unpacking], str]  # names a function, and sees that it is emitted


@dataclass(frozen=True)
class Product:
    """A `Contract` over flat memory. `zeros` is the address of a run of them."""

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    column: Var
    taps: tuple[Var, ...]
    run: Var
    left: Load
    guard: Expr
    zeros: Expr
    right: Buffer
    matrix: Expr
    panel: int
    total: Var
    epilogue: Expr
    target: Load
    blocks: Blocks | None


def extents(axes: tuple[Var, ...]) -> list[Expr]:
    return [extent_of(v) for v in axes]


class RowTiles:
    """`rows` shared evenly among the fewest tiles of at most `height`, so that none is stunted."""

    def __init__(self, b: Builder, rows: Expr, height: int) -> None:
        self._b = b
        self.count = b.let(maximum(ceil_div(rows, height), 1), "tiles")
        self._short, self._longer = b.let(rows // self.count), b.let(rows % self.count)

    def span(self, tile: Expr) -> tuple[Expr, Expr]:
        """The tile's first row, and how many it has."""
        first = self._b.let(tile * self._short + minimum(tile, self._longer), "row")
        extra = as_index(select(tile < self._longer, 1, 0))
        return first, self._b.let(self._short + extra, "tall")


def call_tile(b: Builder, p: Product, use: UseTile, lanes: int, panel: Expr, *args: Dim) -> None:
    """The last panel may need a narrower tile."""
    columns, full = extent_of(p.column), p.panel // lanes
    panels = as_index(ceil_div(columns, p.panel))
    last = as_index(ceil_div(columns - (panels - 1) * p.panel, lanes))
    narrower = [last.value] if isinstance(last, Const) else range(1, full)
    tile = Tile(p.total.dtype, p.right.dtype, p.panel, full, p.blocks)
    with ExitStack() as otherwise:
        for vectors in (v for v in narrower if v < full):
            with b.when(equal(panel, panels - 1) & equal(last, vectors)):
                b.call(use(tile._replace(vectors=vectors)), *args)
            otherwise.enter_context(b.otherwise())
        b.call(use(tile), *args)
