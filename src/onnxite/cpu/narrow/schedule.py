"""The schedule of a `Rounding`: a few rows are computed into scratch memory, and rounded there."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass

from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.nests import count_flops, simplify_address
from onnxite.cpu.microkernels import LARGEST_CODE, LONGEST_ACTIVATIONS, Rounded
from onnxite.cpu.narrow.nodes import Rounding
from onnxite.cpu.products.formula import extents
from onnxite.cpu.schedule import Schedule, TaskBuilder
from onnxite.dtypes import ROUNDERS, float32, int8, int32
from onnxite.loops import Buffer, Builder, Function, across, lane, shuffle
from onnxite.lowering.operands import Operands
from onnxite.lowering.records import define
from onnxite.lowering.unrolling import size_of
from onnxite.passes.sums import points
from onnxite.symbolic import (
    TRUE,
    Combiner,
    Dim,
    Expr,
    Var,
    apply,
    as_index,
    bitcast,
    cast,
    ceil_div,
    const,
    extent_of,
    maximum,
    minimum,
    product,
    ravel,
    rewriter,
    select,
    substitute,
    unravel,
)

_BATCH = 64  # blocks, whose scales are worked out together, in vectors
_ROUNDER = ROUNDERS[float32]
_SMALLEST_STEP = 2.0**-126
_SQUARES_HOLD = 1e-15, 1e15  # the peaks of a block whose squares neither vanish nor overflow


def _folded(b: Builder, combiner: Combiner, x: Expr, lanes: int) -> Expr:
    """Each of so many lanes takes in those that lie a multiple of `lanes` further on."""
    while (x := b.let(x)).lanes > lanes:
        half = x.lanes // 2
        x = apply(combiner, shuffle(x, x, range(half)), shuffle(x, x, range(half, x.lanes)))
    return x


@dataclass(frozen=True)
class RoundingBlocks:
    """A block with NaN or infinity gets NaN as its scale, and so passes that on."""

    form: Rounded

    @property
    def name(self) -> str:
        return f"round_{self.form}"

    def function(self, cpu: Cpu) -> Function:
        form, lanes = self.form, cpu.lanes()

        def write(b: Builder, source: Expr, count: Expr, destination: Expr) -> None:
            peaks, squares, steps, inverses = (b.stack(float32, _BATCH) for _ in range(4))
            with b.loop(ceil_div(count, _BATCH), name="batch") as batch:
                first = batch * _BATCH
                blocks = b.let(minimum(count - first, _BATCH), "blocks")
                floats = Buffer(source + first * form.size * float32.itemsize, float32)
                for partial in (peaks, squares):  # the last vector would hold whatever lay there
                    b.store(partial, (blocks - 1) // lanes * lanes + lane(lanes), 0.0)
                with b.loop(blocks) as i:
                    x = b.let(floats[i * form.size + lane(form.size)])
                    magnitudes = _folded(b, "max", bitcast(x, int32) & 0x7FFF_FFFF, lanes)
                    b.store(peaks, i, bitcast(across("max", magnitudes), float32))
                    if form.is_bounded:
                        b.store(squares, i, self._longer_half(b, x))
                with b.loop(ceil_div(blocks, lanes)) as vector:
                    at = vector * lanes + lane(lanes)
                    step = b.let(self._step(b.let(peaks[at]), b.let(squares[at])))
                    b.store(steps, at, step)
                    b.store(inverses, at, 1 / maximum(step, _SMALLEST_STEP))
                with b.loop(blocks) as i:
                    address = b.let(destination + (first + i) * form.words * int32.itemsize)
                    b.store(Buffer(address, float32), form.scale, steps[i])
                    x = floats[i * form.size + lane(form.size)]
                    rounded = apply("fma", x, inverses[i], const(_ROUNDER, float32))
                    self._store(b, b.let(bitcast(rounded, int32)), address)

        return define(write, self.name)

    def _longer_half(self, b: Builder, x: Expr) -> Expr:
        """Its squared length."""
        four = _folded(b, "add", x * x, 4)
        halves = shuffle(four, four, (0, 2)) + shuffle(four, four, (1, 3))
        return bitcast(across("max", bitcast(halves, int32)), float32)

    def _step(self, peak: Expr, squares: Expr) -> Expr:
        peak += peak - peak  # an infinity has lost its sign, and becomes NaN
        step = peak * (1 / LARGEST_CODE)
        if not self.form.is_bounded:
            return step
        longest = math.sqrt(self.form.size // 2)  # of a half, in peaks
        room = LONGEST_ACTIVATIONS - longest / 2 - 1  # for what rounding may add
        holds = (peak > _SQUARES_HOLD[0]) & (peak < _SQUARES_HOLD[1])
        measured = maximum(step, apply("sqrt", squares) * (1 / room))
        return select(holds, measured, peak * max(longest / room, 1 / LARGEST_CODE))

    def _store(self, b: Builder, bits: Expr, address: Expr) -> None:
        """The low bits of each lane are its code."""
        form, each = self.form, 8 // self.form.bits
        span = 4 * each  # positions in a word of weights
        order = [i // span * span + i % 4 * each + i % span // 4 for i in range(form.size)]
        codes = b.let(cast(bits, int8))
        b.store(Buffer(address, int8), lane(form.size), shuffle(codes, codes, order))

        surplus = bitcast(const(_ROUNDER, float32), int32)
        sums = _folded(b, "add", bits, span) - surplus * (form.size // span)
        if form.is_short:
            is_upper = cast(lane(span), int32) >= span // 2
            both = b.let(across("add", select(is_upper, sums << 16, sums)))
            lower = both << 16 >> 16
            upper = (both - lower) >> 16
            start, total = (
                (lower * -form.offset & 0xFFFF) | upper * -form.offset << 16,
                lower + upper,
            )
        else:
            total = b.let(across("add", sums))
            start = total * -form.offset
        b.store(Buffer(address, int32), form.start, start)
        if form.has_sum:
            b.store(Buffer(address, float32), form.sum, cast(total, float32))


@dataclass(frozen=True)
class RoundingFormula:
    rows: tuple[Var, ...]
    inner: tuple[Var, ...]
    body: Expr
    form: Rounded
    output: Buffer

    @classmethod
    def of(cls, node: Rounding, operands: Operands) -> RoundingFormula:
        body = rewriter(simplify_address)(operands.lower(node.body))
        return cls(node.rows, node.inner, body, node.form, operands.buffer(node.output))

    def schedule(self, cpu: Cpu, threads: Dim) -> Schedule:
        form, rows = self.form, as_index(product(extents(self.rows)))
        blocks = -(-points(self.inner) // form.size)  # in a row
        each, padded = max(_BATCH // blocks, 1), blocks * form.size

        def emit(b: TaskBuilder, begin: Expr, end: Expr, scratch: Expr) -> None:
            values = Buffer(scratch, float32, as_index(each * padded))
            for start in range(0, each * padded if points(self.inner) < padded else 0, padded):
                b.store(values, start + padded - form.size + lane(form.size), 0.0)
            with b.loop(end, start=begin, name="unit") as unit:
                count = b.let(minimum(rows - unit * each, each), "count")
                with b.loop(count, name="row") as row:
                    at = unravel(unit * each + row, extents(self.rows))
                    for var, value in zip(self.rows, at, strict=True):
                        b.define(var, value)
                    self._row(b, values, row * padded, cpu)
                first = unit * each * blocks * form.words
                b.reach(self.output, first, count * blocks * form.words)
                arguments = scratch, count * blocks, self.output.address_of(first)
                b.call_routine(RoundingBlocks(form), *arguments)

        operations = size_of(self.body) + cpu.costs.rounding.operations
        return Schedule(
            units=ceil_div(rows, each),
            cycles=rows * padded * operations // (2 * cpu.lanes()),
            flops=count_flops((*self.rows, *self.inner), self.body),
            note=f"rounding: {rows} rows of {blocks} block(s) of {form.size}",
            emit=emit,
            scratch=each * padded * float32.itemsize,
        )

    def _row(self, b: Builder, values: Buffer, start: Expr, cpu: Cpu) -> None:
        emitter, lanes, (*outer, last) = cpu.emitter(b), cpu.lanes(), self.inner
        length, at = points([last]), start + ravel(self.inner, extents(self.inner))

        def store(position: Expr, tail: Expr = TRUE) -> None:
            with emitter.scope(tail):
                (value,) = emitter.values([substitute(self.body, {last: position})])
                b.store(values, substitute(at, {last: position}), value, tail)

        emitter.hoist([self.body], self.inner)
        with ExitStack() as loops:
            for var in outer:
                loops.enter_context(b.over(var, 0, extent_of(var)))
            width = math.gcd(length // lanes, cpu.costs.maps.usual_copies) * lanes
            with b.loop(length // width) as vector:
                store(vector * width + lane(width))
            if length % lanes:
                rest = length // lanes * lanes + lane(lanes)
                store(rest, rest < length)
