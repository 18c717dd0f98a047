"""A product whose tiles are in matrix registers, where the system allows it and rows are many."""

from __future__ import annotations

from onnxite.cpu.description import Cpu
from onnxite.cpu.products.blocking import Blocking, Place
from onnxite.cpu.products.formula import FlatProduct, RowTiles, extents
from onnxite.cpu.products.matrix_tiles import CHUNK, HEIGHT, Gathering, MatrixTile, row_bytes
from onnxite.cpu.products.tile_calls import TileCall
from onnxite.cpu.schedule import HAS_MATRICES, TaskBuilder
from onnxite.loops import Buffer
from onnxite.runtime.abi import WORD
from onnxite.symbolic import (
    FALSE,
    Dim,
    Expr,
    as_index,
    ceil_div,
    clamp,
    extent_of,
    minimum,
    product,
)


def suits_matrices(p: FlatProduct, cpu: Cpu) -> Expr:
    if not p.microkernel.matrix:
        return FALSE
    rows, taps = (as_index(product(extents(axes))) for axes in (p.rows, p.taps))
    depth = taps * (extent_of(p.run) // p.microkernel.step)
    return (rows >= cpu.costs.products.fewest_matrix_rows) & (depth >= CHUNK)


class MatrixBlocking(Blocking):
    """Where the run finds that they do not suit, vector tiles take over."""

    def __init__(self, p: FlatProduct, cpu: Cpu, threads: Dim) -> None:
        super().__init__(p, cpu, threads)
        self.title, self.speedup = "matrix tiles", cpu.costs.products.matrix_speedup
        self._is_on = suits_matrices(p, cpu) & (HAS_MATRICES > 0)

    def _cuts(self) -> tuple[int, Expr, Expr]:
        """A block's gathered rows stay in cache, and the sums in their registers."""
        costs = self.cpu.costs.products
        fit = costs.slice_bytes // (as_index(row_bytes(self.depth)) * HEIGHT)
        return HEIGHT, clamp(fit, 1, costs.most_block_rows // HEIGHT) * HEIGHT, as_index(1)

    def _staged_bytes(self) -> Dim:
        return (minimum(self.most_rows, self.rows) + HEIGHT) * row_bytes(self.depth)

    def emit(self, b: TaskBuilder, begin: Expr, end: Expr, scratch: Expr) -> None:
        with b.when(self._is_on):
            b.call("matrix.enter")
        super().emit(b, begin, end, scratch)
        with b.when(self._is_on):
            b.call("matrix.leave")

    def _start_block(
        self, b: TaskBuilder, table: Buffer, first: Expr, count: Expr, staged: Expr
    ) -> None:
        super()._start_block(b, table, first, count, staged)
        with b.when(self._is_on):
            rows = count, table.address, self.table_stride, self.taps, self.run
            b.call_routine(Gathering(), *rows, staged)

    def _multiply(self, b: TaskBuilder, call: TileCall, at: Place) -> None:
        p, line = self.p, self.cpu.target.cache_line
        with b.when(self._is_on):
            tile = MatrixTile(p.microkernel, p.panel)
            lines = ceil_div(CHUNK * self.step_bytes // line, tile.passes * at.tiles)
            lines = b.let(minimum(lines, self.cpu.costs.products.most_matrix_lines))
            each_tile = tile.passes * ceil_div(self.depth, CHUNK) * lines * line
            ahead = call.weights + self.depth * self.step_bytes + at.tile * each_tile
            operands = at.staged + at.row * row_bytes(self.depth), self.depth, call.weights
            b.call_routine(tile, call.rows, *operands, call.sums, ahead, lines)
        with b.otherwise():
            split = RowTiles(b, as_index(call.rows), self.cpu.tile_rows(p.microkernel, p.panel))
            with b.loop(split.count) as number:
                row, tall = split.span(number)
                sums = call.sums + row * p.panel * p.total.dtype.itemsize
                part = call._replace(rows=tall, table=call.table + row * WORD, sums=sums)
                super()._multiply(b, part, at)
