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
from onnxite.cpu.products.tile_calls import TileCall, define_tile
from onnxite.loops import Buffer, Builder, Function, lane
from onnxite.lowering.records import field
from onnxite.lowering.vector_math.expansion import expand
from onnxite.symbolic import Expr, Var, as_index, cast, const, equal, rewriter


@dataclass(frozen=True)
class Tile:
    microkernel: Microkernel
    panel: int  # columns in a packed row, and in a row of sums
    vectors: int  # how much of the panel is in use

    @property
    def name(self) -> str:
        return f"tile_{self.microkernel}_{self.panel}_{self.vectors}"

    def function(self, cpu: Cpu) -> Function:
        if scales := self.microkernel.scales:
            write = partial(write_block_tile, scales, self.panel, self.vectors, cpu)
            return define_tile(self.name, write)
        return define_tile(self.name, partial(self._write, cpu))

    def _write(self, cpu: Cpu, b: Builder, call: TileCall) -> None:
        dtype = self.microkernel.total
        lanes, out = cpu.lanes(dtype), Buffer(as_index(call.sums), dtype)
        places = [v * lanes + lane(lanes) for v in range(self.vectors)]
        for height in range(cpu.tile_rows(self.panel // lanes), 0, -1):
            with b.when(equal(call.rows, height)):
                cells = [r * self.panel + place for r in range(height) for place in places]
                totals = [b.variable(const(0, dtype), "total", lanes) for _ in cells]
                with b.loop(call.taps, name="tap") as tap:
                    self._run(cpu, b, call, tap, totals, places)
                with b.when(call.resume > 0):  # only now, or earlier blocks would swamp these terms
                    for total, cell in zip(totals, cells, strict=True):
                        b.assign(total, total + out[cell])
                for total, cell in zip(totals, cells, strict=True):
                    b.store(out, cell, total)
                b.return_if(True, 0)

    def _run(
        self, cpu: Cpu, b: Builder, call: TileCall, tap: Expr, totals: list[Var], places: list[Expr]
    ) -> None:
        """The steps of one tap."""
        kernel, expanded = self.microkernel, rewriter(lambda node: expand(node, cpu.target))
        skip, done = call.first * kernel.total.itemsize, tap * call.run
        rows = range(len(totals) // self.vectors)
        starts = [field(call.table, tap * call.table_stride + r) + skip for r in rows]
        lefts = [Buffer(b.let(start, "row"), kernel.total) for start in starts]
        packed = Buffer(b.let(call.weights + done * self.panel * kernel.word.itemsize), kernel.word)
        costs, step_bytes = cpu.costs.products, self.panel * kernel.word.itemsize
        lines = max(step_bytes // cpu.target.cache_line, 1)
        lines = lines if len(rows) <= costs.streaming_rows else min(lines, costs.prefetched_lines)
        with b.loop(call.run, name="k") as k:
            for i in range(lines):
                skipped = (done + k) * call.ahead_step + i * call.ahead_step // lines
                b.call("prefetch", call.ahead + skipped)
            words = (packed[k * self.panel + place] for place in places)
            rights = [
                b.let(expanded(cast(w, kernel.left)) if w.dtype.is_float else w) for w in words
            ]
            for r, left in enumerate(lefts):
                x = b.let(left[k])
                for total, right in zip(totals[r * self.vectors :], rights, strict=False):
                    b.assign(total, kernel.accumulate(total, x, right))
