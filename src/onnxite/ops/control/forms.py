"""How a value crosses the edge of a branch, a loop or the model: as a list of plain tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxite import symbolic as sym
from onnxite.dtypes import DType, bool_, int64
from onnxite.errors import ShapeError
from onnxite.graph import Tensor, compute
from onnxite.ops.control.containers import (
    Listed,
    Maybe,
    Packed,
    Shapes,
    Value,
    merge_shapes,
    pack,
    shapes_of,
    zeros,
)
from onnxite.runtime.containers import DIMS, MAX_UNDECLARED_RANK
from onnxite.symbolic import Dim, Expr

ANY_SHAPE: Shapes = {rank: (None,) * rank for rank in range(MAX_UNDECLARED_RANK + 1)}


@dataclass(frozen=True)
class Form:
    """All that is known at compile time of a value that may come from several places."""

    dtype: DType
    shapes: Shapes
    sequence: bool = False
    items: tuple[tuple[Dim | None, ...], ...] | None = None  # of a sequence that stays a list
    optional: bool = False
    absent: bool = False  # always, so that the rest says nothing

    @property
    def is_packed(self) -> bool:
        return self.items is None if self.sequence else len(self.shapes) > 1

    @property
    def ports(self) -> list[tuple[DType, tuple[Dim | None, ...]]]:
        """The type and shape of each plain tensor."""
        flag = [(bool_, ())] if self.optional else []
        if not self.is_packed:
            shapes = self.shapes.values() if self.items is None else self.items
            return [*flag, *[(self.dtype, shape) for shape in shapes]]
        rows = None if self.sequence else 1
        return [*flag, (self.dtype, (None,)), (int64, (rows, DIMS + max(self.shapes, default=0)))]

    def agrees(self, other: Form) -> bool:
        """Whether `rebuild` does the same for both."""

        def key(form: Form) -> object:
            layout = form.shapes if form.is_packed else [len(shape) for _, shape in form.ports]
            return form.sequence, form.optional, form.absent, layout

        return key(self) == key(other)

    def flatten(self, value: Value) -> list[Tensor]:
        present, inner = (value.present, value.value) if isinstance(value, Maybe) else (True, value)
        if present is sym.FALSE:
            return self.blank()
        flag = [compute((), lambda: present)] if self.optional else []
        sequence = inner if isinstance(inner, Listed | Packed) else Listed(inner.dtype, (inner,))
        if self.is_packed:
            packed = pack(sequence, self.shapes)
            return [*flag, packed.data, packed.table]
        assert isinstance(sequence, Listed)
        return [*flag, *[x for x in sequence.items if isinstance(x, Tensor)]]

    def blank(self) -> list[Tensor]:
        """What stands in for an absent value."""
        return [zeros(t, [0 if dim is None else dim for dim in shape]) for t, shape in self.ports]

    def rebuild(self, tensors: Iterator[Tensor]) -> Value:
        present = next(tensors)[()] if self.optional else sym.TRUE
        value: Value
        if self.is_packed:
            packed = Packed(next(tensors), next(tensors), self.shapes)
            value = packed if self.sequence else packed.only()
        elif self.items is not None:
            value = Listed(self.dtype, tuple(next(tensors) for _ in self.items))
        else:
            value = next(tensors)
        return Maybe(sym.FALSE if self.absent else present, value) if self.optional else value


def form_of(value: Value, since: int | None = None) -> Form:
    """Symbols made after the serial number `since` are out of scope, and so are forgotten."""
    if isinstance(value, Maybe):
        return replace(
            form_of(value.value, since), optional=True, absent=value.present is sym.FALSE
        )

    def is_hidden(dim: Expr) -> bool:
        return since is not None and any(v.serial > since for v in dim.free)

    def visible(dims: Sequence[Dim | None]) -> tuple[Dim | None, ...]:
        return tuple(None if isinstance(dim, Expr) and is_hidden(dim) else dim for dim in dims)

    items = None
    if isinstance(value, Listed) and all(isinstance(x, Tensor) for x in value.items):
        items = tuple(visible(x.shape) for x in value.items if isinstance(x, Tensor))
    shapes = {rank: visible(dims) for rank, dims in shapes_of(value).items()}
    return Form(value.dtype, shapes, isinstance(value, Listed | Packed), items)


def unify(a: Form, b: Form) -> Form:
    """The form that holds the values of both."""
    if a.absent or b.absent:
        return replace(b if a.absent else a, optional=True)
    if a.dtype is not b.dtype or a.sequence != b.sequence:
        one, other = (f"a {'sequence' if f.sequence else 'tensor'} of {f.dtype}" for f in (a, b))
        raise ShapeError(f"a result is {one} on one path, and {other} on another")
    items = None
    if a.items is not None and b.items is not None and [*map(len, a.items)] == [*map(len, b.items)]:
        pairs = zip(a.items, b.items, strict=True)
        items = tuple(merge_shapes([{0: x}, {0: y}])[0] for x, y in pairs)
    shapes = merge_shapes([a.shapes, b.shapes])
    return Form(a.dtype, shapes, a.sequence, items, a.optional or b.optional)


def flatten_all(forms: Sequence[Form], values: Sequence[Value]) -> list[Tensor]:
    return [x for form, value in zip(forms, values, strict=True) for x in form.flatten(value)]


def rebuild_all(forms: Sequence[Form], tensors: Sequence[Tensor]) -> list[Value]:
    rest = iter(tensors)
    return [form.rebuild(rest) for form in forms]
