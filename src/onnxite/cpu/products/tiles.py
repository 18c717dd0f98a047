"""The register tile: the one inner loop of every convolution and matrix product.

A tile holds a few rows by a few vectors of sums in registers. Each step loads one row of packed
weights, and multiplies it by one word from each left row. Tiles are routines that all of a model's
kernels share; they leave their sums in a small buffer, for the kernel's epilogue.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import Microkernel
from onnxite.cpu.products.block_tiles import write_block_tile
from onnxite.cpu.products.integer_tiles import write_integer_tile
from onnxite.cpu.products.tile_calls import TileCall, define_tile, prefetch_step
from onnxite.loops import Buffer, Builder, Function, lane, shuffle
from onnxite.lowering.records import field
from onnxite.lowering.vector_math.expansion import expand
from onnxite.symbolic import Expr, Var, as_index, cast, const, equal, rewriter


@dataclass(frozen=True)
class Tile:
    microkernel: Microkernel
    panel: int  # columns in a packed row, and in a row of sums
    vectors: int  # how much of the panel is in use
    copies: bool = False

    @property
    def name(self) -> str:
        return f"tile_{self.microkernel}_{self.panel}_{self.vectors}{'_copies' * self.copies}"

    @property
    def density(self) -> int:
        return self.microkernel.depth * (2 if self.microkernel.square else 1)

    def function(self, cpu: Cpu) -> Function:
        kernel = self.microkernel
        if cpu.keeps_totals_in_memory(kernel):
            write = partial(write_integer_tile, kernel, self.panel, self.vectors, cpu)
        elif kernel.scales:
            write = partial(write_block_tile, kernel, self.panel, self.vectors, cpu)
        else:
            write = partial(self._write, cpu)
        return define_tile(self.name, write)

    def _write(self, cpu: Cpu, b: Builder, call: TileCall) -> None:
        dtype = self.microkernel.total
        lanes, out = cpu.lanes(dtype), Buffer(as_index(call.sums), dtype)
        for height in range(cpu.tile_rows(self.microkernel, self.panel), 0, -1):
            with b.when(equal(call.rows, height)):
                totals = [
                    [b.variable(const(0, dtype), "total", lanes) for _ in range(self.vectors)]
                    for _ in range(height + height % 2 * self.microkernel.takes_squares)
                ]
                with b.loop(call.taps, name="tap") as tap:
                    self._run(cpu, b, call, tap, height, totals)
                if self.microkernel.takes_squares:
                    _squares_to_rows(b, totals)
                cells = {
                    r * self.panel + v * lanes + lane(lanes): total
                    for r in range(height)
                    for v, total in enumerate(totals[r])
                }
                with b.when(call.resume > 0):  # only now, or earlier blocks would swamp these terms
                    for cell, total in cells.items():
                        b.assign(total, total + out[cell])
                for cell, total in cells.items():
                    b.store(out, cell, total)
                b.return_if(True, 0)

    def _run(
        self, cpu: Cpu, b: Builder, call: TileCall, tap: Expr, height: int, totals: list[list[Var]]
    ) -> None:
        """The steps of one tap."""
        kernel, expanded = self.microkernel, rewriter(lambda node: expand(node, cpu.target))
        lanes, width = cpu.lanes(kernel.total), self.panel * kernel.words
        skip, done = call.first * kernel.words * kernel.total.itemsize, tap * call.run
        starts = [field(call.table, tap * call.table_stride + r) + skip for r in range(height)]
        lefts = [Buffer(b.let(start, "row"), kernel.total) for start in starts]
        packed = Buffer(b.let(call.weights + done * width * kernel.word.itemsize), kernel.word)
        if kernel.takes_squares:
            places = [u * lanes for u in range(self.vectors * kernel.words)]
        else:
            rows = range(0, width, self.panel)
            places = [row + v * lanes for row in rows for v in range(self.vectors)]
        with b.loop(call.run, name="k") as k:
            prefetch_step(b, call, done + k, width * kernel.word.itemsize, height, cpu)
            words = (packed[k * width + place + lane(lanes)] for place in places)
            rights = [
                b.let(expanded(cast(w, kernel.left)) if w.dtype.is_float else w) for w in words
            ]
            if self.copies:
                copy = Buffer(as_index(call.copy), kernel.left)
                for place, right in zip(places, rights, strict=True):
                    b.store(copy, (done + k) * width + place + lane(lanes), right)
            (self._squares if kernel.takes_squares else self._step)(b, k, lefts, rights, totals)

    def _step(
        self, b: Builder, k: Expr, lefts: list[Buffer], rights: list[Expr], totals: list[list[Var]]
    ) -> None:
        kernel = self.microkernel
        for left, own in zip(lefts, totals, strict=True):
            sums: list[Expr] = [const(0, kernel.total) if kernel.widening else x for x in own]
            for word in range(kernel.words):
                x, row = b.let(left[k * kernel.words + word]), rights[word * self.vectors :]
                sums = [kernel.accumulate(s, x, w) for s, w in zip(sums, row, strict=False)]
            for total, value in zip(own, sums, strict=True):
                b.assign(total, kernel.widened(total, value) if kernel.widening else value)

    def _squares(
        self, b: Builder, k: Expr, lefts: list[Buffer], rights: list[Expr], totals: list[list[Var]]
    ) -> None:
        """Each vector of sums is two rows by two columns. A last, odd row is taken twice."""
        for r in range(0, len(lefts), 2):
            upper, lower = (lefts[min(i, len(lefts) - 1)][2 * k + lane(2)] for i in (r, r + 1))
            x = b.let(shuffle(upper, lower, range(4)))
            for u, right in enumerate(rights):
                total = totals[r + u % 2][u // 2]
                b.assign(total, self.microkernel.accumulate(total, x, right))


def _squares_to_rows(b: Builder, totals: list[list[Var]]) -> None:
    for upper, lower in zip(totals[::2], totals[1::2], strict=True):
        for squares in zip(upper, lower, strict=True):
            rows = [b.let(shuffle(*squares, picks)) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
            for total, row in zip(squares, rows, strict=True):
                b.assign(total, row)
