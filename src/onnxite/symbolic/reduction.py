"""A sum, product, minimum or maximum over axes, as an expression."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

from onnxite.dtypes import DType
from onnxite.symbolic.expr import Binder, Dim, Expr, Scalar, Var, extent_of, intern
from onnxite.symbolic.rewrite import substitute
from onnxite.symbolic.scalar import as_expr, as_index, cast, const
from onnxite.symbolic.shapes import axis

Combiner: TypeAlias = Literal["add", "mul", "min", "max"]


class Reduce(Binder):
    """`body` combined over `axes` in any order. An extent below 1 leaves the identity."""

    __slots__ = ("combiner",)
    always_reads = True

    def __init__(self, combiner: Combiner, body: Expr, axes: tuple[Var, ...]) -> None:
        super().__init__(body, axes)
        self.combiner = combiner

    def axes_apart_from(self, free: Iterable[Var], extents: Sequence[Expr]) -> list[Var]:
        return [*map(axis, _names(free), extents)]

    def rebind(self, body: Expr, axes: Sequence[Var]) -> Expr:
        return reduce_over(self.combiner, body, axes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.combiner, self.body, self.axes)

    def traits(self) -> tuple[Any, ...]:
        return self.combiner, self.axes

    def describe(self, args: Sequence[str]) -> str:
        name = {"add": "sum", "mul": "prod"}.get(self.combiner, self.combiner)
        ranges = ", ".join(f"{v} < {n}" for v, n in zip(self.axes, args[1:], strict=True))
        return f"{name}({args[0]} for {ranges})"


def identity(combiner: Combiner, dtype: DType) -> Expr:
    return const({"add": 0, "mul": 1, "min": dtype.highest, "max": dtype.lowest}[combiner], dtype)


def _names(free: Iterable[Var]) -> Iterator[str]:
    taken = {v.name for v in free}
    return itertools.filterfalse(taken.__contains__, map("k{}".format, itertools.count()))


def reduce_over(combiner: Combiner, body: Expr, axes: Sequence[Var]) -> Expr:
    """Bind `axes` in `body`, under standard names so that equal reductions are one node."""
    if any(extent_of(v).hi <= 0 for v in axes):
        return identity(combiner, body.dtype)
    names = _names(body.free.difference(axes))
    renamed = {v: as_index(0) if v.extent == 1 else axis(next(names), extent_of(v)) for v in axes}
    body = substitute(body, renamed)
    kept = tuple(v for v in renamed.values() if isinstance(v, Var))
    if not kept:
        return body
    return _interned(combiner, body, kept)


def _interned(combiner: Combiner, body: Expr, axes: tuple[Var, ...]) -> Reduce:
    return intern(Reduce, (combiner, body.serial, *[v.serial for v in axes]), combiner, body, axes)


def reduce(combiner: Combiner, extents: Sequence[Dim], element: Callable[..., Scalar]) -> Expr:
    """Combine `element(*k)` over all `k` below `extents`. Narrow types accumulate widened."""
    axes = [Var("k", extent=as_index(extent)) for extent in extents]
    body = as_expr(element(*axes))
    return cast(reduce_over(combiner, cast(body, body.dtype.wide), axes), body.dtype)
