"""The schedule of a `Chain`: each stage, cut down to a few rows, runs by its own schedule.

A stage's rows live in a window in scratch memory. When the window moves on, the rows that the next
step still needs are kept, so only the start of a thread's share is ever computed twice.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from onnxite.cpu.schedule import THREADS, Schedule
from onnxite.graph import Tensor, nodes
from onnxite.graph.nodes import FIRST, LAST, Link
from onnxite.loops import Buffer, Builder
from onnxite.lowering.operands import Operands, Parameters, Window
from onnxite.runtime.abi import ALIGNMENT
from onnxite.symbolic import (
    Dim,
    Expr,
    Var,
    as_index,
    axis,
    ceil_div,
    clamp,
    dense_strides,
    estimate,
    extent_of,
    maximum,
    minimum,
    product,
    select,
    stride,
    substitute,
    substituter,
    unravel,
)
from onnxite.target import Target

Planned = tuple[Hashable, Callable[[], Schedule]]

_SHARES_PER_THREAD = 4  # where starting one costs nothing


@dataclass(frozen=True)
class _Cut:
    """One stage computes the rows `start:start + count` of its `size`."""

    size: Expr
    needed: tuple[Expr, Expr]
    start: Var
    count: Var
    origin: Var  # the first row in its window
    row: Expr  # elements
    window: Buffer | None  # the last stage has none


def _needed(needed: tuple[Expr, Expr], start: Dim, stop: Dim) -> tuple[Expr, Expr]:
    at = substituter({FIRST: as_index(start), LAST: as_index(stop - 1)})
    return at(needed[0]), at(needed[1]) + 1


def _restricted(link: Link, pins: Sequence[Var], cut: _Cut) -> nodes.Node:
    node = link.node
    along, local = node.at[link.sliding], axis("r", cut.count)
    assert isinstance(along, Var)
    moved: dict[Var, Expr] = {along: cut.start + local}
    for dimension, pin in zip(link.pinned, pins, strict=True):
        index = node.at[dimension]
        for v in (v for v in index.free if v.extent is not None):
            step = stride(index, v)
            assert step is not None, "a dimension is its axes in row-major order"
            moved[v] = pin if index is v else pin // step % extent_of(v)

    def keep(axes: Sequence[Expr]) -> tuple[Var, ...]:
        kept = (v for v in axes if isinstance(v, Var) and (v is along or v not in moved))
        return tuple(local if v is along else v for v in kept)

    node = node.map(substituter(moved))
    if isinstance(node, nodes.Contract):
        return replace(node, rows=keep(node.rows), batch=keep(node.batch))
    return replace(node, axes=keep(node.axes), place=tuple(map(substituter(moved), node.axes)))


def chain(
    node: nodes.Chain,
    operands: Operands,
    parameters: Parameters,
    order: Callable[[Tensor], list[int]],
    target: Target,
    plan: Callable[[nodes.Node, Operands], Planned],
) -> Planned:
    links, final = node.links, node.links[-1]
    pins = [axis(f"pin{i}", node.output.shape[d]) for i, d in enumerate(final.pinned)]
    inner = [
        [d for d in order(link.node.output) if d not in (*link.pinned, link.sliding)]
        for link in links
    ]
    shapes = [
        [link.node.output.shape[d] for d in dims] for link, dims in zip(links, inner, strict=True)
    ]
    rows = [as_index(product(shape)) for shape in shapes]
    sizes = [as_index(link.node.output.shape[link.sliding]) for link in links]

    def heights(step: Dim) -> list[Expr]:
        result = [as_index(step)]
        for link in reversed(links[:-1]):
            first, stop = _needed(link.needed, 0, result[0])
            result.insert(0, stop - first)
        return result

    def footprint(step: int) -> Dim:
        stages = zip(heights(step), rows, links, strict=True)
        return sum(h * row * link.node.output.dtype.itemsize for h, row, link in stages)

    step = clamp(
        target.l2_bytes // 4 // maximum(footprint(2) - footprint(1), 1), 1, maximum(sizes[-1], 1)
    )
    step_symbol = parameters.symbol("step", estimate(step))
    cuts = []
    for i, (link, height) in enumerate(zip(links, heights(step_symbol), strict=True)):
        x = link.node.output
        window = None if link is final else parameters.local(i, x.dtype, height * rows[i])
        start, origin = axis(f"start{i}", sizes[i]), parameters.symbol(f"origin{i}")
        count = parameters.symbol(f"count{i}", estimate(height))
        cuts.append(_Cut(sizes[i], link.needed, start, count, origin, rows[i], window))
        if window is not None:
            strides = dict(zip(inner[i], dense_strides(shapes[i]), strict=True)) | {
                link.sliding: rows[i]
            }
            operands.windows[x] = Window(
                window, origin * rows[i], tuple(strides.get(d, 0) for d in range(x.rank))
            )
    planned = [
        plan(_restricted(link, pins, cut), operands) for link, cut in zip(links, cuts, strict=True)
    ]
    key = (tuple(key for key, _ in planned), tuple(cuts), tuple(pins))
    return key, lambda: _schedule(
        [make() for _, make in planned], cuts, pins, step_symbol, step, heights(step)
    )


def _aligned(size: Dim) -> Dim:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def _schedule(
    stages: list[Schedule],
    cuts: list[_Cut],
    pins: list[Var],
    step_symbol: Var,
    step: Expr,
    heights: list[Expr],
) -> Schedule:
    final, held = cuts[-1], as_index(product(map(extent_of, pins)))
    overlaps = [_needed(cut.needed, 0, 0)[1] - _needed(cut.needed, 0, 0)[0] > 0 for cut in cuts]
    wanted = THREADS if any(overlaps) else select(THREADS > 1, THREADS * _SHARES_PER_THREAD, 1)
    # As many units as `wanted`, or a multiple of it, so that the threads get equal shares.
    shares = select(held % wanted > 0, select(held < 2 * wanted, wanted, 1), 1)
    shares = minimum(as_index(shares), final.size)
    offsets: list[Dim] = [0]
    for cut, height in zip(cuts[:-1], heights, strict=False):
        assert cut.window is not None
        offsets.append(offsets[-1] + _aligned(height * cut.row * cut.window.dtype.itemsize))
    tallest = substituter({cut.count: height for cut, height in zip(cuts, heights, strict=True)})
    own_scratch = as_index(0)
    for stage in stages:
        own_scratch = maximum(own_scratch, tallest(as_index(stage.scratch)))

    def advance(b: Builder, cut: _Cut, user: _Cut, kept: tuple[Var, Var], overlap: Expr) -> None:
        """Move the window to what `user` needs next, and find which rows are new."""
        assert cut.window is not None
        have_origin, have_stop = kept
        first, stop = (
            b.let(clamp(e, 0, cut.size))
            for e in _needed(cut.needed, user.start, user.start + user.count)
        )
        if not overlap:
            b.define(cut.origin, first)
            b.define(cut.start, first)
            b.define(cut.count, select(user.count > 0, maximum(stop - first, 0), 0))
            return
        start = b.let(clamp(have_stop, first, stop))
        with b.when(user.count > 0):
            with b.when((start > first) & (first > have_origin)):
                source = cut.window.address_of((first - have_origin) * cut.row)
                b.call(
                    "memmove",
                    cut.window.address,
                    source,
                    (start - first) * cut.row * cut.window.dtype.itemsize,
                )
            b.assign(have_origin, first)
            b.assign(have_stop, stop)
        b.define(cut.origin, have_origin)
        b.define(cut.start, start)
        b.define(cut.count, select(user.count > 0, stop - start, 0))

    def emit(b: Builder, begin: Expr, end: Expr, scratch: Expr) -> None:
        b.define(step_symbol, step)
        for cut, offset in zip(cuts, offsets, strict=True):
            if cut.window is not None:
                assert isinstance(cut.window.address, Var)
                b.define(cut.window.address, scratch + offset)
        rest = b.let(scratch + offsets[-1], "rest")
        with b.loop(end, start=begin, name="unit") as unit:
            *position, share = unravel(unit, [*map(extent_of, pins), shares])
            for pin, value in zip(pins, position, strict=True):
                b.define(pin, value)
            first = b.let(final.size * share // shares, "first")
            count = b.let(final.size * (share + 1) // shares - first, "count")
            kept = [(b.variable(0, "have_origin"), b.variable(0, "have_stop")) for _ in cuts[:-1]]
            steps = b.let(ceil_div(count, step_symbol), "steps")
            with b.loop(steps, name="step") as number:
                b.define(final.start, first + count * number // steps)
                b.define(final.count, first + count * (number + 1) // steps - final.start)
                for i in reversed(range(len(kept))):
                    advance(b, cuts[i], cuts[i + 1], kept[i], overlaps[i])
                for stage in stages:
                    with b.block():
                        stage.emit(b, as_index(0), b.let_index(stage.units, "units"), rest)

    def total(figure: Callable[[Schedule], Dim]) -> Expr:
        pairs = zip(stages, cuts, strict=True)
        return held * sum(
            substitute(as_index(figure(s)), {cut.count: cut.size}) for s, cut in pairs
        )

    return Schedule(
        units=held * shares,
        cycles=total(lambda stage: stage.cycles),
        flops=total(lambda stage: stage.flops),
        note="\n".join(["chain of:", *[stage.note for stage in stages]]),
        emit=emit,
        scratch=offsets[-1] + own_scratch,
    )
