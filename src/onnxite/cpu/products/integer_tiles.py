"""Tiles whose registers hold the integer sums of one step, of many words. Totals stay in memory.

They serve sums that must be widened from 16 bits now and then, and blocks with scales of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import Blocks, Microkernel, Rounded
from onnxite.cpu.products.tile_calls import TileCall, cleared_sums, prefetch_step
from onnxite.dtypes import DType, float32, int32, uint32
from onnxite.loops import Buffer, Builder, lane
from onnxite.lowering.records import field
from onnxite.lowering.vector_math.expansion import expand
from onnxite.symbolic import Dim, Expr, apply, as_index, cast, const, convert, equal, rewriter

_EACH_BYTE = 0x0101_0101
_ZERO = const(0, int32)


@dataclass(frozen=True)
class _Step:
    b: Builder
    kernel: Microkernel
    panel: int
    places: Sequence[Expr]  # of the vectors in use, in a row
    lefts: Sequence[Expr]  # the address of each row's words
    weights: Expr
    out: Buffer
    prefetch: Callable[[tuple[Dim, int], tuple[int, int]], None]
    cpu: Cpu

    def _row(self, number: Dim, dtype: DType) -> list[Expr]:
        return [Buffer(self.weights, dtype)[number * self.panel + place] for place in self.places]

    def _sums(
        self,
        starts: Sequence[Expr],
        first: Expr,
        words: int,
        rights: Callable[[int], list[Expr]],
        part: tuple[Dim, int] = (0, 1),
    ) -> list[list[Expr]]:
        """By row and vector, over so many `words` of the left operand from `first` on."""
        b, accumulate = self.b, self.kernel.accumulate
        sums = [[start] * len(self.places) for start in starts]
        for word in range(words):
            self.prefetch(part, (word, words))
            row = [*map(b.let, rights(word))]
            for r, left in enumerate(self.lefts):
                x = b.let(Buffer(left, int32)[first + word])
                sums[r] = [b.let(accumulate(s, x, w)) for s, w in zip(sums[r], row, strict=True)]
        return sums

    def exact(self) -> None:
        starts, rights = [_ZERO] * len(self.lefts), lambda word: self._row(word, int32)
        for r, row in enumerate(self._sums(starts, as_index(0), self.kernel.words, rights)):
            for place, halves in zip(self.places, row, strict=True):
                cell = r * self.panel + place
                self.b.store(self.out, cell, self.kernel.widened(self.out[cell], halves))

    def scaled(self, blocks: Blocks, rounded: Rounded, part: Expr) -> None:
        """One block of activations, which is that `part` of a step."""
        b, kernel, each, first = self.b, self.kernel, 8 // blocks.bits, part * rounded.words

        def codes(word: int) -> list[Expr]:
            row, place = (part * (rounded.size // 4) + word) // each, word % each
            mask = (2**blocks.bits - 1) * _EACH_BYTE
            words = self._row(blocks.head + row, uint32)
            if each == 1:
                return [w ^ 128 * _EACH_BYTE if kernel.flips else w for w in words]
            return [w >> place * blocks.bits & mask for w in words]

        starts = [b.let(Buffer(left, int32)[first + rounded.start]) for left in self.lefts]
        parts = part, blocks.span // rounded.size
        sums = self._sums(starts, first, rounded.size // 4, codes, parts)
        widened = rewriter(lambda node: expand(node, self.cpu.target))
        stored = self._row(part * rounded.size // blocks.size, blocks.scale)
        scales = [b.let(widened(convert(scale, float32))) for scale in stored]
        shifts = self._row(1, float32) if rounded.has_sum else []
        shifts = [b.let(float(blocks.centre) - zero) for zero in shifts]
        for r, left in enumerate(self.lefts):
            head = Buffer(left, float32)
            scale = b.let(head[first + rounded.scale])
            for v, total in enumerate(sums[r]):
                value = cast(kernel.widened(_ZERO, total) if kernel.widening else total, float32)
                if rounded.has_sum:
                    value = apply("fma", shifts[v], head[first + rounded.sum], value)
                cell = r * self.panel + self.places[v]
                b.store(self.out, cell, apply("fma", value, scale * scales[v], self.out[cell]))


def write_integer_tile(
    kernel: Microkernel, panel: int, vectors: int, cpu: Cpu, b: Builder, call: TileCall
) -> None:
    lanes, out = cpu.lanes(), cleared_sums(b, call, kernel.total, panel, cpu)
    places = [v * lanes + lane(lanes) for v in range(vectors)]
    blocks, rounded = kernel.scales, kernel.rounded
    left_bytes = kernel.step * (int32 if rounded else kernel.left).itemsize
    step_bytes = kernel.rows * panel * int32.itemsize
    for height in range(cpu.tile_rows(kernel, panel), 0, -1):
        with b.when(equal(call.rows, height)):
            with b.loop(call.taps, name="tap") as tap:
                entries = (field(call.table, tap * call.table_stride + r) for r in range(height))
                starts = [b.let(entry + call.first * left_bytes, "row") for entry in entries]
                with b.loop(call.run, name="k") as k:
                    ahead = partial(
                        prefetch_step, b, call, tap * call.run + k, step_bytes, height, cpu
                    )
                    lefts = [b.let(start + k * left_bytes) for start in starts]
                    weights = b.let(call.weights + (tap * call.run + k) * step_bytes)
                    step = _Step(b, kernel, panel, places, lefts, weights, out, ahead, cpu)
                    if blocks is None or rounded is None:
                        step.exact()
                    else:
                        with b.loop(blocks.span // rounded.size, name="part") as part:
                            step.scaled(blocks, rounded, part)
            b.return_if(True, 0)
