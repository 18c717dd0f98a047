"""The transforms of a patch of inputs and of its sums, as routines."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnxite.cpu.description import Cpu
from onnxite.dtypes import float32
from onnxite.loops import Buffer, Builder, Function, across, lane, load
from onnxite.lowering.records import define, field
from onnxite.symbolic import (
    TRUE,
    Expr,
    Var,
    all_of,
    apply,
    ceil_div,
    fold,
)

Transform = Callable[[Sequence[Expr]], list[Expr]]

_FLOAT = float32.itemsize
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
        self._whole, self._totals = self._start(), {core: self._start() for core in self._cores}
        self._unweighted: dict[tuple[int, int] | None, Expr] = {}  # None is the rim

    def _start(self) -> Var:
        return self._b.variable(_LEAST_ENERGY, "energy", self._lanes)

    def add(self, point: int, value: Expr) -> None:
        y, x = divmod(point, self._size)
        core = ((y - 1) // self._side, (x - 1) // self._side)
        part = core if core in self._cores else None
        before = self._unweighted.get(part, _LEAST_ENERGY)
        self._unweighted[part] = self._b.let(apply("fma", value, value, before))

    def add_vector(self, in_patch: Expr, in_core: Expr) -> None:
        """Once all pixels of a vector of channels are in, with the importance of those."""
        everything = fold("add", [*self._unweighted.values()])
        self._b.assign(self._whole, apply("fma", everything, in_patch, self._whole))
        for core, total in self._totals.items():
            self._b.assign(total, apply("fma", self._unweighted[core], in_core, total))
        self._unweighted.clear()

    def are_even(self, tall: Expr, wide: Expr) -> Expr:
        """For a block with so many rows and columns of outputs. NaN and infinity are not even."""
        sums = {part: self._b.let(across("add", total)) for part, total in self._totals.items()}
        whole = self._b.let(across("add", self._whole))
        return all_of(
            (whole < sums[y, x] * _WIDEST_RANGE)
            | (y * self._side >= tall)
            | (x * self._side >= wide)
            for y, x in self._cores
        )


@dataclass(frozen=True)
class InputTransform:
    block: int
    is_ragged: bool  # whether the channels end inside a vector

    @property
    def name(self) -> str:
        return f"winograd{self.block}_in{'_ragged' * self.is_ragged}"

    def function(self, cpu: Cpu) -> Function:
        size, lanes = self.block + 2, cpu.lanes()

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
            """Returns whether the patch would spoil its block. Meanwhile it prefetches the new
            pixels of the patch that is `ahead` bytes on.
            """
            energies = _Energies(b, size, lanes)
            with b.loop(ceil_div(depth, lanes)) as vector:
                at = vector * lanes + lane(lanes)
                mask = at < depth if self.is_ragged else TRUE
                cursor = b.variable(0, "cursor")
                b.assign(cursor, out + vector * lanes * _FLOAT)

                def sources(point: int) -> Expr:
                    pixel = Buffer(b.let(field(patch, point)), float32)
                    if min(divmod(point, size)) >= 2:
                        b.call("prefetch", pixel.address_of(vector * lanes) + ahead)
                    value = b.let(load(pixel, at, mask))
                    energies.add(point, value)
                    if point == size * size - 1:
                        rows = Buffer(importance, float32)
                        energies.add_vector(*(b.let(load(rows, at + i, mask)) for i in (0, depth)))
                    return value

                for value in _both_ways(b, _forward, size, sources):
                    b.store(Buffer(b.let(cursor), float32), lane(lanes), value)
                    b.assign(cursor, cursor + point_stride)
            b.return_if(~energies.are_even(tall, wide), 1)

        return define(write, self.name)


@dataclass(frozen=True)
class OutputTransform:
    block: int
    panel: int

    @property
    def name(self) -> str:
        return f"winograd{self.block}_out{self.panel}"

    def function(self, cpu: Cpu) -> Function:
        size, lanes = self.block + 2, cpu.lanes()

        def write(b: Builder, sums: Expr, point_stride: Expr, vectors: Expr, out: Expr) -> None:
            with b.loop(vectors) as vector:
                at = vector * lanes + lane(lanes)
                element = lambda point: Buffer(b.let(sums + point * point_stride), float32)[at]
                for position, value in enumerate(_both_ways(b, _backward, size, element)):
                    b.store(Buffer(out, float32), position * self.panel + at, value)

        return define(write, self.name)
