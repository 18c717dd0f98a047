"""The graph's values, and the expression that reads one of their elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from onnxite.dtypes import DType, as_dtype
from onnxite.errors import InputError, ShapeError
from onnxite.graph.deferred import Contents, Deferred
from onnxite.symbolic import (
    Dim,
    Expr,
    Shape,
    as_dim,
    as_index,
    cast,
    const,
    estimate,
    product,
    show,
    static,
)
from onnxite.symbolic.expr import intern, next_serial, serial_of

_T = TypeVar("_T")

# Arithmetic on tensors adds nodes to a graph, so it is the trace under way that does it.
ARITHMETIC: ContextVar[Callable[..., Tensor]] = ContextVar("arithmetic")


def of_this_trace(variable: ContextVar[_T]) -> _T:
    value = variable.get(None)
    if value is None:
        raise InputError(
            "operators build a graph, so call them in a function given to onnxite.trace"
        )
    return value


class Tensor:
    """A symbolic array: its type is known, and its contents perhaps only at run time.

    `x[i, j]` is one element, as a scalar expression. Arithmetic on tensors broadcasts.
    """

    __slots__ = ("__weakref__", "constant", "dtype", "known", "name", "serial", "shape")
    __array_ufunc__ = None
    __iter__ = None  # `__getitem__` would otherwise make it endlessly iterable

    def __init__(self, dtype: DType, shape: Sequence[Dim], name: str = "") -> None:
        self.dtype, self.name, self.serial = dtype, name, next_serial()
        self.shape: Shape = tuple(map(as_dim, shape))
        self.constant: Contents | None = None
        # The elements of a small tensor that depend on dimensions alone, in row-major order.
        self.known: tuple[Expr | None, ...] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def likely_size(self) -> int:
        """A guess, for cost formulas. No dimension counts as 0."""
        return math.prod(map(estimate, self.shape))

    @property
    def type(self) -> str:
        return f"{self.dtype}[{', '.join(map(show, self.shape))}]"

    def __repr__(self) -> str:
        return f"{self.name!r}: {self.type}" if self.name else self.type

    def __bool__(self) -> bool:
        raise ShapeError(f"Python cannot branch on the tensor {self}")

    def __getitem__(self, at: Dim | Sequence[Dim]) -> Expr:
        indices = at if isinstance(at, (tuple, list)) else (at,)
        if len(indices) != len(self.shape):
            raise ShapeError(f"{len(indices)} indices given for {self}")
        return read(self, [*map(as_index, indices)])

    def _apply(self, kind: str, *operands: Any) -> Tensor:
        return of_this_trace(ARITHMETIC)(kind, *operands)

    def __add__(self, other: Tensor | Expr | float) -> Tensor:
        return self._apply("add", self, other)

    def __sub__(self, other: Tensor | Expr | float) -> Tensor:
        return self._apply("sub", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return self._apply("sub", other, self)

    def __mul__(self, other: Tensor | Expr | float) -> Tensor:
        return self._apply("mul", self, other)

    def __truediv__(self, other: Tensor | Expr | float) -> Tensor:
        return self._apply("div", self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return self._apply("div", other, self)

    def __neg__(self) -> Tensor:
        return self._apply("neg", self)

    __radd__, __rmul__ = __add__, __mul__


class Unrounded(Tensor):
    """A computed float16 or bfloat16 tensor, whose elements are those of the float32 `wide`.

    Only operators see one: the graph holds `wide`.
    """

    __slots__ = ("wide",)

    def __init__(self, wide: Tensor, dtype: DType) -> None:
        super().__init__(dtype, wide.shape)
        self.wide = wide

    def __getitem__(self, at: Dim | Sequence[Dim]) -> Expr:
        return cast(self.wide[at], self.dtype)


def as_declared(x: Tensor, dtype: DType) -> Tensor:
    """`x` as operators see it: float32 may stand for a half-precision `dtype`."""
    return x if x.dtype is dtype else Unrounded(x, dtype)


class Read(Expr):
    __slots__ = ("tensor",)
    always_reads = True

    def __init__(self, tensor: Tensor, at: tuple[Expr, ...]) -> None:
        Expr.__init__(self, tensor.dtype, at)
        self.tensor = tensor

    def rebuild(self, args: Sequence[Expr]) -> Expr:
        return read(self.tensor, args)

    def traits(self) -> tuple[Any, ...]:
        return (self.tensor,)

    def describe(self, args: Sequence[str]) -> str:
        return f"{self.tensor.name or '%'}[{', '.join(args)}]"


def read(tensor: Tensor, at: Sequence[Expr]) -> Expr:
    """An element, which folds if its value is known. A read out of bounds is never evaluated."""
    if 0 in tensor.shape:
        return const(0, tensor.dtype)
    assert len(at) == len(tensor.shape)
    if 1 in tensor.shape:
        at = [as_index(0) if n == 1 else i for i, n in zip(at, tensor.shape, strict=True)]
    if tensor.constant is not None or tensor.known is not None:
        position = static(at)
        if position is not None and (shape := static(tensor.shape)) is not None:
            if not all(0 <= i < n for i, n in zip(position, shape, strict=True)):
                return const(0, tensor.dtype)
            if tensor.constant is not None:
                value = tensor.constant[tuple(position)]
                if value == value:  # a NaN stays in memory, where it keeps its bits
                    return const(value, tensor.dtype)
            flat = int(np.ravel_multi_index(position, shape)) if shape else 0
            if tensor.known and (known := tensor.known[flat]) is not None:
                return known
    return intern(Read, (tensor.serial, *map(serial_of, at)), tensor, tuple(at))


def stored(array: Any, dtype: DType | None = None, name: str = "") -> Tensor:
    """A constant that holds `array` as native code sees it."""
    dtype = dtype or as_dtype(array.dtype)
    tensor = Tensor(dtype, np.shape(array), name)
    is_ready = isinstance(array, Deferred) and array.dtype == dtype.storage
    tensor.constant = array if is_ready else np.asarray(array, dtype.storage)
    return tensor
