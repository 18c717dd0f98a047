"""The schedule of a contraction: blocks of rows against panels of packed columns.

A block's left rows are found once, as a table of addresses with one entry for each row and tap.
So a convolution needs no patch matrix, and its padding is the address of a row of zeros.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import replace

from onnxite.cpu.maps.nests import are_adjacent, count_flops
from onnxite.cpu.products.epilogues import finish_tile, prefetch_epilogue
from onnxite.cpu.products.formula import Product, RowTiles, UseTile, call_tile, extents
from onnxite.cpu.products.tiles import Unpacking
from onnxite.cpu.schedule import Schedule
from onnxite.dtypes import int64
from onnxite.loops import Buffer, Builder, Load, lane
from onnxite.lowering.emitter import size_of
from onnxite.lowering.tile_calls import TileCall
from onnxite.runtime.abi import ALIGNMENT, WORD
from onnxite.symbolic import (
    TRUE,
    Const,
    Dim,
    Expr,
    Var,
    as_index,
    axis,
    ceil_div,
    clamp,
    equal,
    estimate,
    extent_of,
    minimum,
    product,
    ravel,
    select,
    substitute,
    substituter,
    unravel,
)
from onnxite.target import Target

_PAGE = 4096
_MOST_BLOCK_ROWS = 256
_FEWEST_BLOCK_TILES = 8
_ENOUGH_PANELS = 16  # for each thread, so that one more or less does not matter


def _with_longest_run(p: Product) -> Product:
    while p.taps and p.guard is TRUE and are_adjacent(p.taps[-1], p.run, [p.left]):
        run = axis("run", extent_of(p.taps[-1]) * extent_of(p.run))
        left = substitute(p.left, {p.taps[-1]: as_index(0), p.run: run})
        assert isinstance(left, Load)
        p = replace(p, taps=p.taps[:-1], run=run, left=left)
    return p


def _fill_table(
    b: Builder, p: Product, table: Buffer, stride: int, first: Expr, count: Expr, lanes: int
) -> None:
    """Along the innermost row axis a vector at a time; a later store mends any overshoot."""
    *outer, inner = p.rows or (axis("row", 1),)
    width, done = extent_of(inner), b.variable(0, "done")
    with b.forever():
        b.break_if(done >= count)
        row = b.let(done)
        *at, start = (b.let(i) for i in unravel(first + row, [*extents(tuple(outer)), width]))
        length = b.let(minimum(width - start, count - row), "length")
        with b.loop(ceil_div(length, lanes)) as vector, ExitStack() as loops:
            offset = vector * lanes + lane(lanes)
            place = substituter(
                {**dict(zip(outer, at, strict=True)), inner: start + offset, p.run: as_index(0)}
            )
            for tap in p.taps:
                loops.enter_context(b.over(tap, 0, extent_of(tap)))
            index = place(p.left.index)
            b.reach(p.left.buffer, index, extent_of(p.run), place(p.guard) & (offset < length))
            address = p.left.buffer.address_of(index)
            entry = ravel(p.taps, extents(p.taps)) * stride + row + offset
            b.store(table, entry, select(place(p.guard), address, p.zeros))
        b.assign(done, row + length)


class _Products:
    """A unit is one panel of one block of rows, or a part of it. A *step* is one row of packed
    weights: one summed position for floats, and several for integers and quantized blocks.
    """

    def __init__(self, p: Product, target: Target, use: UseTile, threads: Dim) -> None:
        self.p, self.target, self.use = p, target, use
        dtype = p.total.dtype
        self.lanes = target.lanes(dtype)
        self.height = target.tile_rows(p.panel // self.lanes)
        self.group = p.blocks.size if p.blocks else dtype.itemsize // p.left.dtype.itemsize
        self.rows, self.taps = (as_index(product(extents(axes))) for axes in (p.rows, p.taps))
        self.run = extent_of(p.run) // self.group
        self.depth = self.taps * self.run
        self.panels = as_index(ceil_div(extent_of(p.column), p.panel))
        self.step_bytes = p.panel * p.right.dtype.itemsize * (p.blocks.rows if p.blocks else 1)
        unpacked_step = p.panel * dtype.itemsize * self.group if p.blocks else self.step_bytes

        # Weights that stay in cache allow small blocks; others must serve many rows once fetched.
        weight_bytes = estimate(self.depth * self.panels) * self.step_bytes
        cached = weight_bytes <= target.l2_bytes // 2 and not p.blocks
        self.most_rows = self.height * _FEWEST_BLOCK_TILES if cached else _MOST_BLOCK_ROWS
        self.blocks = as_index(ceil_div(self.rows, self.most_rows))

        # A slice of a panel shares the cache with the next, which is fetched meanwhile.
        self.along_taps = estimate(self.taps) > 1
        self.sliced, self.steps_each = (
            (self.taps, self.run) if self.along_taps else (self.run, self.taps)
        )
        wanted = 1
        if isinstance(self.depth, Const):
            wanted = math.ceil(self.depth.value * unpacked_step / (target.l2_bytes // 4))
        self.slice_size = as_index(ceil_div(self.sliced, max(wanted, 1)))
        self.slices = estimate(ceil_div(self.sliced, self.slice_size)) if wanted > 1 else 1

        # Where threads would get unequal numbers of panels, each panel's rows are shared out too.
        whole = as_index(product(extents(p.batch))) * self.blocks * self.panels
        uneven = (whole % threads > 0) & (whole < _ENOUGH_PANELS * threads)
        self.parts = as_index(select(uneven, clamp(self.rows // (2 * self.height), 1, threads), 1))
        self.grid = [*extents(p.batch), self.blocks, self.panels, self.parts]

        # Scratch memory holds the sums, then any unpacked weights, then the table.
        self.sums_bytes = (
            (self.most_rows if self.slices > 1 else self.height) * p.panel * dtype.itemsize
        )
        self.table_at = self.sums_bytes + (
            self.slice_size * self.steps_each * unpacked_step if p.blocks else 0
        )
        self.table_stride = self.most_rows + self.lanes

    def emit(self, b: Builder, begin: Expr, end: Expr, scratch: Expr) -> None:
        p = self.p
        table = Buffer(
            b.let(scratch + self.table_at, "table"), int64, self.taps * self.table_stride
        )
        tabled = b.variable(-1, "tabled")
        with b.loop(end, start=begin, name="unit") as number:
            *batch, block, position, part = unravel(number, self.grid)
            for var, value in zip(p.batch, batch, strict=True):
                b.define(var, value)
            panel: Expr = as_index(0)
            if self.panels != 1:
                b.define(panel := Var("panel", extent=self.panels), position)
            first = b.let(self.rows * block // self.blocks, "first")
            count = b.let(self.rows * (block + 1) // self.blocks - first, "count")
            with b.when(~equal(tabled, number // self.parts // self.panels)):
                _fill_table(b, p, table, self.table_stride, first, count, self.target.lanes(int64))
                b.assign(tabled, number // self.parts // self.panels)
            self._panel(b, scratch, table, panel, part, first, count)

    def _panel(
        self,
        b: Builder,
        scratch: Expr,
        table: Buffer,
        panel: Expr,
        part: Expr,
        first: Expr,
        count: Expr,
    ) -> None:
        p, dtype, slices = self.p, self.p.total.dtype, self.slices
        held = Buffer(scratch, dtype, as_index(self.sums_bytes // dtype.itemsize))
        split = RowTiles(b, count, self.height)
        tiles = split.count
        mine, stop = (b.let(tiles * edge // self.parts) for edge in (part, part + 1))
        with b.loop(slices, name="slice") as piece, b.loop(stop, start=mine, name="tile") as tile:
            start = piece * self.slice_size if slices > 1 else as_index(0)
            size = minimum(self.slice_size, self.sliced - start)
            steps, width = size * self.steps_each, self.step_bytes // p.right.dtype.itemsize
            skipped = (p.matrix * self.panels + panel) * self.depth + start * self.steps_each
            b.reach(p.right, skipped * width, steps * width)
            weights = p.right.address_of(skipped * width)

            row, tall = split.span(tile)
            own = row * p.panel if slices > 1 else 0
            b.reach(held, own, tall * p.panel)
            sums = Buffer(b.let(held.address_of(own)), dtype)
            entry = table.address_of(row + (start * self.table_stride if self.along_taps else 0))
            ahead, pace = self._prefetching(weights, steps, tile, tiles)

            def multiply(source: Product, address: Expr, scale: int = 1) -> None:
                """`scale` is how many of this source's steps make one of ours."""
                call = TileCall(
                    rows=tall,
                    table=entry,
                    table_stride=self.table_stride,
                    taps=size if self.along_taps else self.taps,
                    first=0 if self.along_taps else start * scale,
                    run=(self.run if self.along_taps else size) * scale,
                    weights=address,
                    sums=sums.address,
                    resume=piece,
                    ahead=ahead,
                    ahead_step=ceil_div(pace, scale),
                )
                call_tile(b, source, self.use, self.lanes, panel, call, self.depth * scale)

            with b.when(equal(piece, slices - 1)):
                prefetch_epilogue(b, p, first + row, tall, panel, self.target)
            with b.when(equal(tiles, 1) if p.blocks else TRUE):
                multiply(p, weights)
            if p.blocks:  # several tiles share one unpacking
                with b.otherwise():
                    floats = Buffer(scratch + self.sums_bytes, dtype)
                    with b.when(equal(tile, mine)):
                        b.call(
                            self.use(Unpacking(p.blocks, p.panel)), weights, steps, floats.address
                        )
                    multiply(replace(p, right=floats, blocks=None), floats.address, self.group)
            with b.when(equal(piece, slices - 1)):
                finish_tile(b, p, sums, first + row, tall, panel, self.lanes)

    def _prefetching(
        self, weights: Expr, steps: Expr, tile: Expr, tiles: Expr
    ) -> tuple[Expr, Expr]:
        """Where a tile starts to prefetch, and its bytes a step: between them, the next slice."""
        most = self.target.cache_line * (self.group if self.p.blocks else 1)
        pace = minimum(ceil_div(self.step_bytes, tiles), most)
        ahead = weights + steps * (self.step_bytes + tile * pace)
        if self.p.blocks:
            return ahead, pace
        # A lone tile, as in decoding, streams its weights, and does best to look a page ahead.
        ahead = as_index(select(tiles > 1, ahead, weights + _PAGE))
        return ahead, as_index(select(tiles > 1, pace, self.step_bytes))

    def schedule(self) -> Schedule:
        p, columns = self.p, extent_of(self.p.column)
        matrices = product(extents(p.batch))
        outputs = matrices * self.rows * columns
        each = self.depth * (self.group if p.blocks else 1) + size_of(p.epilogue)
        lines = matrices * self.depth * self.panels * self.step_bytes // self.target.cache_line
        table_bytes = ceil_div(self.taps * self.table_stride * WORD, ALIGNMENT) * ALIGNMENT
        return Schedule(
            units=product(self.grid),
            cycles=outputs * each // (2 * self.lanes) + lines,
            flops=outputs * (2 * self.depth * self.group + count_flops((), p.epilogue)),
            note=(
                f"tiles of {self.height}x{p.panel}: {self.rows} rows in blocks of "
                f"{self.most_rows}, {columns} columns, {self.taps} taps of {self.run} in "
                f"{self.slices} slice(s)"
            ),
            emit=self.emit,
            scratch=self.table_at + table_bytes,
        )


def products(p: Product, target: Target, use: UseTile, threads: Dim) -> Schedule:
    return _Products(_with_longest_run(p), target, use, threads).schedule()
