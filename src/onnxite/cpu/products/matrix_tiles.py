"""Tiles in matrix registers, each of which holds 16 rows of 16 words.

Such a register is loaded from evenly spaced rows, so a block's left rows are first gathered, with
all taps side by side. The packed weights serve as they are. A *chunk* is 16 steps.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import Microkernel
from onnxite.dtypes import int32
from onnxite.loops import Buffer, Builder, Function, lane, load
from onnxite.loops.ir import MATRIX_BYTES, MATRIX_ROWS
from onnxite.lowering.records import define, field
from onnxite.symbolic import Dim, Expr, ceil_div, maximum

CHUNK = MATRIX_BYTES // int32.itemsize
HEIGHT = 2 * MATRIX_ROWS
# Two by two registers of sums, and two for each operand.
_SUMS, _LEFTS, _RIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)


def row_bytes(depth: Dim) -> Dim:
    """Of a gathered row: room to overshoot, and an odd number of lines, which spreads the sets."""
    return (ceil_div(depth, CHUNK) + 1) // 2 * 2 * MATRIX_BYTES + MATRIX_BYTES


@dataclass(frozen=True)
class Gathering:
    """The first chunk of a row is the short one, filled up with zeros. So no chunk of the weights
    reaches past their end, provided that they have a whole one.
    """

    name = "gather_rows"

    def function(self, cpu: Cpu) -> Function:
        def write(
            b: Builder, rows: Expr, table: Expr, stride: Expr, taps: Expr, run: Expr, out: Expr
        ) -> None:
            own, depth = lane(CHUNK), b.let(taps * run)
            gap, whole, pitch = b.let(-depth % CHUNK), b.let(run // CHUNK), b.let(row_bytes(depth))
            with b.loop(rows) as r:
                row = Buffer(b.let(out + r * pitch), int32)
                with b.loop(taps) as tap:
                    source = Buffer(b.let(field(table, tap * stride + r)), int32)
                    target = Buffer(b.let(row.address_of(gap + tap * run)), int32)
                    with b.loop(whole) as chunk:
                        b.store(target, chunk * CHUNK + own, source[chunk * CHUNK + own])
                    with b.when(run % CHUNK > 0):
                        at = whole * CHUNK + own
                        b.store(target, at, load(source, at, at < run))
            with b.when(gap > 0), b.loop(rows) as r:
                row = Buffer(b.let(out + r * pitch), int32)
                b.store(row, own, load(row, gap + own, gap + own < CHUNK))

        return define(write, self.name)


@dataclass(frozen=True)
class MatrixTile:
    """It fills whole registers' rows of sums: those past `rows` come from whatever lay there."""

    microkernel: Microkernel
    panel: int

    @property
    def name(self) -> str:
        return f"matrix_tile_{self.microkernel}_{self.panel}"

    @property
    def passes(self) -> int:
        return -(-self.panel // (2 * CHUNK))

    @property
    def density(self) -> int:
        """16 rows by 16 columns of words in a cycle, against two vectors."""
        return 8 * self.microkernel.depth

    def function(self, cpu: Cpu) -> Function:
        def write(
            b: Builder,
            rows: Expr,
            left: Expr,
            depth: Expr,
            weights: Expr,
            sums: Expr,
            ahead: Expr,
            lines: Expr,
        ) -> None:
            """For each chunk of each pass, it prefetches so many `lines`, from `ahead` on."""
            cursor, line = b.variable(0, "cursor"), cpu.target.cache_line
            b.assign(cursor, ahead)
            pitch, gap = b.let(row_bytes(depth)), b.let(-depth % CHUNK)
            step_bytes = self.panel * int32.itemsize

            def multiply(tall: int, first: int, wide: int) -> None:
                cells = list(itertools.product(range(tall), range(wide)))
                for i, j in cells:
                    b.call("matrix.zero", _SUMS[i][j])
                with b.loop(ceil_div(depth, CHUNK), name="chunk") as chunk:
                    right = b.let(weights + maximum(chunk * CHUNK - gap, 0) * step_bytes + first)
                    for i, j in cells:
                        if j == 0:
                            start = left + i * MATRIX_ROWS * pitch + chunk * MATRIX_BYTES
                            b.call("matrix.load", _LEFTS[i], start, pitch)
                        if i == 0:
                            b.call("matrix.load", _RIGHTS[j], right + j * MATRIX_BYTES, step_bytes)
                        b.call(self.microkernel.matrix, _SUMS[i][j], _LEFTS[i], _RIGHTS[j])
                    with b.loop(lines):
                        b.call("prefetch", cursor)
                        b.assign(cursor, cursor + line)
                for i, j in cells:
                    cell = sums + i * MATRIX_ROWS * step_bytes + first + j * MATRIX_BYTES
                    b.call("matrix.store", _SUMS[i][j], cell, step_bytes)

            for tall in (2, 1):
                with b.when(rows > (tall - 1) * MATRIX_ROWS):
                    for first in range(0, step_bytes, 2 * MATRIX_BYTES):
                        multiply(tall, first, min((step_bytes - first) // MATRIX_BYTES, 2))
                    b.return_if(True, 0)

        return define(write, self.name)
