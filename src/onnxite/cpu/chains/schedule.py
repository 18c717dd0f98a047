"""The schedule of a `Chain`: each stage, cut down to a few rows, runs by its own schedule.

A stage's rows live in a window in scratch memory. When the window moves on, the rows that the next
step still needs are kept, so only the start of a thread's share is ever computed twice.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from onnxite.cpu.chains.nodes import FIRST, LAST
from onnxite.cpu.description import Cpu
from onnxite.cpu.schedule import Formula, Schedule, TaskBuilder
from onnxite.loops import Buffer, Builder
from onnxite.runtime.abi import ALIGNMENT
from onnxite.symbolic import (
    Dim,
    Expr,
    Var,
    as_index,
    ceil_div,
    clamp,
    extent_of,
    maximum,
    minimum,
    product,
    select,
    substitute,
    substituter,
    unravel,
)


def needed_rows(needed: tuple[Expr, Expr], start: Dim, stop: Dim) -> tuple[Expr, Expr]:
    """Of a stage, for the next one's rows `start:stop`."""
    at = substituter({FIRST: as_index(start), LAST: as_index(stop - 1)})
    return at(needed[0]), at(needed[1]) + 1


@dataclass(frozen=True)
class Cut:
    """One stage computes the rows `start:start + count` of its `size`."""

    size: Expr
    needed: tuple[Expr, Expr]
    start: Var
    count: Var
    origin: Var  # the first row in its window
    row: Expr  # elements
    window: Buffer | None  # the last stage has none

    @property
    def overlaps(self) -> Expr:
        """Whether one step needs rows of the step before."""
        first, stop = needed_rows(self.needed, 0, 0)
        return stop - first > 0


def _advance(b: Builder, cut: Cut, user: Cut, have_origin: Var, have_stop: Var) -> None:
    """Move the window to what `user` needs next, and find which rows are new."""
    assert cut.window is not None
    wanted = needed_rows(cut.needed, user.start, user.start + user.count)
    first, stop = (b.let(clamp(edge, 0, cut.size)) for edge in wanted)
    if not cut.overlaps:
        b.define(cut.origin, first)
        b.define(cut.start, first)
        b.define(cut.count, select(user.count > 0, maximum(stop - first, 0), 0))
        return
    start = b.let(clamp(have_stop, first, stop))
    with b.when(user.count > 0):
        with b.when((start > first) & (first > have_origin)):
            source = cut.window.address_of((first - have_origin) * cut.row)
            size = (start - first) * cut.row * cut.window.dtype.itemsize
            b.call("memmove", cut.window.address, source, size)
        b.assign(have_origin, first)
        b.assign(have_stop, stop)
    b.define(cut.origin, have_origin)
    b.define(cut.start, start)
    b.define(cut.count, select(user.count > 0, stop - start, 0))


@dataclass(frozen=True)
class ChainFormula:
    """A unit is one position of the `pins`, and a share of the last stage's rows."""

    stages: tuple[Formula, ...]
    cuts: tuple[Cut, ...]
    pins: tuple[Var, ...]
    step: Var  # stands for the last of `heights`
    heights: tuple[Expr, ...]  # each stage's most rows in a step

    def schedule(self, cpu: Cpu, threads: Dim) -> Schedule:
        stages = [stage.schedule(cpu, 1) for stage in self.stages]
        held = product(map(extent_of, self.pins))
        tallest = substituter({c.count: h for c, h in zip(self.cuts, self.heights, strict=True)})
        own_scratch = as_index(0)
        for stage in stages:
            own_scratch = maximum(own_scratch, tallest(as_index(stage.scratch)))

        def total(figure: Callable[[Schedule], Dim]) -> Dim:
            pairs = zip(stages, self.cuts, strict=True)
            return sum(substitute(as_index(figure(s)), {c.count: c.size}) for s, c in pairs)

        cycles = total(lambda stage: stage.cycles)
        shares = self._shares(cpu, as_index(threads), cycles)
        return Schedule(
            units=held * shares,
            cycles=held * cycles,
            flops=held * total(lambda stage: stage.flops),
            note="\n".join(["chain of:", *[stage.note for stage in stages]]),
            emit=partial(self._emit, stages, shares),
            scratch=self._offsets()[-1] + own_scratch,
        )

    def _shares(self, cpu: Cpu, threads: Expr, cycles: Dim) -> Expr:
        """So many that the units are a multiple of the threads, which then get equal parts.
        `cycles` is the work at one position of the pins.
        """
        held, wanted = as_index(product(map(extent_of, self.pins))), threads
        if not any(cut.overlaps for cut in self.cuts):
            wanted = select(threads > 1, threads * cpu.costs.chains.shares_per_thread, 1)
        is_few = held < cpu.costs.chains.even_rounds * wanted
        shares = select(held % wanted > 0, select(is_few, wanted, 1), 1)
        shares = as_index(shares) * (cycles // cpu.costs.chains.longest_unit + 1)
        return minimum(shares, self.cuts[-1].size)

    def _offsets(self) -> list[Dim]:
        """In scratch memory: of each window, and of what the stages use for themselves."""
        offsets: list[Dim] = [0]
        for cut, height in zip(self.cuts, self.heights, strict=True):
            if cut.window is not None:
                size = height * cut.row * cut.window.dtype.itemsize
                offsets.append(offsets[-1] + ceil_div(size, ALIGNMENT) * ALIGNMENT)
        return offsets

    def _emit(
        self,
        stages: Sequence[Schedule],
        shares: Expr,
        b: TaskBuilder,
        begin: Expr,
        end: Expr,
        scratch: Expr,
    ) -> None:
        b.define(self.step, self.heights[-1])
        offsets, size = self._offsets(), self.cuts[-1].size
        for cut, offset in zip(self.cuts, offsets, strict=True):
            if cut.window is not None:
                assert isinstance(cut.window.address, Var)
                b.define(cut.window.address, scratch + offset)
        rest = b.let(scratch + offsets[-1], "rest")
        with b.loop(end, start=begin, name="unit") as unit:
            *position, share = unravel(unit, [*map(extent_of, self.pins), shares])
            for pin, value in zip(self.pins, position, strict=True):
                b.define(pin, value)
            first = b.let(size * share // shares, "first")
            count = b.let(size * (share + 1) // shares - first, "count")
            self._steps(b, stages, first, count, rest)

    def _steps(
        self, b: TaskBuilder, stages: Sequence[Schedule], first: Expr, count: Expr, scratch: Expr
    ) -> None:
        """The last stage's rows from `first` on, in even steps."""
        cuts, last = self.cuts, self.cuts[-1]
        kept = [(b.variable(0, "have_origin"), b.variable(0, "have_stop")) for _ in cuts[:-1]]
        steps = b.let(ceil_div(count, self.step), "steps")
        with b.loop(steps, name="step") as number:
            b.define(last.start, first + count * number // steps)
            b.define(last.count, first + count * (number + 1) // steps - last.start)
            for i in reversed(range(len(kept))):
                _advance(b, cuts[i], cuts[i + 1], *kept[i])
            for stage in stages:
                with b.block():
                    stage.emit(b, as_index(0), b.let_index(stage.units, "units"), scratch)
