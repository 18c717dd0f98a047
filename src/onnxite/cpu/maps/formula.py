"""Any `Compute`, over flat memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter

from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.nests import Nest, normalize
from onnxite.cpu.maps.pointwise import plan_of, pointwise
from onnxite.cpu.maps.transposing import transposing
from onnxite.cpu.schedule import Schedule, TaskBuilder, either
from onnxite.loops import Load
from onnxite.symbolic import (
    Dim,
    Expr,
    Reduce,
    Var,
    any_of,
    as_index,
    axis,
    estimate,
    extent_of,
    find,
    is_doubtful,
    substitute,
    substituter,
    symbol,
)


@dataclass(frozen=True)
class MapFormula:
    axes: tuple[Expr, ...]
    destination: Load
    body: Expr

    def schedule(self, cpu: Cpu, threads: Dim) -> Schedule:
        """Where a size that is guessed to be 1 decides the schedule, the run chooses by it."""
        nest = normalize(self.axes, self.destination, self.body, cpu)
        guessed, guess = _best(nest, cpu)
        sizes = [extent_of(v) for v in nest.axes]
        sizes += [extent for total in find(Reduce, nest.body) for extent in total.args[1:]]
        sizes = [n for n in sizes if not n.reads and all(v.extent is None for v in n.free)]
        doubts = [n for n in sizes if estimate(n) < cpu.lanes() <= estimate(n, ample=True)]
        if not doubts:
            return guessed
        twins = {
            v: symbol(v.name) for n in doubts for v in sorted(n.free, key=_order) if is_doubtful(v)
        }
        ample, choice = _best(_renamed(nest, twins), cpu)
        if choice == guess:
            return guessed
        is_ample = any_of(n >= cpu.lanes() for n in doubts)
        return either(is_ample, _in_terms_of(ample, twins), guessed)


_order = attrgetter("order")


def _best(nest: Nest, cpu: Cpu) -> tuple[Schedule, object]:
    """And what tells one choice from another."""
    if turning := transposing(nest, cpu):
        return turning, "transposing"
    plan = plan_of(nest, cpu)
    return pointwise(plan, cpu), [(v is plan.vector, v in plan.unroll) for v in nest.axes]


def _renamed(nest: Nest, twins: Mapping[Var, Var]) -> Nest:
    axes = {v: axis(v.name, substitute(extent_of(v), twins)) for v in nest.axes}
    destination, body = map(substituter({**twins, **axes}), (nest.destination, nest.body))
    assert isinstance(destination, Load)
    return Nest(tuple(axes.values()), destination, body)


def _in_terms_of(schedule: Schedule, twins: Mapping[Var, Var]) -> Schedule:
    def emit(b: TaskBuilder, begin: Expr, end: Expr, scratch: Expr) -> None:
        for original, twin in twins.items():
            b.define(twin, original)
        schedule.emit(b, begin, end, scratch)

    back = substituter({twin: original for original, twin in twins.items()})
    units, cycles = (back(as_index(n)) for n in (schedule.units, schedule.cycles))
    return replace(schedule, units=units, cycles=cycles, emit=emit)
