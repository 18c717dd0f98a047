"""Sequences, optionals and tensors of varying rank. Each is a view of ordinary tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from onnxite import symbolic as sym
from onnxite.dtypes import DType, int64
from onnxite.graph import Tensor, bind, compute, concat, require
from onnxite.ops.movement.reshaping import view
from onnxite.runtime.containers import DIMS, OFFSET, RANK, SIZE
from onnxite.symbolic import Dim, Expr, as_index

# For each rank that a tensor may have, its dimensions; None for one that varies.
Shapes: TypeAlias = Mapping[int, tuple["Dim | None", ...]]


@dataclass(frozen=True)
class Unranked:
    """The elements of `data` in the shape `shapes[rank]`, for a rank known only at run time."""

    data: Tensor
    rank: Expr
    shapes: Mapping[int, tuple[Dim, ...]]

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    def ranked(self, rank: int) -> Tensor:
        """Only for use where the rank is known to be that."""
        return view(self.data, [bind(dim) for dim in self.shapes[rank]])


Element: TypeAlias = Tensor | Unranked


def in_shapes(data: Tensor, rank: Expr, shapes: Mapping[int, tuple[Dim, ...]]) -> Element:
    """As `Unranked`, but a plain tensor if only one rank is possible."""
    x = Unranked(data, rank, shapes)
    return x.ranked(min(shapes)) if len(shapes) == 1 else x


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known at compile time."""

    dtype: DType
    items: tuple[Element, ...]

    @property
    def length(self) -> int:
        return len(self.items)


@dataclass(frozen=True)
class Packed:
    """A sequence as its elements end to end, and a table as `runtime.containers` describes it."""

    data: Tensor
    table: Tensor
    shapes: Shapes

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def length(self) -> Dim:
        return self.table.shape[0]

    def field(self, position: Dim, column: int) -> Expr:
        return as_index(self.table[position, column])

    def shape(self, position: Dim, rank: int) -> tuple[Dim, ...]:
        return tuple(
            self.field(position, DIMS + axis) if dim is None else dim
            for axis, dim in enumerate(self.shapes[rank])
        )

    def at(self, position: Dim) -> Element:
        """The position must be in range."""
        require(bool(self.shapes), "the sequence is empty")
        start = self.field(position, OFFSET)
        if len(self.shapes) == 1:
            dims = [bind(dim) for dim in self.shape(position, min(self.shapes))]
            return compute(dims, lambda *at: self.data[start + sym.ravel(at, dims)])
        data = compute([bind(self.field(position, SIZE))], lambda i: self.data[start + i])
        return self._unranked(position, data)

    def only(self) -> Unranked:
        """The element of a sequence of one."""
        return self._unranked(0, self.data)

    def _unranked(self, position: Dim, data: Tensor) -> Unranked:
        shapes = {rank: self.shape(position, rank) for rank in self.shapes}
        return Unranked(data, self.field(position, RANK), shapes)


@dataclass(frozen=True)
class Maybe:
    """An optional. Where it is absent, `value` is a stand-in."""

    present: Expr
    value: Element | Listed | Packed

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def get(self) -> Element | Listed | Packed:
        require(self.present, "the optional is empty")
        return self.value


Seq: TypeAlias = Listed | Packed
Value: TypeAlias = Element | Seq | Maybe


def merge_shapes(many: Iterable[Shapes]) -> Shapes:
    merged: dict[int, tuple[Dim | None, ...]] = {}
    for shapes in many:
        for rank, dims in shapes.items():
            pairs = zip(merged.get(rank, dims), dims, strict=True)
            merged[rank] = tuple(a if a == b else None for a, b in pairs)
    return dict(sorted(merged.items()))


def shapes_of(value: Element | Seq) -> Shapes:
    """Of a tensor, or of a sequence's elements."""
    if isinstance(value, Tensor):
        return {value.rank: value.shape}
    if isinstance(value, Listed):
        return merge_shapes(map(shapes_of, value.items))
    return {
        rank: tuple(None if isinstance(dim, Expr) and dim.reads else dim for dim in dims)
        for rank, dims in value.shapes.items()
    }


def _row(x: Element, offset: Dim, width: int) -> Sequence[Dim]:
    def padded(dims: Sequence[Dim]) -> list[Dim]:
        return [*dims, *[0] * (width - len(dims))]

    if isinstance(x, Tensor):
        return [offset, x.size, x.rank, *padded(x.shape)]
    dims = [as_index(0)] * width
    for rank, shape in x.shapes.items():
        holds = sym.equal(x.rank, rank)
        dims = [sym.select(holds, as_index(a), b) for a, b in zip(padded(shape), dims, strict=True)]
    return [offset, x.data.size, x.rank, *dims]


def pack(sequence: Seq, shapes: Shapes, offset: Dim = 0) -> Packed:
    """The sequence with a table as wide as `shapes` need, whose offsets start at `offset`."""
    width = DIMS + max(shapes, default=0)
    if isinstance(sequence, Packed):
        old = sequence.table

        def cell(i: Expr, j: Expr) -> Expr:
            return sym.branch(j < old.shape[1], old[i, j], 0) + sym.select(j <= OFFSET, offset, 0)

        kept = old.shape[1] == width and offset == 0
        return Packed(sequence.data, old if kept else compute([old.shape[0], width], cell), shapes)
    tensors = [x if isinstance(x, Tensor) else x.data for x in sequence.items]
    parts = [view(x, [x.size]) for x in tensors] or [zeros(sequence.dtype, [0])]
    offsets = accumulate((x.size for x in tensors), initial=offset)
    rows = [
        compute([1, width], lambda _, j, x=x, at=at: sym.pick(j, _row(x, at, width - DIMS)))
        for x, at in zip(sequence.items, offsets, strict=False)
    ]
    return Packed(concat(parts, 0), concat(rows or [zeros(int64, [0, width])], 0), shapes)


def zeros(dtype: DType, shape: Sequence[Dim]) -> Tensor:
    return compute(shape, lambda *_: sym.const(0, dtype))
