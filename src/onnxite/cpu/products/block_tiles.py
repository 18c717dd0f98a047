"""Weights that are quantized in blocks, turned into floats in registers.

A few rows take them straight from there. For more, a slice is unpacked once for the float tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import Blocks, Microkernel
from onnxite.cpu.products.tile_calls import TileCall, cleared_sums
from onnxite.dtypes import float32, int32, uint32
from onnxite.loops import Buffer, Builder, Function, lane
from onnxite.lowering.records import define, field
from onnxite.symbolic import Expr, Var, apply, bitcast, const, equal


class _Block:
    """One block of a panel: a row of scales, perhaps one of zero points, and rows of words."""

    def __init__(self, b: Builder, blocks: Blocks, address: Expr, panel: int, cpu: Cpu) -> None:
        self._b, self._blocks, self._panel, self._cpu = b, blocks, panel, cpu
        address = b.let(address, "block")
        self._head, self._words = Buffer(address, float32), Buffer(address, uint32)

    def _place(self, row: Expr | int, vector: int) -> Expr:
        lanes = self._cpu.lanes()
        return row * self._panel + vector * lanes + lane(lanes)

    def scale(self, vector: int) -> Expr:
        return self._head[self._place(0, vector)]

    def prefetch(self, row: Expr | int) -> None:
        start = self._words.address_of(row * self._panel) + self._cpu.costs.products.stream_ahead
        for offset in range(0, self._panel * int32.itemsize, self._cpu.target.cache_line):
            self._b.call("prefetch", start + offset)

    def centered(self, word: Expr, vector: int) -> Callable[[int], Expr]:
        """The codes of a row of words, less their zero point, by their place in the word.

        Under the right exponent, a code's bits where they lie are a float: a power of two plus it.
        With ones above the codes, a single mask picks both the code and that exponent.
        """
        b, blocks = self._b, self._blocks
        low = b.let(self._words[self._place(blocks.head + word, vector)])
        halves = [b.let(half | 0xFFFF0000) for half in (low, low >> 16)]

        def code(place: int) -> Expr:
            half, shift = divmod(place * blocks.bits, 16)
            power = const(2 ** (23 - shift), float32)
            mask = bitcast(power, uint32) | (2**blocks.bits - 1) << shift
            value = bitcast(halves[half] & mask, float32)
            if blocks.zero is not None:
                return b.let(value - (power + blocks.zero))
            return b.let(value - power - self._head[self._place(1, vector)])

        return code

    def times(
        self, rows: Sequence[Expr], first: Expr, vectors: int
    ) -> dict[tuple[int, int], list[Var]]:
        """By row and vector, partial sums over the block, for left `rows` from `first` on."""
        b, blocks, cpu, each = self._b, self._blocks, self._cpu, 32 // self._blocks.bits
        cells = [(r, v) for r in range(len(rows)) for v in range(vectors)]
        room = cpu.target.vector_registers // cpu.costs.products.registers_per_sum
        chains = min(max(min(cpu.costs.sums_in_flight, room) // len(cells), 1), each)
        for row in range(blocks.head):
            self.prefetch(row)
        sums = {c: [b.variable(0.0, "partial", cpu.lanes()) for _ in range(chains)] for c in cells}
        with b.loop(blocks.size // each, name="word") as word:
            self.prefetch(blocks.head + word)
            skip = (first + word * each) * float32.itemsize
            lefts = [Buffer(b.let(start + skip), float32) for start in rows]
            codes = [self.centered(word, v) for v in range(vectors)]
            for place in range(each):
                rights = [code(place) for code in codes]
                for r, left in enumerate(lefts):
                    x = b.let(left[place])
                    for v, right in enumerate(rights):
                        total = sums[r, v][place % chains]
                        b.assign(total, apply("fma", x, right, total))
        return sums


def write_block_tile(
    kernel: Microkernel, panel: int, vectors: int, cpu: Cpu, b: Builder, call: TileCall
) -> None:
    """A tile with a block for a step. Each block's sums are scaled once."""
    lanes, out, blocks = cpu.lanes(), cleared_sums(b, call, float32, panel, cpu), kernel.scales
    assert blocks is not None
    for height in range(1, cpu.tile_rows(kernel, panel) + 1):
        with b.when(equal(call.rows, height)), b.loop(call.taps, name="tap") as tap:
            starts = [b.let(field(call.table, tap * call.table_stride + r)) for r in range(height)]
            with b.loop(call.run, name="number") as number:
                skipped = (tap * call.run + number) * blocks.rows * panel * int32.itemsize
                block = _Block(b, blocks, call.weights + skipped, panel, cpu)
                sums = block.times(starts, (call.first + number) * blocks.size, vectors)
                for (r, v), (head, *others) in sums.items():
                    at = r * panel + v * lanes + lane(lanes)
                    b.store(out, at, apply("fma", sum(others, head), block.scale(v), out[at]))


@dataclass(frozen=True)
class Unpacking:
    """Makes the packed floats of a tile from quantized blocks."""

    blocks: Blocks
    panel: int

    @property
    def name(self) -> str:
        return f"unpack_{self.blocks}_{self.panel}"

    def function(self, cpu: Cpu) -> Function:
        blocks, panel = self.blocks, self.panel
        lanes, each = cpu.lanes(), 32 // blocks.bits

        def write(b: Builder, weights: Expr, count: Expr, floats: Expr) -> None:
            out = Buffer(floats, float32)
            with b.loop(count, name="number") as number:
                address = weights + number * blocks.rows * panel * int32.itemsize
                block = _Block(b, blocks, address, panel, cpu)
                scales = [b.let(block.scale(v)) for v in range(panel // lanes)]
                with b.loop(blocks.size // each, name="word") as word:
                    codes = [block.centered(word, v) for v in range(panel // lanes)]
                    for place in range(each):
                        start = (number * blocks.size + word * each + place) * panel
                        for v, (code, scale) in enumerate(zip(codes, scales, strict=True)):
                            b.store(out, start + v * lanes + lane(lanes), code(place) * scale)

        return define(write, self.name)
