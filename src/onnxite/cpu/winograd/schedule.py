"""The schedule of a `Winograd` node.

For a group of patches: transform the input, multiply each point of the patch by its weights with
the ordinary register tiles, and transform back. The transforms mix neighbours, so each output's
error follows the whole patch, and not just its own window. Where a patch holds NaN, infinity, or
values that dwarf one of its windows, its block of outputs is computed directly.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.nests import count_flops
from onnxite.cpu.products.epilogues import finish
from onnxite.cpu.products.formula import FlatProduct, RowTiles, call_tile, flattened
from onnxite.cpu.products.schedule import ProductFormula
from onnxite.cpu.products.tile_calls import TileCall
from onnxite.cpu.schedule import Schedule, TaskBuilder, either
from onnxite.cpu.winograd.nodes import Winograd
from onnxite.cpu.winograd.transforms import InputTransform, OutputTransform
from onnxite.dtypes import float32, int64
from onnxite.loops import Buffer
from onnxite.lowering.operands import Operands
from onnxite.lowering.unrolling import size_of
from onnxite.runtime.abi import ALIGNMENT, WORD
from onnxite.symbolic import (
    TRUE,
    Dim,
    Expr,
    Var,
    as_index,
    ceil_div,
    clamp,
    estimate,
    extent_of,
    maximum,
    minimum,
    product,
    select,
    stride,
    substituter,
    unravel,
)

_FLOAT = float32.itemsize


@dataclass(frozen=True)
class WinogradFormula:
    direct: FlatProduct
    weights: Buffer
    importance: Buffer
    block: int
    fewest_pixels: int

    @classmethod
    def of(cls, node: Winograd, operands: Operands) -> WinogradFormula:
        direct = flattened(node, operands, overshoots=True)
        weights, importance = map(operands.buffer, node.operands[1:])
        return cls(direct, weights, importance, node.block, node.fewest_pixels)

    def schedule(self, cpu: Cpu, threads: Dim) -> Schedule:
        transformed = self._transformed(cpu, threads)
        if not self.fewest_pixels:
            return transformed
        is_small = as_index(product(map(extent_of, self.direct.rows))) < self.fewest_pixels
        return either(is_small, ProductFormula(self.direct).schedule(cpu, threads), transformed)

    def _transformed(self, cpu: Cpu, threads: Dim) -> Schedule:
        plan = _Plan(self, cpu, threads)
        p, depth, columns = self.direct, plan.depth, extent_of(self.direct.column)
        elements = product(map(extent_of, (*p.batch, *p.rows))) * columns
        each = cpu.costs.winograd.taps_worth * depth + size_of(p.epilogue)
        return Schedule(
            units=product(plan.grid),
            cycles=elements * each // (cpu.costs.multiply_adds * cpu.lanes()),
            flops=elements * 2 * depth * (self.block + 2) ** 2 // self.block**2
            + elements * count_flops((), p.epilogue),
            note=(
                f"winograd F({self.block}x{self.block}, 3x3) on tiles of {plan.height}x{p.panel}: "
                f"{plan.patches} patches in groups of {plan.most}, {columns} columns, depth {depth}"
            ),
            emit=lambda b, begin, end, scratch: _Units(b, plan, scratch).emit(begin, end),
            scratch=sum(plan.room),
        )


def _spaced(size: int) -> int:
    """An odd number of cache lines, which keeps streams that far apart in different sets."""
    return (-(-size // ALIGNMENT) | 1) * ALIGNMENT


class _Scratch(NamedTuple):
    """The bytes, or the address, of each part of a thread's scratch memory."""

    inputs: Dim  # for each point of a patch, a group's transformed inputs
    sums: Dim  # likewise
    results: Dim  # one block of outputs
    pixels: Dim  # for each patch, the addresses of its pixels
    rows: Dim  # for each patch, the address of its transformed inputs
    spoilt: Dim  # for each patch, whether its block is computed directly


class _Plan:
    """How patches are grouped. A unit is one group, with its share of the panels."""

    def __init__(self, formula: WinogradFormula, cpu: Cpu, threads: Dim) -> None:
        self.formula, self.cpu = formula, cpu
        p, block, lanes = formula.direct, formula.block, cpu.lanes()
        self.size, self.area = block + 2, (block + 2) ** 2
        self.height, self.step_bytes = cpu.tile_rows(p.microkernel, p.panel), p.panel * _FLOAT
        self.depth = estimate(extent_of(p.run))
        self.row_bytes = -(-self.depth // lanes) * lanes * _FLOAT
        self.panels = as_index(ceil_div(extent_of(p.column), p.panel))
        self.patch_grid: list[Dim] = [*map(extent_of, p.rows[:-2])]
        self.patch_grid += [ceil_div(extent_of(v), block) for v in p.rows[-2:]]
        self.patches = as_index(product(self.patch_grid))
        self.most = most = self.height * self._tiles_in_group()

        # Threads share out groups where there are enough, then the panels of each, and else
        # smaller groups.
        fewest = as_index(ceil_div(self.patches, most))
        even = as_index(select(fewest > threads, ceil_div(fewest, threads) * threads, fewest))
        batch = [*map(extent_of, p.batch)]
        enough = ceil_div(threads, maximum(self.panels * product(batch), 1))
        self.groups = minimum(maximum(even, enough), self.patches)
        wanted = ceil_div(threads, maximum(self.groups * product(batch), 1))
        self.shares = clamp(wanted, 1, self.panels)
        self.grid = [*batch, self.groups, self.shares]

        self.input_stride = _spaced(most * self.row_bytes)
        self.sums_stride = _spaced(most * self.step_bytes)
        self.room = _Scratch(
            inputs=self.area * self.input_stride,
            sums=self.area * self.sums_stride,
            results=block * block * self.step_bytes,
            pixels=_spaced(most * self.area * WORD),
            rows=_spaced(most * WORD),
            spoilt=_spaced(most * WORD),
        )

    def _tiles_in_group(self) -> int:
        """A group's transformed inputs and sums stay in cache, and the weights if those fit too."""
        costs = self.cpu.costs.winograd
        weight_bytes = estimate(self.panels) * self.area * self.depth * self.step_bytes
        are_cached = weight_bytes < costs.weights_share * costs.cache_bytes
        room = costs.cache_bytes - weight_bytes * are_cached
        tile_bytes = self.area * (self.row_bytes + self.step_bytes) * self.height
        fit, fewest = int(room * costs.group_share) // tile_bytes, costs.fewest_group_tiles
        return min(max(fit, fewest[0] if are_cached else fewest[1]), costs.most_group_tiles)


class _Units:
    """Writes the statements of a plan."""

    def __init__(self, b: TaskBuilder, plan: _Plan, scratch: Expr) -> None:
        self.b, self.plan, self.cpu = b, plan, plan.cpu
        self.p, self.block = plan.formula.direct, plan.formula.block
        self.at = _Scratch(*[b.let(scratch + sum(plan.room[:i])) for i in range(len(plan.room))])
        self.spoilt = Buffer(as_index(self.at.spoilt), int64, as_index(plan.most))

    def emit(self, begin: Expr, end: Expr) -> None:
        b, plan = self.b, self.plan
        with b.loop(end, start=begin, name="unit") as unit:
            *batch, group, share = unravel(unit, plan.grid)
            for var, value in zip(self.p.batch, batch, strict=True):
                b.define(var, value)
            first = b.let(plan.patches * group // plan.groups, "first")
            count = b.let(plan.patches * (group + 1) // plan.groups - first, "count")
            with self._each_patch(first, count) as (patch, origin):
                self._transform_input(patch, origin)
            panel = Var("panel", extent=plan.panels)
            edges = [plan.panels * edge // plan.shares for edge in (share, share + 1)]
            with b.over(panel, *edges):
                place = b.let(self.p.matrix * plan.panels + panel)
                self._multiply(panel, place, count)
                with self._each_patch(first, count) as (patch, origin):
                    with b.when(self.spoilt[patch] > 0):
                        self._compute_directly(panel, place, patch)
                    with b.otherwise():
                        self._transform_output(panel, patch)
                    finish(b, self.p, panel, self.cpu, partial(self._each_output, origin))

    @contextmanager
    def _each_patch(self, first: Expr, count: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        """Its number in the group, and its block's first output."""
        b = self.b
        with b.loop(count, name="patch") as patch:
            *at, y, x = unravel(first + patch, self.plan.patch_grid)
            for var, value in zip(self.p.rows, at, strict=False):
                b.define(var, value)
            yield patch, [b.let(y * self.block, "top"), b.let(x * self.block, "left")]

    def _inside(self, origin: Sequence[Expr]) -> list[Expr]:
        """The rows and columns of a block that are inside the output."""
        ends = zip(self.p.rows[-2:], origin, strict=True)
        return [minimum(extent_of(v) - first, self.block) for v, first in ends]

    @contextmanager
    def _each_output(self, origin: Sequence[Expr]) -> Iterator[Buffer]:
        b, (tall, wide), (down, along) = self.b, self._inside(origin), self.p.rows[-2:]
        with b.loop(tall) as i, b.loop(wide) as j:
            b.define(down, origin[0] + i)
            b.define(along, origin[1] + j)
            yield Buffer(self.at.results + (i * self.block + j) * self.plan.step_bytes, float32)

    def _pixel(self, origin: Sequence[Expr], offsets: Sequence[Expr]) -> Expr:
        """The address of one pixel of a patch, as some real output's tap would find it."""
        p = self.p
        at: dict[Var, Expr] = {p.run: as_index(0)}
        inside: Expr = TRUE
        for row, tap, first, offset in zip(p.rows[-2:], p.taps, origin, offsets, strict=True):
            at[row] = minimum(first + offset, extent_of(row) - 1)
            at[tap] = first + offset - at[row]
            inside &= first + offset < extent_of(row) + 2
        place = substituter(at)
        index, inside = place(p.left.index), inside & place(p.guard)
        self.b.reach(p.left.buffer, index, self.plan.depth, inside)
        return select(inside, p.left.buffer.address_of(index), p.zeros)

    def _transform_input(self, patch: Expr, origin: Sequence[Expr]) -> None:
        b, p, plan, depth = self.b, self.p, self.plan, self.plan.depth
        start = b.let(self.at.pixels + patch * plan.area * WORD)
        table = Buffer(start, int64, (plan.most - patch) * plan.area)
        with b.loop(plan.size) as i, b.loop(plan.size) as j:
            b.store(table, i * plan.size + j, self._pixel(origin, (i, j)))
        own = b.let(self.at.inputs + patch * plan.row_bytes)
        b.store(Buffer(as_index(self.at.rows), int64, as_index(plan.most)), patch, own)
        pixel, importance = stride(p.left.index, p.rows[-1]), plan.formula.importance
        ahead = 0 if pixel is None else pixel * _FLOAT * self.block
        ahead *= self.cpu.costs.winograd.patches_ahead
        b.reach(importance, 2 * p.matrix * depth, 2 * depth)
        verdict = b.call_routine(
            InputTransform(self.block, is_ragged=depth % self.cpu.lanes() > 0),
            *(table.address, depth, own, plan.input_stride, ahead),
            *(importance.address_of(2 * p.matrix * depth), *self._inside(origin)),
        )
        b.store(self.spoilt, patch, verdict)

    def _multiply(self, panel: Expr, place: Expr, count: Expr) -> None:
        b, p, plan, weights = self.b, self.p, self.plan, self.plan.formula.weights
        split = RowTiles(b, count, plan.height)
        most = self.cpu.target.cache_line * self.cpu.costs.products.prefetched_lines
        pace = b.let(minimum(ceil_div(plan.step_bytes, split.count), most), "pace")
        with b.loop(plan.area, name="point") as point, b.loop(split.count, name="tile") as tile:
            row, tall = split.span(tile)
            skipped = (place * plan.area + point) * plan.depth * p.panel
            b.reach(weights, skipped, plan.depth * p.panel)
            packed = weights.address_of(skipped)
            call = TileCall(
                rows=tall,
                table=self.at.rows + row * WORD,
                table_stride=0,
                taps=1,
                first=point * (plan.input_stride // _FLOAT),
                run=plan.depth,
                weights=packed,
                sums=self.at.sums + point * plan.sums_stride + row * plan.step_bytes,
                resume=0,
                ahead=packed + plan.depth * (plan.step_bytes + tile * pace),
                ahead_step=pace,
            )
            call_tile(b, p, self.cpu, panel, call, plan.depth)

    def _transform_output(self, panel: Expr, patch: Expr) -> None:
        p, plan = self.p, self.plan
        columns = minimum(extent_of(p.column) - panel * p.panel, p.panel)
        sums, vectors = self.at.sums + patch * plan.step_bytes, ceil_div(columns, self.cpu.lanes())
        transform = OutputTransform(self.block, p.panel)
        self.b.call_routine(transform, sums, plan.sums_stride, vectors, self.at.results)

    def _compute_directly(self, panel: Expr, place: Expr, patch: Expr) -> None:
        b, p, plan, block = self.b, self.p, self.plan, self.block
        tall = block if block <= plan.height else block // 2
        with b.loop(block * block // tall) as tile, b.loop(3) as tap:
            i, j = unravel(tile * tall, [block, block])
            packed = p.right.address + (place * 3 + tap) * 3 * plan.depth * plan.step_bytes
            call = TileCall(
                rows=tall,
                table=self.at.pixels + (patch * plan.area + (i + tap) * plan.size + j) * WORD,
                table_stride=1,
                taps=3,
                first=0,
                run=plan.depth,
                weights=packed,
                sums=self.at.results + tile * tall * plan.step_bytes,
                resume=tap,
                ahead=packed,
                ahead_step=0,
            )
            call_tile(b, p, self.cpu, panel, call, 9 * plan.depth)
