"""Weights that are quantized in blocks, turned into floats in registers.

A few rows take them straight from there. For more, a slice is unpacked once for the float tiles.
"""

from __future__ import annotations

from collections.abc import Callable

from onnxite.dtypes import float32, int32, uint32
from onnxite.graph.nodes import Blocks
from onnxite.loops import Buffer, Builder, Function, lane
from onnxite.lowering.records import define, field
from onnxite.lowering.tile_calls import TileCall, define_tile
from onnxite.symbolic import Expr, apply, as_index, bitcast, const, equal
from onnxite.target import Target

_PREFETCH_BYTES = 4096
_CHAINS = 8  # sums in flight that keep the multipliers busy


class _Block:
    """One block of a panel: a row of scales, perhaps one of zero points, and rows of words."""

    def __init__(self, b: Builder, blocks: Blocks, address: Expr, panel: int, lanes: int) -> None:
        self._b, self._blocks, self._panel, self._lanes = b, blocks, panel, lanes
        address = b.let(address, "block")
        self._head, self._words = Buffer(address, float32), Buffer(address, uint32)

    def _place(self, row: Expr | int, vector: int) -> Expr:
        return row * self._panel + vector * self._lanes + lane(self._lanes)

    def scale(self, vector: int) -> Expr:
        return self._head[self._place(0, vector)]

    def prefetch(self, row: Expr | int, line: int) -> None:
        for offset in range(0, self._panel * 4, line):
            self._b.call(
                "prefetch", self._words.address_of(row * self._panel) + offset + _PREFETCH_BYTES
            )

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


def block_tile(name: str, blocks: Blocks, panel: int, vectors: int, target: Target) -> Function:
    """As `tiles.tile_function`, with a block for a step. Each block's sums are scaled once."""
    lanes, each = target.lanes(float32), 32 // blocks.bits
    block_bytes = blocks.rows * panel * int32.itemsize

    def write(b: Builder, call: TileCall) -> None:
        rows, table, table_stride, taps, first, run, weights, sums, resume, *_ = call
        out = Buffer(as_index(sums), float32)
        with b.when(equal(resume, 0)), b.loop(rows * (panel // lanes)) as i:
            b.store(out, i * lanes + lane(lanes), 0.0)
        for height in range(1, target.tile_rows(panel // lanes) + 1):
            cells = [(r, v) for r in range(height) for v in range(vectors)]
            chains = min(max(min(_CHAINS, target.vector_registers // 4) // len(cells), 1), each)
            with b.when(equal(rows, height)), b.loop(taps, name="tap") as tap:
                starts = [b.let(field(table, tap * table_stride + r)) for r in range(height)]
                with b.loop(run, name="number") as number:
                    address = weights + (tap * run + number) * block_bytes
                    block = _Block(b, blocks, address, panel, lanes)
                    for row in range(blocks.head):
                        block.prefetch(row, target.cache_line)
                    partial = {
                        cell: [b.variable(0.0, "partial", lanes) for _ in range(chains)]
                        for cell in cells
                    }
                    with b.loop(blocks.size // each, name="word") as word:
                        block.prefetch(blocks.head + word, target.cache_line)
                        skip = ((first + number) * blocks.size + word * each) * float32.itemsize
                        lefts = [Buffer(b.let(start + skip), float32) for start in starts]
                        codes = [block.centered(word, v) for v in range(vectors)]
                        for place in range(each):
                            rights = [code(place) for code in codes]
                            for r, left in enumerate(lefts):
                                x = b.let(left[place])
                                for v, right in enumerate(rights):
                                    total = partial[r, v][place % chains]
                                    b.assign(total, apply("fma", x, right, total))
                    for (r, v), (head, *others) in partial.items():
                        at = r * panel + v * lanes + lane(lanes)
                        b.store(out, at, apply("fma", sum(others, head), block.scale(v), out[at]))

    return define_tile(name, write)


def unpack_function(name: str, blocks: Blocks, panel: int, target: Target) -> Function:
    lanes, each = target.lanes(float32), 32 // blocks.bits

    def write(b: Builder, weights: Expr, count: Expr, floats: Expr) -> None:
        out = Buffer(floats, float32)
        with b.loop(count, name="number") as number:
            address = weights + number * blocks.rows * panel * int32.itemsize
            block = _Block(b, blocks, address, panel, lanes)
            scales = [b.let(block.scale(v)) for v in range(panel // lanes)]
            with b.loop(blocks.size // each, name="word") as word:
                codes = [block.centered(word, v) for v in range(panel // lanes)]
                for place in range(each):
                    step = number * blocks.size + word * each + place
                    for v, (code, scale) in enumerate(zip(codes, scales, strict=True)):
                        b.store(out, step * panel + v * lanes + lane(lanes), code(place) * scale)

    return define(write, name)
