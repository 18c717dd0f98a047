"""The schedule of a contraction: blocks of rows against panels of packed columns.

A block's left rows are found once, as a table of addresses with one entry for each row and tap.
So a convolution needs no patch matrix, and its padding is the address of a row of zeros.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace

from onnxite.dtypes import int64
from onnxite.graph.nodes import Blocks
from onnxite.loops import Buffer, Builder, Load, lane
from onnxite.lowering.emitter import Emitter, size_of
from onnxite.lowering.nests import are_adjacent, count_flops, simplify_address
from onnxite.lowering.schedule import Schedule
from onnxite.lowering.tiles import Tile, Unpacking
from onnxite.runtime.abi import ALIGNMENT, WORD
from onnxite.symbolic import (
    TRUE,
    Const,
    Dim,
    Expr,
    Var,
    as_index,
    axis,
    ceil_div,
    clamp,
    equal,
    estimate,
    extent_of,
    is_op,
    maximum,
    minimum,
    product,
    ravel,
    rewriter,
    select,
    stride,
    substitute,
    substituter,
    unravel,
    walk,
)
from onnxite.target import Target

UseTile = Callable[[Tile | Unpacking], str]  # names a function, and sees that it is emitted

_PAGE = 4096
_MOST_BLOCK_ROWS = 256
_FEWEST_BLOCK_TILES = 8
_ENOUGH_PANELS = 16  # for each thread, so that one more or less does not matter
_UNROLLED_EPILOGUE = 40  # nodes


@dataclass(frozen=True)
class Product:
    """A `Contract` over flat memory. `zeros` is the address of a run of them."""

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    column: Var
    taps: tuple[Var, ...]
    run: Var
    left: Load
    guard: Expr
    zeros: Expr
    right: Buffer
    matrix: Expr
    panel: int
    total: Var
    epilogue: Expr
    target: Load
    blocks: Blocks | None


def _extents(axes: tuple[Var, ...]) -> list[Expr]:
    return [extent_of(v) for v in axes]


def _with_longest_run(p: Product) -> Product:
    while p.taps and p.guard is TRUE and are_adjacent(p.taps[-1], p.run, [p.left]):
        run = axis("run", extent_of(p.taps[-1]) * extent_of(p.run))
        left = substitute(p.left, {p.taps[-1]: as_index(0), p.run: run})
        assert isinstance(left, Load)
        p = replace(p, taps=p.taps[:-1], run=run, left=left)
    return p


def _fill_table(
    b: Builder, p: Product, table: Buffer, stride: int, first: Expr, count: Expr, lanes: int
) -> None:
    """Along the innermost row axis a vector at a time; a later store mends any overshoot."""
    *outer, inner = p.rows or (axis("row", 1),)
    width, done = extent_of(inner), b.variable(0, "done")
    with b.forever():
        b.break_if(done >= count)
        row = b.let(done)
        *at, start = (b.let(i) for i in unravel(first + row, [*_extents(tuple(outer)), width]))
        length = b.let(minimum(width - start, count - row), "length")
        with b.loop(ceil_div(length, lanes)) as vector, ExitStack() as loops:
            offset = vector * lanes + lane(lanes)
            place = substituter(
                {**dict(zip(outer, at, strict=True)), inner: start + offset, p.run: as_index(0)}
            )
            for tap in p.taps:
                loops.enter_context(b.over(tap, 0, extent_of(tap)))
            index = place(p.left.index)
            b.reach(p.left.buffer, index, extent_of(p.run), place(p.guard) & (offset < length))
            address = p.left.buffer.address_of(index)
            entry = ravel(p.taps, _extents(p.taps)) * stride + row + offset
            b.store(table, entry, select(place(p.guard), address, p.zeros))
        b.assign(done, row + length)


def finish(
    b: Builder,
    p: Product,
    panel: Expr,
    lanes: int,
    rows: Callable[[], AbstractContextManager[Buffer]],
) -> None:
    """Apply the epilogue to one panel of some rows, and store them.

    `rows()` loops over the rows: it defines the row axes and gives that row's sums.
    """
    columns, vectors, emitter = extent_of(p.column), p.panel // lanes, Emitter(b, lanes)

    def store(sums: Buffer, vector: Dim, masked: bool) -> None:
        within = vector * lanes + lane(lanes)
        column = panel * p.panel + within
        place = substituter({p.column: column, p.total: sums[within]})
        target, value = (rewriter(simplify_address)(place(e)) for e in (p.target, p.epilogue))
        assert isinstance(target, Load)
        with emitter.scope(column < columns if masked else TRUE):
            b.store(target.buffer, target.index, emitter.values([value])[0], emitter.tail)

    def each_row(*, whole: bool) -> None:
        with rows() as sums, emitter.scope():
            emitter.hoist([p.epilogue], (p.column, p.total))
            if whole and size_of(p.epilogue) <= _UNROLLED_EPILOGUE:
                for number in range(vectors):
                    store(sums, number, False)
                return
            vector = Var("v", extent=as_index(vectors))
            with b.over(
                vector, 0, vectors if whole else ceil_div(columns - panel * p.panel, lanes)
            ):
                store(sums, vector, not whole and columns % lanes != 0)

    if columns % p.panel == 0 or columns.hi < p.panel:
        each_row(whole=columns % p.panel == 0)
        return
    with b.when((panel + 1) * p.panel <= columns):
        each_row(whole=True)
    with b.otherwise():
        each_row(whole=False)


def _with_flat_rows(p: Product) -> tuple[Var, list[Expr]]:
    """The target and the epilogue by a flat row number, which mostly needs no division."""
    flat = Var("m", extent=as_index(product(_extents(p.rows))))
    at_row = substituter(dict(zip(p.rows, unravel(flat, _extents(p.rows)), strict=True)))
    return flat, [rewriter(simplify_address)(at_row(e)) for e in (p.target, p.epilogue)]


def _finish_tile(
    b: Builder, p: Product, sums: Buffer, first: Expr, count: Expr, panel: Expr, lanes: int
) -> None:
    flat, (target, epilogue) = _with_flat_rows(p)
    assert isinstance(target, Load)

    @contextmanager
    def rows() -> Iterator[Buffer]:
        with b.loop(count, name="r") as row:
            b.define(flat, first + row)
            yield Buffer(sums.address_of(row * p.panel), sums.dtype, as_index(p.panel))

    finish(b, replace(p, target=target, epilogue=epilogue), panel, lanes, rows)


def _prefetch_epilogue(
    b: Builder, p: Product, first: Expr, count: Expr, panel: Expr, target: Target
) -> None:
    """Ask for the epilogue's rows of tensors too large for cache. They come while the tile runs."""
    flat, exprs = _with_flat_rows(p)
    for x in walk(*exprs, into=lambda node: not is_op(node, "branch")):
        if not isinstance(x, Load) or x.buffer.extent is None or x.index.reads:
            continue
        if flat not in x.index.free or p.total in x.index.free or stride(x.index, p.column) != 1:
            continue
        is_large = x.buffer.extent * x.dtype.itemsize > 2 * target.l2_bytes
        with b.when(is_large), b.loop(count, name="r") as row:
            b.define(flat, first + row)
            start = x.buffer.address_of(substitute(x.index, {p.column: panel * p.panel}))
            for offset in range(0, p.panel * x.dtype.itemsize, target.cache_line):
                b.call("prefetch", start + offset)


def call_tile(b: Builder, p: Product, use: UseTile, lanes: int, panel: Expr, *args: Dim) -> None:
    """The last panel may need a narrower tile."""
    columns, full = extent_of(p.column), p.panel // lanes
    panels = as_index(ceil_div(columns, p.panel))
    last = as_index(ceil_div(columns - (panels - 1) * p.panel, lanes))
    narrower = [last.value] if isinstance(last, Const) else range(1, full)
    tile = Tile(p.total.dtype, p.right.dtype, p.panel, full, p.blocks)
    with ExitStack() as otherwise:
        for vectors in (v for v in narrower if v < full):
            with b.when(equal(panel, panels - 1) & equal(last, vectors)):
                b.call(use(tile._replace(vectors=vectors)), *args)
            otherwise.enter_context(b.otherwise())
        b.call(use(tile), *args)


def products(p: Product, target: Target, use: UseTile, threads: Dim) -> Schedule:
    p = _with_longest_run(p)
    dtype, stored = p.total.dtype, p.right.dtype
    group = p.blocks.size if p.blocks else dtype.itemsize // p.left.dtype.itemsize  # in a step
    lanes, columns, run = target.lanes(dtype), extent_of(p.column), extent_of(p.run) // group
    height = target.tile_rows(p.panel // lanes)
    rows, taps = as_index(product(_extents(p.rows))), as_index(product(_extents(p.taps)))
    depth, panels = taps * run, as_index(ceil_div(columns, p.panel))
    step_bytes = p.panel * stored.itemsize * (p.blocks.rows if p.blocks else 1)
    working_bytes = p.panel * dtype.itemsize * group if p.blocks else step_bytes  # once unpacked

    # Weights that stay in cache allow small blocks; others must serve many rows once fetched.
    weight_bytes = estimate(depth * panels) * step_bytes
    cached = weight_bytes <= target.l2_bytes // 2 and not p.blocks
    most_rows = height * _FEWEST_BLOCK_TILES if cached else _MOST_BLOCK_ROWS
    blocks = as_index(ceil_div(rows, most_rows))
    # A slice of a panel shares the cache with the next, which is fetched meanwhile.
    along_taps = estimate(taps) > 1
    sliced, unit = (taps, run) if along_taps else (run, taps)
    slices = 1
    if isinstance(depth, Const):
        slices = math.ceil(depth.value * working_bytes / (target.l2_bytes // 4))
        slices = min(slices, estimate(sliced))
    slice_size = as_index(ceil_div(sliced, max(slices, 1)))
    slices = estimate(ceil_div(sliced, slice_size)) if slices > 1 else 1

    table_stride = most_rows + lanes
    sums_bytes = (most_rows if slices > 1 else height) * p.panel * dtype.itemsize
    # Where threads would get unequal numbers of panels, each panel's rows are shared out too.
    whole = as_index(product(_extents(p.batch))) * blocks * panels
    uneven = (whole % threads > 0) & (whole < _ENOUGH_PANELS * threads)
    parts = as_index(select(uneven, clamp(rows // (2 * height), 1, threads), 1))
    most_pace = target.cache_line * (group if p.blocks else 1)
    unpacked_bytes = slice_size * unit * working_bytes if p.blocks else 0
    grid = [*_extents(p.batch), blocks, panels, parts]

    def emit(b: Builder, begin: Expr, end: Expr, scratch: Expr) -> None:
        table_address = b.let(scratch + sums_bytes + unpacked_bytes, "table")
        table = Buffer(table_address, int64, taps * table_stride)
        tabled = b.variable(-1, "tabled")
        with b.loop(end, start=begin, name="unit") as number:
            *batch, block, position, part = unravel(number, grid)
            for var, value in zip(p.batch, batch, strict=True):
                b.define(var, value)
            panel: Expr = as_index(0)
            if panels != 1:
                b.define(panel := Var("panel", extent=panels), position)
            first = b.let(rows * block // blocks, "first")
            count = b.let(rows * (block + 1) // blocks - first, "count")
            with b.when(~equal(tabled, number // parts // panels)):
                _fill_table(b, p, table, table_stride, first, count, target.lanes(int64))
                b.assign(tabled, number // parts // panels)
            tiles = b.let(maximum(ceil_div(count, height), 1), "tiles")
            short, longer = b.let(count // tiles), b.let(count % tiles)
            pace = b.let(minimum(ceil_div(step_bytes, tiles), most_pace), "pace")
            mine, stop = (b.let(tiles * edge // parts) for edge in (part, part + 1))
            with (
                b.loop(slices, name="slice") as piece,
                b.loop(stop, start=mine, name="tile") as tile,
            ):
                start = piece * slice_size if slices > 1 else as_index(0)
                size = minimum(slice_size, sliced - start)
                place = p.matrix * panels + panel
                skipped, step = place * depth + start * unit, step_bytes // stored.itemsize
                b.reach(p.right, skipped * step, size * unit * step)
                weights = p.right.address_of(skipped * step)
                row = b.let(tile * short + minimum(tile, longer), "row")
                tall = b.let(short + as_index(select(tile < longer, 1, 0)), "tall")
                held = Buffer(scratch, dtype, as_index(sums_bytes // dtype.itemsize))
                own = row * p.panel if slices > 1 else 0
                b.reach(held, own, tall * p.panel)
                sums = Buffer(b.let(held.address_of(own)), dtype)
                span: tuple[Dim, ...] = (size, 0, run) if along_taps else (taps, start, size)
                entry = table.address_of(row + (start * table_stride if along_taps else 0))
                ahead = weights + size * unit * (step_bytes + tile * pace)
                if not p.blocks:  # a lone tile streams its weights, so it looks just a page ahead
                    ahead = as_index(select(tiles > 1, ahead, weights + _PAGE))
                    pace = as_index(select(tiles > 1, pace, step_bytes))
                left, rest = (tall, entry, table_stride), (sums.address, piece, ahead)
                with b.when(equal(piece, slices - 1)):
                    _prefetch_epilogue(b, p, first + row, tall, panel, target)
                with b.when(equal(tiles, 1) if p.blocks else TRUE):
                    call_tile(b, p, use, lanes, panel, *left, *span, weights, *rest, pace)
                if p.blocks:
                    with b.otherwise():
                        floats = Buffer(scratch + sums_bytes, dtype)
                        with b.when(equal(tile, mine)):
                            unpack = use(Unpacking(p.blocks, p.panel))
                            b.call(unpack, weights, size * unit, floats.address)
                        plain = replace(p, right=floats, blocks=None)
                        steps = (span[0], span[1] * group, span[2] * group, floats.address)
                        call_tile(
                            b, plain, use, lanes, panel, *left, *steps, *rest, ceil_div(pace, group)
                        )
                with b.when(equal(piece, slices - 1)):
                    _finish_tile(b, p, sums, first + row, tall, panel, lanes)

    outputs = product(_extents(p.batch)) * rows * columns
    weights_cycles = product(_extents(p.batch)) * depth * panels * step_bytes // target.cache_line
    return Schedule(
        units=product(grid),
        cycles=outputs * (depth * (group if p.blocks else 1) + size_of(p.epilogue)) // (2 * lanes)
        + weights_cycles,
        flops=outputs * (2 * depth * group + count_flops((), p.epilogue)),
        note=(
            f"tiles of {height}x{p.panel}: {rows} rows in blocks of {most_rows}, "
            f"{columns} columns, {taps} taps of {run} in {slices} slice(s)"
        ),
        emit=emit,
        scratch=sums_bytes
        + unpacked_bytes
        + ceil_div(taps * table_stride * WORD, ALIGNMENT) * ALIGNMENT,
    )
