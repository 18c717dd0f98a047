"""Exact sums of bytes on a CPU whose fast instruction for them saturates at 16 bits.

The weights are known, so each is split in two: a part so small that no 16-bit sum over a few words
can overflow, whatever the activations; and a remainder, which is nearly always zero. Remainders
are listed for each vector of columns, and added after the tile.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import LARGEST_SHORT_SUM, Microkernel
from onnxite.dtypes import Array, int32, uint8
from onnxite.graph.deferred import Contents, mapped
from onnxite.loops import Buffer, Builder, Function, lane
from onnxite.lowering.records import define, field
from onnxite.symbolic import Expr, as_index, const, equal

ROOM = LARGEST_SHORT_SUM // int(uint8.highest)  # for a sum's weights of either sign
_END = np.iinfo(np.int32).max


def _fitting(codes: Array, words: int) -> Array:
    """Of [..., step, column, 4]: as much of each as its sum has room left for."""
    *outer, steps, columns, _ = codes.shape
    grouped = codes.reshape(*outer, steps // words, words, columns, 2, 2)
    kept = np.empty_like(grouped)
    above, below = (np.full(grouped[..., 0, :, :, 0].shape, n, np.int16) for n in (ROOM, -ROOM))
    for word, place in np.ndindex(words, 2):
        taken = np.minimum(np.maximum(grouped[..., word, :, :, place], below), above)
        kept[..., word, :, :, place] = taken
        above -= np.maximum(taken, 0)
        below -= np.minimum(taken, 0)
    return kept.reshape(codes.shape)


def _by_vector(codes: Array, cpu: Cpu) -> Array:
    """[panel, step, column, 4] as words: [vector, step, lane]."""
    panels, steps = codes.shape[:2]
    words = np.ascontiguousarray(codes).view(np.int32).reshape(panels, steps, -1, cpu.lanes())
    return words.swapaxes(1, 2).reshape(-1, steps, cpu.lanes())


def _fastest(sample: Array, run: int, cpu: Cpu) -> tuple[float, int]:
    """The fewest cycles for a word of [panel, step, column, 4], and the words in such a sum."""
    costs = cpu.costs.products

    def remainders(words: int) -> float:
        return float(_by_vector(sample - _fitting(sample, words), cpu).any(-1).mean())

    return min(
        (cycles + remainders(words) * costs.remainder_cycles, words)
        for words, cycles in costs.short_sum_cycles
        if run % words == 0
    )


def suits_short_sums(codes: Array, cpu: Cpu) -> bool:
    """Whether they beat 16-bit pairs, for weights such as these: [column, tap, run]."""
    codes = np.pad(codes, [(0, -len(codes) % cpu.lanes()), (0, 0), (0, -codes.shape[2] % 4)])
    sample = codes.reshape(1, len(codes), -1, 4).swapaxes(1, 2)
    return _fastest(sample, codes.shape[2] // 4, cpu)[0] < cpu.costs.products.pairs_cycles


def excess(codes: Array, rows: int, cpu: Cpu) -> Array:
    """For each column of [column, tap, run]: its largest sum of one sign, over the room for it."""
    kernel, costs = cpu.microkernels.get("bytes"), cpu.costs.products
    if kernel is None or not kernel.widening:
        return np.zeros(len(codes))
    codes = np.pad(codes, [(0, 0), (0, 0), (0, -codes.shape[2] % 4)])
    is_streamed = rows <= costs.streaming_rows  # then memory sets the pace
    most = 1 if is_streamed else max(codes[0].size // costs.terms_per_short_word, 1)
    run = codes.shape[2] // 4
    words = max(n for n, _ in costs.short_sum_cycles if n <= most and run % n == 0)
    grouped = codes.reshape(len(codes), -1, words, 2, 2)
    sums = (x.sum(2) for x in (np.abs(grouped), grouped))
    size, total = (x[..., 0] + x[..., 1] for x in sums)
    return np.asarray((size + np.abs(total)).max((1, 2)) / (2 * ROOM))


def _listed(rest: Array, cpu: Cpu) -> Array:
    """For each vector, where its list starts; then the lists. An entry is a step and its words."""
    first = _fitting(rest, 1)  # two remainders in one sum may need an entry each
    words = np.stack([_by_vector(part, cpu) for part in (first, rest - first)], 2)
    vector, step, part = np.nonzero(words.any(-1))
    vectors, lanes = len(words), cpu.lanes()
    entries = np.full((len(vector) + vectors, 1 + lanes), _END, np.int32)  # each list has an end
    entries[np.arange(len(vector)) + vector] = np.column_stack([step, words[vector, step, part]])
    starts = np.searchsorted(vector, np.arange(vectors)) + np.arange(vectors)
    return np.concatenate([vectors + starts * (1 + lanes), entries.ravel()], dtype=np.int32)


def split_for_short_sums(words: Contents, panels: int, cpu: Cpu) -> tuple[int, list[Contents]]:
    """How many words a sum takes; the part of `words` that fits, and any remainders."""
    run, panel = words.shape[-2:]

    def codes_of(part: Contents) -> Array:
        return np.ascontiguousarray(part).view(np.int8).reshape(part.shape[0], -1, panel, 4)

    flat = words.reshape((panels, -1, panel))
    codes = codes_of(flat)
    _, count = _fastest(codes[: -(-cpu.costs.products.sampled_columns // panel)], run, cpu)
    rest = codes - _fitting(codes, count)
    if not rest.any():
        return count, [words]
    fitting = lambda part: _fitting(codes_of(part), count).view(np.int32)
    main = mapped(flat, 2, flat.shape[1:], np.int32, fitting).reshape(words.shape)
    return count, [main, _listed(rest, cpu)]


@dataclass(frozen=True)
class Mending:
    """Adds the products with one panel's remainders to a tile's sums."""

    microkernel: Microkernel
    panel: int

    @property
    def name(self) -> str:
        return f"mend_{self.microkernel}_{self.panel}"

    def function(self, cpu: Cpu) -> Function:
        kernel, lanes = self.microkernel, cpu.lanes()
        vectors = self.panel // lanes

        def write(
            b: Builder,
            rows: Expr,
            table: Expr,
            stride: Expr,
            taps: Expr,
            run: Expr,
            address: Expr,
            panel: Expr,
            sums: Expr,
        ) -> None:
            lists, out, cursor = Buffer(address, int32), Buffer(sums, int32), b.variable(0, "entry")

            def mend(height: int, vector: Expr) -> None:
                cells = [r * self.panel + vector * lanes + lane(lanes) for r in range(height)]
                totals = [b.variable(out[cell], "total") for cell in cells]
                b.assign(cursor, as_index(lists[panel * vectors + vector]))
                with b.loop(taps, name="tap") as tap:
                    done = tap * run * int32.itemsize
                    starts = (field(table, tap * stride + r) - done for r in range(height))
                    lefts = [Buffer(b.let(start, "row"), int32) for start in starts]
                    with b.forever():
                        step = b.let_index(lists[cursor], "step")
                        b.break_if(step >= (tap + 1) * run)
                        right = b.let(lists[cursor + 1 + lane(lanes)])
                        for total, left in zip(totals, lefts, strict=True):
                            halves = kernel.accumulate(const(0, int32), left[step], right)
                            b.assign(total, kernel.widened(total, halves))
                        b.assign(cursor, cursor + 1 + lanes)
                for total, cell in zip(totals, cells, strict=True):
                    b.store(out, cell, total)

            for height in range(cpu.tile_rows(kernel, self.panel), 0, -1):
                with b.when(equal(rows, height)):
                    with b.loop(vectors, name="vector") as vector:
                        mend(height, vector)
                    b.return_if(True, 0)

        return define(write, self.name)
