"""The schedule of a map that reads along one axis and writes along another.

It takes a square at a time, turned in registers, so that every load and store is a whole vector.
"""

from __future__ import annotations

from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.nests import Nest, count_flops
from onnxite.cpu.schedule import Schedule
from onnxite.loops import Builder, Load, lane, shuffle
from onnxite.lowering.unrolling import size_of
from onnxite.symbolic import (
    TRUE,
    Const,
    Expr,
    Reduce,
    Var,
    as_index,
    ceil_div,
    estimate,
    extent_of,
    find,
    is_op,
    minimum,
    product,
    replace,
    stride,
    substitute,
    unravel,
    walk,
)


def _load_of(node: Expr) -> Load | None:
    """The load that the node is, perhaps with padding around it."""
    if is_op(node, "branch") and isinstance(node.args[2], Const) and not node.args[0].reads:
        node = node.args[1]
    return node if isinstance(node, Load) and not node.index.reads else None


def _crosswise(nest: Nest, read: Var, written: Var, cpu: Cpu) -> list[Expr]:
    found = []
    for node in walk(nest.body, into=lambda n: not is_op(n, "branch") and not isinstance(n, Load)):
        if (x := _load_of(node)) is not None and stride(x.index, read) == 1:
            step = stride(x.index, written)
            if not (isinstance(step, Const) and step.value in cpu.costs.maps.cheap_strides):
                found.append(node)
    return found


def _turned(b: Builder, rows: list[Expr]) -> list[Expr]:
    """Interleaving the first half of the rows with the second, log n times, transposes them."""
    size, half = len(rows), len(rows) // 2
    zips = [[start + i // 2 + i % 2 * size for i in range(size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [b.let(shuffle(x, y, picks)) for x, y in pairs for picks in zips]
    return rows


def transposing(nest: Nest, cpu: Cpu) -> Schedule | None:
    """None unless the nest is of this kind."""
    lanes, costs = cpu.lanes(), cpu.costs
    long = [v for v in nest.axes if estimate(extent_of(v)) >= costs.least_fill * lanes]
    if (
        len(long) < 2
        or stride(nest.destination.index, written := long[-1]) != 1
        or find(Reduce, nest.body)
    ):
        return None
    if nest.destination.dtype.itemsize < 4 and extent_of(written).hi <= costs.maps.most_interleaved:
        return None  # a square's narrow rows would be stored an element at a time
    read = max(long[:-1], key=lambda v: len(_crosswise(nest, v, written, cpu)))
    crosswise = _crosswise(nest, read, written, cpu)
    if not crosswise:
        return None
    outer = [v for v in nest.axes if v is not read and v is not written]
    height, width = extent_of(read), extent_of(written)
    bands, squares = ceil_div(height, lanes), ceil_div(width, lanes)
    tall, wide = (max(n // lanes, 1) for n in costs.maps.turned_block)
    grid = [*map(extent_of, outer), ceil_div(bands, tall), ceil_div(squares, wide)]

    def square(b: Builder, top: Expr, left: Expr, *, whole: bool) -> None:
        emitter, turned = cpu.emitter(b), {}
        down, across = top + lane(lanes), left + lane(lanes)
        row = Var("row", extent=as_index(lanes))
        for node in crosswise:
            room = b.stack(node.dtype, lanes * lanes, "square")
            with emitter.scope(TRUE if whole else down < height):
                if whole:
                    at = (substitute(node, {read: down, written: left + i}) for i in range(lanes))
                    rows = list(map(emitter.value, at))
                else:  # in a loop, since edges are rare and code is not free
                    with b.over(row, 0, lanes), emitter.scope():
                        at_edge = {read: down, written: minimum(left + row, width - 1)}
                        b.store(
                            room,
                            row * lanes + lane(lanes),
                            emitter.value(substitute(node, at_edge)),
                        )
                    rows = [b.let(room[i * lanes + lane(lanes)]) for i in range(lanes)]
            for i, column in enumerate(
                _turned(b, [b.let(b.variable(r, lanes=lanes)) for r in rows])
            ):
                b.store(room, i * lanes + lane(lanes), column)
            turned[node] = room[row * lanes + lane(lanes)]
        place = {read: top + row, written: across}
        index, value = (
            substitute(e, place) for e in (nest.destination.index, replace(nest.body, turned))
        )
        rows_left = lanes if whole else minimum(height - top, lanes)
        with b.over(row, 0, rows_left), emitter.scope(TRUE if whole else across < width):
            b.store(nest.destination.buffer, index, emitter.value(value), emitter.tail)
            if whole:  # no hardware prefetcher follows writes to so many rows
                below = {read: top + row + lanes, written: left + lanes - 1}
                line = nest.destination.buffer.address_of(substitute(nest.destination.index, below))
                b.call("prefetch", line)

    def emit(b: Builder, begin: Expr, end: Expr, _: Expr) -> None:
        with b.loop(end, start=begin, name="unit") as unit:
            *at, down, across = unravel(unit, grid)
            for var, value in zip(outer, at, strict=True):
                b.define(var, value)
            with (
                b.loop(minimum(down * tall + tall, bands), start=down * tall) as band,
                b.loop(minimum(across * wide + wide, squares), start=across * wide) as number,
            ):
                top = b.let(band * lanes, "top")
                whole = ((top + lanes <= height) | (height % lanes == 0)) & (
                    (number * lanes + lanes <= width) | (width % lanes == 0)
                )
                with b.when(whole):
                    square(b, top, number * lanes, whole=True)
                if whole is not TRUE:
                    with b.otherwise():
                        square(b, top, number * lanes, whole=False)

    operations = product(map(extent_of, nest.axes)) * (size_of(nest.body) + costs.maps.turning)
    return Schedule(
        units=product(grid),
        cycles=operations // round(lanes / costs.maps.operation),
        flops=count_flops(nest.axes, nest.body),
        note=f"transposing in squares of {lanes}: read along {height}, written along {width}",
        emit=emit,
    )
