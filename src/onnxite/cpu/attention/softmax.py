"""One block's step of an online softmax."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from onnxite.cpu.description import Cpu
from onnxite.dtypes import float32, int32
from onnxite.loops import Buffer, Builder, Function, across, lane, load
from onnxite.lowering.records import define
from onnxite.lowering.vector_math.elementary import exp_of_negative
from onnxite.symbolic import Expr, as_index, bitcast, cast, ceil_div, const, select


class Rows(NamedTuple):
    """What each query carries from block to block, in float32."""

    largest: Buffer  # score so far, and never below the lowest number
    shrink: Buffer  # the factor that brings earlier sums to the new `largest`
    totals: Buffer  # of the weights so far, a vector for each query

    @classmethod
    def at(cls, address: Expr, most: int, lanes: int) -> Rows:
        sizes = most, most, most * lanes
        starts = (address + i * most * float32.itemsize for i in range(len(sizes)))
        return cls(*(Buffer(s, float32, as_index(n)) for s, n in zip(starts, sizes, strict=True)))

    @staticmethod
    def floats(most: int, lanes: int) -> int:
        return most * (2 + lanes)


def _share_of(keys: Expr) -> Expr:
    """A power of two below `1 / keys`. With no weight above it, no sum outgrows the values."""
    exponent = bitcast(cast(keys, float32), int32) >> 23
    return bitcast((253 - exponent) << 23, float32)


@dataclass(frozen=True)
class Weighing:
    """Turns a block of scores into weights, in place, and brings the `Rows` up to date."""

    most_rows: int  # a multiple of the lanes
    pitch: int

    @property
    def name(self) -> str:
        return f"weigh_{self.most_rows}_{self.pitch}"

    def function(self, cpu: Cpu) -> Function:
        def write(
            b: Builder, block: Expr, state: Expr, count: Expr, width: Expr, keys: Expr
        ) -> None:
            scores = Buffer(block, float32, as_index(self.most_rows * self.pitch))
            rows = Rows.at(state, self.most_rows, cpu.lanes())
            vectors = b.let(ceil_div(width, cpu.lanes()))
            self._find_largest(b, cpu, scores, rows, count, width, vectors)
            self._weigh(b, cpu, scores, rows, count, vectors, b.let(_share_of(keys)))

        return define(write, self.name)

    def _find_largest(
        self,
        b: Builder,
        cpu: Cpu,
        scores: Buffer,
        rows: Rows,
        count: Expr,
        width: Expr,
        vectors: Expr,
    ) -> None:
        """It passes over NaN, which the weights then spread. Rows are padded to whole vectors."""
        lanes, own = cpu.lanes(), lane(cpu.lanes())
        with b.when(width % lanes > 0), b.loop(count) as r:
            at = (vectors - 1) * lanes + own
            b.store(
                scores,
                r * self.pitch + at,
                select(at < width, scores[r * self.pitch + at], float32.lowest),
            )
        with b.loop(count) as r:
            largest = b.variable(rows.largest[r], "largest", lanes)
            with b.loop(vectors) as v:
                score = b.let(scores[r * self.pitch + v * lanes + own])
                b.assign(largest, select(score > largest, score, largest))
            b.store(rows.shrink, r, across("max", largest))
        with b.loop(ceil_div(count, lanes)) as v:
            at = v * lanes + own
            old, new = (b.let(load(x, at, at < count)) for x in (rows.largest, rows.shrink))
            b.store(rows.largest, at, new)
            b.store(rows.shrink, at, exp_of_negative(old - new))

    def _weigh(
        self,
        b: Builder,
        cpu: Cpu,
        scores: Buffer,
        rows: Rows,
        count: Expr,
        vectors: Expr,
        most: Expr,
    ) -> None:
        lanes, own = cpu.lanes(), lane(cpu.lanes())
        with b.loop(count) as r:
            largest, total = b.let(rows.largest[r]), b.variable(const(0, float32), "total", lanes)
            with b.loop(vectors) as v:
                at = r * self.pitch + v * lanes + own
                weight = b.let(exp_of_negative(b.let(scores[at] - largest), most))
                b.store(scores, at, weight)
                b.assign(total, total + weight)
            at = r * lanes + own
            b.store(rows.totals, at, rows.totals[at] * rows.shrink[r] + total)
