"""The schedule of a `Winograd` node.

For a group of patches: transform the input, multiply each point of the patch by its weights with
the ordinary register tiles, and transform back. The transforms mix neighbours, so each output's
error follows the whole patch, and not just its own window. Where a patch holds NaN, infinity, or
values that dwarf one of its windows, its block of outputs is computed directly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from onnxite.cpu.maps.nests import count_flops
from onnxite.cpu.products.epilogues import finish
from onnxite.cpu.products.formula import Product, RowTiles, UseTile, call_tile
from onnxite.cpu.schedule import THREADS, Schedule
from onnxite.dtypes import float32, int64
from onnxite.loops import Buffer, Builder, Function, across, lane, load
from onnxite.lowering.emitter import size_of
from onnxite.lowering.records import define, field
from onnxite.lowering.tile_calls import TileCall
from onnxite.runtime.abi import ALIGNMENT, WORD
from onnxite.symbolic import (
    TRUE,
    Dim,
    Expr,
    Var,
    all_of,
    apply,
    as_index,
    ceil_div,
    clamp,
    estimate,
    extent_of,
    fold,
    maximum,
    minimum,
    product,
    select,
    stride,
    substituter,
    unravel,
)
from onnxite.target import Target

UseFunction = Callable[[str, Callable[[], Function]], str]
Transform = Callable[[Sequence[Expr]], list[Expr]]

_FLOAT = float32.itemsize
_PATCHES_AHEAD = 3
# The most energy (sum of squares) that a patch may have for each unit in any one of its cores.
# Even values give 9 or 16, and errors grow as the root. Trained networks stay under about 60.
_WIDEST_RANGE = 128.0
_LEAST_ENERGY = 2.0**-120  # sums start from this, which keeps them out of slow subnormal arithmetic


def _plus(x: Expr, factor: float, y: Expr) -> Expr:
    return apply("fma", y, factor, x)


def _forward(d: Sequence[Expr]) -> list[Expr]:
    """The data transform, at the points 0, 1, -1 and, for six values, 2 and -2."""
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd, wide, skew = _plus(d[4], -4, d[2]), _plus(d[3], -4, d[1]), d[4] - d[2], d[3] - d[1]
    first, last = _plus(wide, 4, d[0] - d[2]), _plus(d[5] - d[3], -4, skew)
    return [first, even + odd, even - odd, _plus(wide, 2, skew), _plus(wide, -2, skew), last]


def _backward(m: Sequence[Expr]) -> list[Expr]:
    near, near_skew = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + near, near_skew - m[3]]
    far, far_skew = m[3] + m[4], m[3] - m[4]
    ends = m[0] + near + far, _plus(near_skew, 8, far_skew) + m[5]
    return [ends[0], _plus(near_skew, 2, far_skew), _plus(near, 4, far), ends[1]]


def _both_ways(
    b: Builder, transform: Transform, size: int, element: Callable[[int], Expr]
) -> Iterator[Expr]:
    """The transform of a square patch, in row-major order, each value made as it is asked for."""
    columns = [
        list(map(b.let, transform([b.let(element(i * size + j)) for i in range(size)])))
        for j in range(size)
    ]
    for row in zip(*columns, strict=True):
        yield from transform(row)


class _Energies:
    """Of a patch and of its four cores. A core is what all windows in a quarter of the block share
    at their centres: one pixel, or 2x2.
    """

    def __init__(self, b: Builder, size: int, lanes: int) -> None:
        self._b, self._size, self._lanes = b, size, lanes
        self._side, self._cores = size // 2 - 1, [(0, 0), (0, 1), (1, 0), (1, 1)]
        self._totals = {core: self._start() for core in (*self._cores, None)}  # None is the rim
        self._unweighted: dict[tuple[int, int] | None, Expr] = {}

    def _start(self) -> Var:
        return self._b.variable(_LEAST_ENERGY, "energy", self._lanes)

    def add(self, point: int, value: Expr) -> None:
        y, x = divmod(point, self._size)
        core = ((y - 1) // self._side, (x - 1) // self._side)
        part = core if core in self._cores else None
        before = self._unweighted.get(part, _LEAST_ENERGY)
        self._unweighted[part] = self._b.let(apply("fma", value, value, before))

    def weigh(self, importance: Expr) -> None:
        """After each vector of channels."""
        for part, total in self._totals.items():
            self._b.assign(total, apply("fma", self._unweighted.pop(part), importance, total))

    def are_even(self, tall: Expr, wide: Expr) -> Expr:
        """For a block with so many rows and columns of outputs. NaN and infinity are not even."""
        sums = {part: self._b.let(across("add", total)) for part, total in self._totals.items()}
        whole = self._b.let(fold("add", [*sums.values()]))
        return all_of(
            (whole < sums[y, x] * _WIDEST_RANGE)
            | (y * self._side >= tall)
            | (x * self._side >= wide)
            for y, x in self._cores
        )


def _input_transform(name: str, size: int, lanes: int, ragged: bool) -> Function:
    def write(
        b: Builder,
        patch: Expr,
        depth: Expr,
        out: Expr,
        point_stride: Expr,
        ahead: Expr,
        importance: Expr,
        tall: Expr,
        wide: Expr,
    ) -> None:
        """Returns whether the patch would spoil its block. Meanwhile it prefetches the new pixels
        of the patch that is `ahead` bytes on.
        """
        energies = _Energies(b, size, lanes)
        with b.loop(ceil_div(depth, lanes)) as vector:
            at = vector * lanes + lane(lanes)
            mask = at < depth if ragged else TRUE
            cursor = b.variable(0, "cursor")
            b.assign(cursor, out + vector * lanes * _FLOAT)

            def sources(point: int) -> Expr:
                pixel = Buffer(b.let(field(patch, point)), float32)
                if min(divmod(point, size)) >= 2:
                    b.call("prefetch", pixel.address_of(vector * lanes) + ahead)
                value = b.let(load(pixel, at, mask))
                energies.add(point, value)
                if point == size * size - 1:
                    energies.weigh(b.let(load(Buffer(importance, float32), at, mask)))
                return value

            for value in _both_ways(b, _forward, size, sources):
                b.store(Buffer(b.let(cursor), float32), lane(lanes), value)
                b.assign(cursor, cursor + point_stride)
        b.return_if(~energies.are_even(tall, wide), 1)

    return define(write, name)


def _output_transform(name: str, size: int, lanes: int, panel: int) -> Function:
    def write(b: Builder, sums: Expr, point_stride: Expr, vectors: Expr, out: Expr) -> None:
        with b.loop(vectors) as vector:
            at = vector * lanes + lane(lanes)
            element = lambda point: Buffer(b.let(sums + point * point_stride), float32)[at]
            for position, value in enumerate(_both_ways(b, _backward, size, element)):
                b.store(Buffer(out, float32), position * panel + at, value)

    return define(write, name)


def _spaced(size: int) -> int:
    """An odd number of cache lines, which keeps streams that far apart in different sets."""
    return (-(-size // ALIGNMENT) | 1) * ALIGNMENT


def winograd(
    p: Product,
    weights: Buffer,
    importance: Buffer,
    block: int,
    target: Target,
    use_tile: UseTile,
    use: UseFunction,
) -> Schedule:
    lanes, size = target.lanes(float32), block + 2
    area, height = size * size, target.tile_rows(p.panel // lanes)
    *outer, down, along = p.rows
    depth, columns = estimate(extent_of(p.run)), extent_of(p.column)
    padded, panels = -(-depth // lanes) * lanes, as_index(ceil_div(columns, p.panel))
    patch_grid = [*map(extent_of, outer), *[ceil_div(extent_of(v), block) for v in (down, along)]]
    patches = as_index(product(patch_grid))

    # A group's transformed inputs and sums stay in cache, with the weights if those fit too.
    step_bytes = p.panel * _FLOAT
    weight_bytes = estimate(panels) * area * depth * step_bytes
    room = (
        target.l2_bytes - weight_bytes
        if 3 * weight_bytes < 2 * target.l2_bytes
        else target.l2_bytes
    )
    fit = 3 * room // 4 // (area * (padded * _FLOAT + step_bytes) * height)
    most = height * min(max(fit, 2 if room < target.l2_bytes else 3), 5)
    fewest_groups = as_index(ceil_div(patches, most))
    # Threads share out groups where there are enough, and else the panels of each.
    groups = as_index(
        select(fewest_groups > THREADS, ceil_div(fewest_groups, THREADS) * THREADS, fewest_groups)
    )
    groups = minimum(groups, patches)
    shares = clamp(
        ceil_div(THREADS, maximum(groups * product(map(extent_of, p.batch)), 1)), 1, panels
    )
    grid = [*map(extent_of, p.batch), groups, shares]

    input_stride, sums_stride = _spaced(most * padded * _FLOAT), _spaced(most * step_bytes)
    sizes = [area * input_stride, area * sums_stride, block * block * step_bytes]
    sizes += [_spaced(most * area * WORD), _spaced(most * WORD), _spaced(most * WORD)]

    pixel = stride(p.left.index, along)
    ahead = 0 if pixel is None else pixel * _FLOAT * block * _PATCHES_AHEAD

    def shared(name: str, build: Callable[[str], Function]) -> str:
        return use(name, partial(build, name))

    def source(b: Builder, origin: Sequence[Expr], offsets: Sequence[Expr]) -> Expr:
        """The address of one pixel of a patch, as some real output's tap would find it."""
        at: dict[Var, Expr] = {p.run: as_index(0)}
        inside: Expr = TRUE
        for row, tap, first, offset in zip((down, along), p.taps, origin, offsets, strict=True):
            at[row] = minimum(first + offset, extent_of(row) - 1)
            at[tap] = first + offset - at[row]
            inside &= first + offset < extent_of(row) + 2
        place = substituter(at)
        index, inside = place(p.left.index), inside & place(p.guard)
        b.reach(p.left.buffer, index, depth, inside)
        return select(inside, p.left.buffer.address_of(index), p.zeros)

    def emit(b: Builder, begin: Expr, end: Expr, scratch: Expr) -> None:
        inputs, sums, results, pixels, rows, flags = (
            b.let(scratch + sum(sizes[:i])) for i in range(len(sizes))
        )
        spoilt = Buffer(flags, int64, as_index(most))
        forward = shared(
            f"winograd{block}_in{'_ragged' * (depth % lanes > 0)}",
            partial(_input_transform, size=size, lanes=lanes, ragged=depth % lanes > 0),
        )
        backward = shared(
            f"winograd{block}_out{p.panel}",
            partial(_output_transform, size=size, lanes=lanes, panel=p.panel),
        )

        @contextmanager
        def each_patch(first: Expr, count: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
            with b.loop(count, name="patch") as patch:
                *at, y, x = unravel(first + patch, patch_grid)
                for var, value in zip(outer, at, strict=True):
                    b.define(var, value)
                yield patch, [b.let(y * block, "top"), b.let(x * block, "left")]

        def multiply(panel: Expr, place: Expr, count: Expr) -> None:
            split = RowTiles(b, count, height)
            tiles = split.count
            pace = b.let(minimum(ceil_div(step_bytes, tiles), target.cache_line), "pace")
            with b.loop(area, name="point") as point, b.loop(tiles, name="tile") as tile:
                row, tall = split.span(tile)
                skipped = (place * area + point) * depth * p.panel
                b.reach(weights, skipped, depth * p.panel)
                packed = weights.address_of(skipped)
                call = TileCall(
                    rows=tall,
                    table=rows + row * WORD,
                    table_stride=0,
                    taps=1,
                    first=point * (input_stride // _FLOAT),
                    run=depth,
                    weights=packed,
                    sums=sums + point * sums_stride + row * step_bytes,
                    resume=0,
                    ahead=packed + depth * (step_bytes + tile * pace),
                    ahead_step=pace,
                )
                call_tile(b, p, use_tile, lanes, panel, call, depth)

        def compute_directly(panel: Expr, place: Expr, patch: Expr) -> None:
            tall = block if block <= height else block // 2
            with b.loop(block * block // tall) as tile, b.loop(3) as tap:
                i, j = unravel(tile * tall, [block, block])
                packed = p.right.address + (place * 3 + tap) * 3 * depth * step_bytes
                call = TileCall(
                    rows=tall,
                    table=pixels + (patch * area + (i + tap) * size + j) * WORD,
                    table_stride=1,
                    taps=3,
                    first=0,
                    run=depth,
                    weights=packed,
                    sums=results + tile * tall * step_bytes,
                    resume=tap,
                    ahead=packed,
                    ahead_step=0,
                )
                call_tile(b, p, use_tile, lanes, panel, call, 9 * depth)

        def extent(origin: Sequence[Expr]) -> list[Expr]:
            """The rows and columns of a block that are inside the output."""
            ends = zip((down, along), origin, strict=True)
            return [minimum(extent_of(v) - first, block) for v, first in ends]

        @contextmanager
        def outputs(origin: Sequence[Expr]) -> Iterator[Buffer]:
            tall, wide = extent(origin)
            with b.loop(tall) as i, b.loop(wide) as j:
                b.define(down, origin[0] + i)
                b.define(along, origin[1] + j)
                yield Buffer(results + (i * block + j) * step_bytes, float32)

        with b.loop(end, start=begin, name="unit") as unit:
            *batch, group, share = unravel(unit, grid)
            for var, value in zip(p.batch, batch, strict=True):
                b.define(var, value)
            first = b.let(patches * group // groups, "first")
            count = b.let(patches * (group + 1) // groups - first, "count")
            with each_patch(first, count) as (patch, origin):
                table = Buffer(b.let(pixels + patch * area * WORD), int64, (most - patch) * area)
                with b.loop(size) as i, b.loop(size) as j:
                    b.store(table, i * size + j, source(b, origin, (i, j)))
                own = b.let(inputs + patch * padded * _FLOAT)
                b.store(Buffer(rows, int64, as_index(most)), patch, own)
                b.reach(importance, p.matrix * depth, depth)
                judged = (importance.address_of(p.matrix * depth), *extent(origin))
                verdict = b.call(forward, table.address, depth, own, input_stride, ahead, *judged)
                b.store(spoilt, patch, verdict)
            panel = Var("panel", extent=panels)
            with b.over(panel, panels * share // shares, panels * (share + 1) // shares):
                place = b.let(p.matrix * panels + panel)
                multiply(panel, place, count)
                vectors: Dim = ceil_div(minimum(columns - panel * p.panel, p.panel), lanes)
                with each_patch(first, count) as (patch, origin):
                    with b.when(spoilt[patch] > 0):
                        compute_directly(panel, place, patch)
                    with b.otherwise():
                        b.call(backward, sums + patch * step_bytes, sums_stride, vectors, results)
                    finish(b, p, panel, lanes, partial(outputs, origin))

    elements = product(map(extent_of, (*p.batch, *p.rows))) * columns
    return Schedule(
        units=product(grid),
        cycles=elements * (3 * depth + size_of(p.epilogue)) // (2 * lanes),
        flops=elements * (18 * depth + count_flops((), p.epilogue)),
        note=(
            f"winograd F({block}x{block}, 3x3) on tiles of {height}x{p.panel}: {patches} patches "
            f"in groups of {most}, {columns} columns, depth {depth}"
        ),
        emit=emit,
        scratch=sum(sizes),
    )
