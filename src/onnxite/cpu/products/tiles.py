"""The register tile: the one inner loop of every convolution and matrix product.

A tile holds a few rows by a few vectors of sums in registers. Each step loads one row of packed
weights, and multiplies it by one value from each left row. Tiles are functions that all of a
model's kernels share; they leave their sums in a small buffer, for the kernel's epilogue.
"""

from __future__ import annotations

from typing import NamedTuple

from onnxite.cpu.products.block_tiles import block_tile, unpack_function
from onnxite.dtypes import DType, int32
from onnxite.graph.nodes import Blocks
from onnxite.loops import Buffer, Builder, Function, dot, lane
from onnxite.lowering.records import field
from onnxite.lowering.tile_calls import TileCall, define_tile
from onnxite.lowering.vector_math.expansion import expand
from onnxite.symbolic import Expr, apply, as_index, cast, const, equal, rewriter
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

    def write(b: Builder, call: TileCall) -> None:
        rows, table, table_stride, taps, first, run, weights, sums, resume, ahead, ahead_step = call
        out = Buffer(as_index(sums), tile.dtype)
        for height in range(target.tile_rows(tile.panel // lanes), 0, -1):
            with b.when(equal(rows, height)):
                cells = [r * tile.panel + place for r in range(height) for place in places]
                totals = [b.variable(const(0, tile.dtype), "total", lanes) for _ in cells]
                with b.loop(taps, name="tap") as tap:
                    skip = first * tile.dtype.itemsize
                    starts = [field(table, tap * table_stride + r) + skip for r in range(height)]
                    lefts = [Buffer(b.let(start, "row"), tile.dtype) for start in starts]
                    done = tap * run
                    packed = Buffer(
                        b.let(weights + done * tile.panel * tile.stored.itemsize), tile.stored
                    )
                    with b.loop(run, name="k") as k:
                        b.call("prefetch", ahead + (done + k) * ahead_step)
                        rights = [b.let(widened(packed[k * tile.panel + p])) for p in places]
                        for r, left in enumerate(lefts):
                            x = b.let(left[k])
                            for total, right in zip(
                                totals[r * tile.vectors :], rights, strict=False
                            ):
                                b.assign(total, accumulated(total, x, right))
                with b.when(resume > 0):  # only now, or earlier blocks would swamp these terms
                    for total, cell in zip(totals, cells, strict=True):
                        b.assign(total, total + out[cell])
                for total, cell in zip(totals, cells, strict=True):
                    b.store(out, cell, total)
                b.return_if(True, 0)

    return define_tile(tile.name, write)
