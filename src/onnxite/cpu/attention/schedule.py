"""The schedule of an `Attention`. A unit is a block of queries, which meets the keys a block at a
time: their scores become weights, and those add their values to sums that stay in cache.

Denormal weights are zero, since sharp scores make many, and each would stall the product.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from onnxite.cpu.attention.nodes import Attention
from onnxite.cpu.attention.parts import Parts
from onnxite.cpu.attention.skipping import Skipping, mask_of
from onnxite.cpu.attention.softmax import Rows, Weighing
from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.formula import MapFormula
from onnxite.cpu.products.formula import FlatProduct, extents, flattened
from onnxite.cpu.products.schedule import ProductFormula
from onnxite.cpu.schedule import Schedule, TaskBuilder
from onnxite.dtypes import LOWEST_FLOAT32, float32
from onnxite.loops import Buffer, Builder, Load, across, lane
from onnxite.lowering.operands import Operands, Window
from onnxite.runtime.abi import ALIGNMENT
from onnxite.symbolic import (
    Const,
    Dim,
    Expr,
    Var,
    as_index,
    axis,
    ceil_div,
    clamp,
    extent_of,
    maximum,
    minimum,
    product,
    select,
    substitute,
    substituter,
    symbol,
    unravel,
)


@dataclass(frozen=True)
class AttentionFormula:
    scores: FlatProduct  # neither its destination nor the left operand of `values` is used
    values: FlatProduct
    mask: Expr
    clears_nans: bool
    block: int
    leaps: tuple[Expr, Expr]

    @classmethod
    def of(cls, node: Attention, operands: Operands) -> AttentionFormula:
        x = node.scores.output
        operands.windows[x] = Window(Buffer(as_index(0), x.dtype), 0, (0,) * x.rank)
        scores, values = (flattened(stage, operands) for stage in node.stages)
        mask = operands.lower(mask_of(node.scores.epilogue, node.scores.total))
        return cls(scores, values, mask, node.clears_nans, node.block, node.leaps)

    def schedule(self, cpu: Cpu, threads: Dim) -> Schedule:
        return _Blocks(self, cpu).schedule()


class _Blocks:
    """The stages work on `count` queries from `first`, and `width` keys from `start`."""

    def __init__(self, formula: AttentionFormula, cpu: Cpu) -> None:
        self.cpu, self.formula, costs, lanes = cpu, formula, cpu.costs.attention, cpu.lanes()
        scores, values = formula.scores, formula.values
        self.keys, self.features = extent_of(scores.column), extent_of(values.column)
        self.queries = as_index(product(extents(values.rows)))
        self.most_keys = formula.block
        self.blocks = as_index(ceil_div(self.keys, self.most_keys))
        # An odd number of vectors, so that rows do not meet in the cache's sets.
        self.pitch = (self.most_keys // lanes | 1) * lanes
        self.most_rows = (
            max(costs.block_bytes // (self.pitch * float32.itemsize) // lanes, 1) * lanes
        )
        # Keys that leave the cache must serve many queries; otherwise small units share out better.
        height = clamp(self.keys // costs.keys_per_query, costs.fewest_queries, self.most_rows)
        self.shares = as_index(ceil_div(self.queries, minimum(height, self.most_rows)))

        self.first, self.block = axis("first", self.queries), axis("block", self.blocks)
        self.start = self.block * self.most_keys
        self.count = Var("count", bounds=(1, self.most_rows), estimate=costs.fewest_queries)
        self.width: Expr = Var("width", bounds=(1, self.most_keys))
        if self.blocks == 1 and isinstance(self.keys, Const):
            self.width = self.keys
        self.row, self.key = axis("r", self.count), axis("key", self.width)
        rows = unravel(self.first + self.row, extents(values.rows))
        self.in_block = substituter(
            dict(zip(values.rows, rows, strict=False)) | {scores.column: self.start + self.key}
        )
        self.at_row = substituter(dict(zip(values.rows, rows, strict=False)))

        self.scratch = symbol("room", 2)
        self.weights = Buffer(self.scratch, float32, as_index(self.most_rows * self.pitch))
        state = self.weights.address_of(self.most_rows * self.pitch)
        self.rows = Rows.at(state, self.most_rows, lanes)
        self.sums_pitch = ceil_div(self.features, lanes) * lanes
        after = state + Rows.floats(self.most_rows, lanes) * float32.itemsize
        self.sums = Buffer(after, float32, as_index(self.most_rows * self.sums_pitch))
        used = self.sums.address_of(self.most_rows * self.sums_pitch) - self.scratch
        self.own_bytes = ceil_div(used, ALIGNMENT) * ALIGNMENT
        self.heads = product(extents(values.batch))
        are_few = self.queries <= minimum(costs.fewest_queries, self.most_rows)
        parts = as_index(select(are_few, clamp(self.blocks, 1, costs.most_parts), 1))
        self.parts = Parts(parts, self.heads, self.queries, self.sums_pitch, lanes)

    def _scoring(self) -> ProductFormula:
        p = self.formula.scores
        left, guard, epilogue = map(self.in_block, (p.left, p.guard, p.epilogue))
        part = replace(
            p,
            batch=(),
            rows=(self.row,),
            column=self.key,
            left=_as_load(left),
            guard=guard,
            first_step=p.first_step + self.block * self.formula.leaps[0],
            epilogue=epilogue,
            destination=_as_load(self.weights[self.row * self.pitch + self.key]),
        )
        return ProductFormula(part)

    def _summing(self) -> ProductFormula:
        p = self.formula.values
        earlier = _as_load(self.sums[self.row * self.sums_pitch + p.column])
        part = replace(
            p,
            batch=(),
            rows=(self.row,),
            run=self.key,
            left=_as_load(self.weights[self.row * self.pitch + self.key]),
            first_step=p.first_step + self.block * self.formula.leaps[1],
            epilogue=earlier * self.rows.shrink[self.row] + p.total,
            destination=earlier,
        )
        return ProductFormula(part)

    def _finishing(self) -> MapFormula:
        """By now `shrink` holds the inverse of each total."""
        p, inverse = self.formula.values, self.rows.shrink[self.row]
        total = self.sums[self.row * self.sums_pitch + p.column] * inverse
        if self.formula.clears_nans:
            total = select(inverse < math.inf, total, 0)
        body = substitute(self.at_row(p.epilogue), {p.total: total})
        return MapFormula((self.row, p.column), _as_load(self.at_row(p.destination)), body)

    def _clear(self, b: Builder) -> None:
        for zeros, each in (self.rows.totals, self.cpu.lanes()), (self.sums, self.sums_pitch):
            b.call("memset", zeros.address, 0, self.count * each * float32.itemsize)

    def _run(self, b: TaskBuilder, stage: Schedule) -> None:
        with b.block():
            stage.emit(
                b, as_index(0), b.let_index(stage.units), b.let(self.scratch + self.own_bytes)
            )

    def _fetch_start(self, b: Builder, p: FlatProduct) -> None:
        """A lone tile looks ahead as it streams an operand, but nothing has asked for its start."""
        line, start = self.cpu.target.cache_line, p.right.address_of(p.first_step * p.panel)
        is_lone = self.count <= self.cpu.tile_rows(p.microkernel, p.panel)
        with b.when(is_lone), b.loop(self.cpu.costs.products.stream_ahead // line) as i:
            b.call("prefetch", start + i * line)

    def _take_block(self, b: TaskBuilder, scoring: Schedule, summing: Schedule) -> None:
        width = minimum(self.keys - self.start, self.most_keys)
        if self._may_skip():
            stages, mask = (self._scoring().product, self._summing().product), self.formula.mask
            skipping = Skipping(*stages, self.in_block(mask), self.row, self.rows.largest, self.cpu)
            width = skipping.needed(b, width)
        with b.when(width > 0):
            if isinstance(self.width, Var):
                b.define(self.width, width)
            self._fetch_start(b, self._scoring().product)
            self._run(b, scoring)
            self._fetch_start(b, self._summing().product)
            mode = b.call("float_mode.enter", 1)
            weighing, sizes = (
                Weighing(self.most_rows, self.pitch),
                (self.count, self.width, self.keys),
            )
            b.call_routine(weighing, self.scratch, self.rows.largest.address, *sizes)
            self._run(b, summing)
            b.call("float_mode.restore", mode)

    def _emit(
        self, stages: list[Schedule], b: TaskBuilder, begin: Expr, end: Expr, scratch: Expr
    ) -> None:
        batch, lanes, rows = self.formula.values.batch, self.cpu.lanes(), self.rows
        (scoring, summing, finishing), parts = stages, self.parts
        b.define(self.scratch, scratch)
        with b.loop(end, start=begin, name="unit") as unit:
            # The heads of one part lie side by side in a cache.
            part, head, share = map(b.let, unravel(unit, [parts.count, self.heads, self.shares]))
            for var, value in zip(batch, unravel(head, extents(batch)), strict=True):
                b.define(var, value)
            b.define(self.first, self.queries * share // self.shares)
            b.define(self.count, self.queries * (share + 1) // self.shares - self.first)
            with b.loop(self.count) as r:
                b.store(rows.largest, r, LOWEST_FLOAT32)
            self._clear(b)
            with b.over(self.block, *(self.blocks * n // parts.count for n in (part, part + 1))):
                self._take_block(b, scoring, summing)
            is_whole = b.variable(parts.count < 2, "whole")
            if parts.count != 1:
                with b.when(~is_whole):
                    b.assign(is_whole, parts.leave(b, head, part, rows, self.sums))
                    with b.when(is_whole):
                        self._clear(b)
                        parts.gather(b, head, rows, self.sums)
            with b.when(is_whole):
                with b.loop(self.count) as r:
                    total = across("add", rows.totals[r * lanes + lane(lanes)])
                    b.store(rows.shrink, r, select(self.keys > 0, 1 / total, 0))
                self._run(b, finishing)

    def _may_skip(self) -> bool:
        return isinstance(self.width, Var) and self.formula.scores.column in self.formula.mask.free

    def schedule(self) -> Schedule:
        parts = self._scoring(), self._summing(), self._finishing()
        stages = [part.schedule(self.cpu, 1) for part in parts]
        sizes = {
            self.count: (self.queries, self.most_rows),
            self.width: (self.keys, self.most_keys),
        }
        whole, largest = (
            substituter({v: as_index(n[i]) for v, n in sizes.items() if isinstance(v, Var)})
            for i in range(2)
        )
        heads, own = self.heads, as_index(0)
        for stage in stages:
            own = maximum(own, largest(as_index(stage.scratch)))
        weighing = self.queries * self.keys * self.cpu.costs.attention.cycles_to_weigh
        return Schedule(
            units=self.parts.count * heads * self.shares,
            cycles=heads
            * sum((whole(as_index(s.cycles)) for s in stages), weighing // self.cpu.lanes()),
            flops=heads * sum(whole(as_index(stage.flops)) for stage in stages),
            note="\n".join(
                [f"attention in blocks of {self.most_keys} keys:", *[s.note for s in stages]]
            ),
            emit=lambda *args: self._emit(stages, *args),
            scratch=self.own_bytes + own,
            common=self.parts.bytes,
            cleared=self.parts.counter_bytes,
        )


def _as_load(x: Expr) -> Load:
    assert isinstance(x, Load)
    return x
