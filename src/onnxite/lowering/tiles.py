"""The register tile: the one inner loop of every convolution and matrix product.

A tile holds a few rows by a few vectors of sums in registers. Each step loads one row of packed
weights, and multiplies it by one value from each left row. Tiles are functions that all of a
model's kernels share; they leave their sums in a small buffer, for the kernel's epilogue.
"""

from __future__ import annotations

from typing import NamedTuple

from onnxite.dtypes import DType, int32
from onnxite.graph.nodes import Blocks
from onnxite.loops import Buffer, Builder, Function, dot, lane
from onnxite.lowering.blocks import block_tile, unpack_function
from onnxite.lowering.expansion import expand
from onnxite.lowering.native.records import define, field
from onnxite.symbolic import Expr, Var, apply, cast, const, equal, minimum, rewriter
from onnxite.target import Target


class Tile(NamedTuple):
    dtype: DType  # of the sums; the left operand is read in words of this size
    stored: DType  # of the packed operand
    panel: int  # columns in a packed row, and in a row of sums
    vectors: int  # how much of the panel is in use
    blocks: Blocks | None = None

    @property
    def name(self) -> str:
        stored = self.blocks or self.stored
        return f"tile_{self.dtype}_{stored}_{self.panel}_{self.vectors}"


class Unpacking(NamedTuple):
    """Makes the packed floats of a tile from quantized blocks."""

    blocks: Blocks
    panel: int

    @property
    def name(self) -> str:
        return f"unpack_{self.blocks}_{self.panel}"


def tile_function(tile: Tile | Unpacking, target: Target) -> Function:
    if isinstance(tile, Unpacking):
        return unpack_function(tile.name, *tile, target)
    if tile.blocks is not None:
        return block_tile(tile.name, tile.blocks, tile.panel, tile.vectors, target)
    lanes = target.lanes(tile.dtype)
    expanded = rewriter(lambda node: expand(node, target))
    places = [v * lanes + lane(lanes) for v in range(tile.vectors)]

    def widened(right: Expr) -> Expr:
        return right if tile.dtype is int32 else expanded(cast(right, tile.dtype))

    def accumulated(total: Expr, left: Expr, right: Expr) -> Expr:
        if tile.dtype is int32:
            return dot(target.dot_operand, total, left, right)
        return apply("fma", left, right, total)

    def write(
        b: Builder,
        rows: Expr,
        table: Expr,  # for each tap, the address of each left row
        table_stride: Expr,
        taps: Expr,
        first: Expr,
        run: Expr,
        weights: Expr,
        sums: Expr,
        resume: Expr,  # whether to add to the sums that are there
        ahead: Expr,  # memory to prefetch meanwhile, `ahead_step` bytes a step
        ahead_step: Expr,
        block: Expr,  # steps that are summed from zero
    ) -> None:
        out, adds = Buffer(sums, tile.dtype), b.variable(0, "adds")
        b.assign(adds, resume)
        tap, k, room = (b.variable(0, name) for name in ("tap", "k", "room"))

        def stretch(totals: list[Var], height: int) -> None:
            """The steps up to the end of the tap or of the block."""
            count, done = b.let(minimum(run - k, room), "count"), b.let(tap * run + k, "done")
            skip = (first + k) * tile.dtype.itemsize
            starts = [field(table, tap * table_stride + r) + skip for r in range(height)]
            lefts = [Buffer(b.let(start, "row"), tile.dtype) for start in starts]
            packed = Buffer(b.let(weights + done * tile.panel * tile.stored.itemsize), tile.stored)
            with b.loop(count, name="step") as step:
                b.call("prefetch", ahead + (done + step) * ahead_step)
                rights = [b.let(widened(packed[step * tile.panel + p])) for p in places]
                for r, left in enumerate(lefts):
                    x = b.let(left[step])
                    for total, right in zip(totals[r * tile.vectors :], rights, strict=False):
                        b.assign(total, accumulated(total, x, right))
            b.assign(room, room - count)
            b.assign(k, k + count)
            with b.when(k >= run):
                b.assign(k, 0)
                b.assign(tap, tap + 1)

        for height in range(target.tile_rows(tile.panel // lanes), 0, -1):
            with b.when(equal(rows, height)), b.forever():
                cells = [r * tile.panel + place for r in range(height) for place in places]
                totals = [b.variable(const(0, tile.dtype), "total", lanes) for _ in cells]
                b.assign(room, block)
                with b.forever():
                    b.break_if((tap >= taps) | (room <= 0))
                    stretch(totals, height)
                with b.when(adds > 0):  # only now, or earlier blocks would swamp these terms
                    for total, cell in zip(totals, cells, strict=True):
                        b.assign(total, total + out[cell])
                for total, cell in zip(totals, cells, strict=True):
                    b.store(out, cell, total)
                b.return_if(tap >= taps, 0)
                b.assign(adds, 1)

    return define(write, tile.name)
