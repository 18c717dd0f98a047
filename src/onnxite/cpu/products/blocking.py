"""How a product is cut: blocks of rows against panels of packed columns.

A block's left rows are found once, as a table of addresses with one entry for each row and tap.
So a convolution needs no patch matrix, and its padding is the address of a row of zeros.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.nests import count_flops
from onnxite.cpu.products.block_tiles import Unpacking
from onnxite.cpu.products.epilogues import finish_tile, prefetch_epilogue
from onnxite.cpu.products.formula import FlatProduct, RowTiles, call_tile, extents
from onnxite.cpu.products.short_sums import Mending
from onnxite.cpu.products.tile_calls import TileCall, prefetched_lines
from onnxite.cpu.schedule import Schedule, TaskBuilder
from onnxite.dtypes import int64
from onnxite.loops import Buffer, Builder, lane
from onnxite.lowering.unrolling import size_of
from onnxite.runtime.abi import ALIGNMENT, WORD
from onnxite.symbolic import (
    TRUE,
    Dim,
    Expr,
    Var,
    all_of,
    as_dim,
    as_index,
    axis,
    ceil_div,
    clamp,
    equal,
    estimate,
    extent_of,
    maximum,
    minimum,
    product,
    ravel,
    select,
    substituter,
    unravel,
)


class Place(NamedTuple):
    """Where a tile is in its unit."""

    panel: Expr
    row: Expr  # its first, in the block
    tile: Expr
    tiles: Expr  # in the block
    is_first: Expr  # that this thread takes of the slice
    staged: Expr  # the address of scratch memory for an operand in another form


def _fill_table(
    b: Builder, p: FlatProduct, table: Buffer, stride: int, first: Expr, count: Expr, lanes: int
) -> None:
    """Along the innermost row axis a vector at a time; a later store mends any overshoot."""
    *outer, inner = p.rows or (axis("row", 1),)

    def fill(row: Expr, at: list[Expr], start: Expr, length: Expr) -> None:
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

    if not outer:
        fill(as_index(0), [], first, count)
        return
    width, done = extent_of(inner), b.variable(0, "done")
    with b.forever():
        b.break_if(done >= count)
        row = b.let(maximum(done, 0))
        *at, start = (b.let(i) for i in unravel(first + row, [*extents(tuple(outer)), width]))
        length = b.let(minimum(width - start, count - row), "length")
        fill(row, at, start, length)
        b.assign(done, row + length)


class Blocking:
    """A unit is one panel of one block of rows, or a part of it. A *step* is the
    microkernel's: one summed position for float32, and several for narrower operands.
    """

    def __init__(self, p: FlatProduct, cpu: Cpu, threads: Dim) -> None:
        self.p, self.cpu = p, cpu
        self.unpacks = p.microkernel.unpacks
        dtype, costs = p.total.dtype, cpu.costs.products
        self.lanes = cpu.lanes(dtype)
        self.title, self.speedup = "tiles", 1
        self.group, self.step_bytes = p.microkernel.terms, p.step_bytes
        self.rows, self.taps = (as_index(product(extents(axes))) for axes in (p.rows, p.taps))
        self.run = extent_of(p.run) // p.microkernel.step
        self.depth = self.taps * self.run
        self.panels = as_index(ceil_div(extent_of(p.column), p.panel))
        self.unpacked_step = (
            p.panel * dtype.itemsize * self.group if self.unpacks else self.step_bytes
        )
        self.height, self.most_rows, wanted = self._cuts()
        self.blocks = as_index(ceil_div(self.rows, self.most_rows))
        self.along_taps = estimate(self.taps, ample=True) > 1
        self.sliced, self.steps_each = (
            (self.taps, self.run) if self.along_taps else (self.run, self.taps)
        )
        self.slice_size = as_index(ceil_div(self.sliced, wanted))
        self.slices = (
            1 if wanted == 1 else as_dim(maximum(ceil_div(self.sliced, self.slice_size), 1))
        )

        # Where threads would get unequal numbers of panels, each panel's rows are shared out too.
        whole = as_index(product(extents(p.batch))) * self.blocks * self.panels
        uneven = (whole % threads > 0) & (whole < costs.enough_panels * threads)
        parts = clamp(self.rows // (costs.fewest_part_tiles * self.height), 1, threads)
        self.parts = as_index(select(uneven, parts, 1))
        self.grid = [*extents(p.batch), self.blocks, self.panels, self.parts]

        # Scratch memory holds the sums, then any staged operand, then the table.
        self.sums_bytes = (
            (self.height if self.slices == 1 else self.most_rows.hi) * p.panel * dtype.itemsize
        )
        self.table_at = self.sums_bytes + self._staged_bytes()
        self.table_stride = self.most_rows.hi + self.lanes

    def _cuts(self) -> tuple[int, Expr, Expr]:
        """The most rows in a tile and in a block, and how many slices a panel should have."""
        height, costs = (
            self.cpu.tile_rows(self.p.microkernel, self.p.panel),
            self.cpu.costs.products,
        )
        # Weights that stay in cache allow small blocks; others must serve many rows once fetched.
        cached = all_of(
            (self.depth * self.panels * self.step_bytes <= costs.cached_weights, not self.unpacks)
        )
        rows = as_index(select(cached, height * costs.fewest_block_tiles, costs.most_block_rows))
        # A slice of a panel shares the cache with the next, which is fetched meanwhile.
        return (
            height,
            rows,
            maximum(ceil_div(self.depth * self.unpacked_step, costs.slice_bytes), 1),
        )

    def _staged_bytes(self) -> Dim:
        return self.slice_size * self.steps_each * self.unpacked_step if self.unpacks else 0

    def emit(self, b: TaskBuilder, begin: Expr, end: Expr, scratch: Expr) -> None:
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
            count = b.let(maximum(self.rows * (block + 1) // self.blocks - first, 0), "count")
            with b.when(~equal(tabled, number // self.parts // self.panels)):
                self._start_block(b, table, first, count, scratch + self.sums_bytes)
                b.assign(tabled, number // self.parts // self.panels)
            self._panel(b, scratch, table, panel, part, first, count)

    def _start_block(
        self, b: TaskBuilder, table: Buffer, first: Expr, count: Expr, staged: Expr
    ) -> None:
        _fill_table(b, self.p, table, self.table_stride, first, count, self.cpu.lanes(int64))

    def _panel(
        self,
        b: TaskBuilder,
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
            start = as_index(0) if slices == 1 else piece * self.slice_size
            size = minimum(self.slice_size, self.sliced - start)
            steps, width = size * self.steps_each, self.step_bytes // p.right.dtype.itemsize
            skipped = p.first_step + panel * p.panel_steps + start * self.steps_each
            b.reach(p.right, skipped * width, steps * width)
            weights = p.right.address_of(skipped * width)

            row, tall = split.span(tile)
            own = 0 if slices == 1 else select(slices > 1, row * p.panel, 0)
            b.reach(held, own, tall * p.panel)
            sums = Buffer(b.let(held.address_of(own)), dtype)
            entry = table.address_of(row + (start * self.table_stride if self.along_taps else 0))
            ahead, pace = self._prefetching(weights, steps, tile, tiles, scratch)
            call = TileCall(
                rows=tall,
                table=entry,
                table_stride=self.table_stride,
                taps=size if self.along_taps else self.taps,
                first=0 if self.along_taps else start,
                run=self.run if self.along_taps else size,
                weights=weights,
                sums=sums.address,
                resume=piece,
                ahead=ahead,
                ahead_step=pace,
            )
            with b.when(equal(piece, slices - 1)):
                prefetch_epilogue(b, p, first + row, tall, panel, self.cpu)
            at = Place(panel, row, tile, tiles, equal(tile, mine), scratch + self.sums_bytes)
            self._multiply(b, call, at)
            with b.when(equal(piece, slices - 1)):
                self._mend(b, call._replace(table=table.address_of(row)), panel)
                finish_tile(b, p, sums, first + row, tall, panel, self.cpu)

    def _multiply(self, b: TaskBuilder, call: TileCall, at: Place) -> None:
        p, group, blocks = self.p, self.group, self.p.microkernel.scales
        with b.when(equal(at.tiles, 1) if self.unpacks else TRUE):
            call_tile(b, p, self.cpu, at.panel, call, self.depth)
        if not self.unpacks:
            return
        floats = Buffer(at.staged, p.total.dtype)
        plain = replace(p, right=floats, microkernel=self.cpu.microkernels["float32"])
        unpacked = call._replace(
            first=call.first * group,
            run=call.run * group,
            weights=at.staged,
            ahead_step=ceil_div(call.ahead_step, group),
        )
        with b.otherwise():  # several tiles share one unpacking
            with b.when(at.is_first):
                if blocks:
                    steps = call.taps * call.run
                    b.call_routine(Unpacking(blocks, p.panel), call.weights, steps, at.staged)
                else:  # this tile widens them anyway, and its stores cost nothing more
                    call_tile(b, p, self.cpu, at.panel, call._replace(copy=at.staged), self.depth)
            with b.when(TRUE if blocks else ~at.is_first):
                call_tile(b, plain, self.cpu, at.panel, unpacked, self.depth * group)

    def _mend(self, b: TaskBuilder, call: TileCall, panel: Expr) -> None:
        p = self.p
        if p.remainders is not None:
            rows = call.rows, call.table, self.table_stride, self.taps
            lists = p.remainders.address, p.matrix * self.panels + panel
            words = self.run * p.microkernel.words
            b.call_routine(Mending(p.microkernel, p.panel), *rows, words, *lists, call.sums)

    def _prefetching(
        self, weights: Expr, steps: Expr, tile: Expr, tiles: Expr, scratch: Expr
    ) -> tuple[Expr, Expr]:
        """Where a tile starts to prefetch, and its bytes a step: between them, the next slice."""
        if self.p.stays_cached:  # to ask for what is at hand costs nothing
            return scratch, as_index(0)
        line, costs = self.cpu.target.cache_line, self.cpu.costs.products
        is_blocks = self.unpacks and self.p.microkernel.scales is not None
        most = line * (self.group if is_blocks else prefetched_lines(self.step_bytes, self.cpu))
        pace = minimum(ceil_div(self.step_bytes, tiles), most)
        ahead = weights + steps * (self.step_bytes + tile * pace)
        if is_blocks:
            return ahead, pace
        # A lone tile, as in decoding, streams its weights, and does best to look a page ahead.
        ahead = as_index(select(tiles > 1, ahead, weights + costs.stream_ahead))
        return ahead, as_index(select(tiles > 1, pace, self.step_bytes))

    def schedule(self) -> Schedule:
        p, columns = self.p, extent_of(self.p.column)
        matrices = product(extents(p.batch))
        outputs = matrices * self.rows * columns
        each = self.depth * (
            self.group if self.unpacks else p.microkernel.rows
        ) // self.speedup + size_of(p.epilogue)
        lines = matrices * self.depth * self.panels * self.step_bytes // self.cpu.target.cache_line
        table_bytes = ceil_div(self.taps * self.table_stride * WORD, ALIGNMENT) * ALIGNMENT
        return Schedule(
            units=product(self.grid),
            cycles=outputs * each // (self.cpu.costs.multiply_adds * self.lanes) + lines,
            flops=outputs * (2 * self.depth * self.group + count_flops((), p.epilogue)),
            note=(
                f"{self.title} of {self.height}x{p.panel}: "
                f"{self.rows} rows in blocks of "
                f"{estimate(self.most_rows)}, {columns} columns, {self.taps} taps of {self.run} in "
                f"{estimate(self.slices)} slice(s)"
            ),
            emit=self.emit,
            scratch=self.table_at + table_bytes,
        )
