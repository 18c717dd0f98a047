"""Reading operands that may be attributes, constants, or known only at run time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from onnxite import symbolic as sym
from onnxite.dtypes import DType, float64, int64, uint64
from onnxite.errors import ShapeError, UnsupportedError
from onnxite.graph import Tensor, compute, cond, elementwise, require
from onnxite.ops.support.limits import MAX_LIST, limit_cases
from onnxite.ops.support.sizes import exact_index
from onnxite.symbolic import MAX_SIZE, Dim, Expr, Scalar, as_dim, as_expr, as_index, static, unravel

Integers: TypeAlias = "Tensor | Sequence[Dim]"
Number: TypeAlias = "Tensor | Scalar"
F = TypeVar("F", bound=Callable[..., Any])


class UnknownLengthError(ShapeError):
    """The importer answers this by tracing the operator once for each likely length of the
    operand's last axis.
    """

    def __init__(self, message: str, operand: Tensor | None = None) -> None:
        super().__init__(message)
        self.operand = operand


def elements(x: Tensor, most: int = MAX_LIST) -> list[Expr]:
    """The elements of a tensor whose size is static, in row-major order."""
    size = x.size
    if not isinstance(size, int):
        raise UnknownLengthError(
            f"the length of {x} must be known at compile time", x if x.rank == 1 else None
        )
    if size > most:
        raise UnsupportedError(f"{x} is too long for a list of sizes or axes; the limit is {most}")
    return [x[unravel(i, x.shape)] for i in range(size)]


def integers(values: Integers, most: int = MAX_LIST) -> list[Dim]:
    """Plain ints where known. Others are the user's: check them before they size or index."""
    given = map(as_index, elements(values, most) if isinstance(values, Tensor) else values)
    return [as_dim(v if (exact := exact_index(v)) is None else exact) for v in given]


def scalar(value: Number, dtype: DType | None = None) -> Expr:
    """A number, or the one element of a tensor of any rank."""
    if not isinstance(value, Tensor):
        return as_expr(value, dtype)
    require(sym.equal(value.size, 1), "expected a single value", value)
    element = value[[0] * value.rank]
    return element if dtype is None else sym.cast(element, dtype)


def vector(values: Sequence[Scalar]) -> Tensor:
    """A 1-D tensor of scalars."""
    return compute([len(values)], lambda i: sym.pick(i, values) if values else i)


def truncated_index(value: Expr) -> Expr:
    """Any number as an index. Floats lose their fraction; NaN and huge values exceed every size."""
    if value.dtype.is_float or value.dtype is uint64:
        wide = sym.cast(value, float64)
        value = sym.cast(sym.select(abs(wide) <= MAX_SIZE, wide, 2.0 * MAX_SIZE), int64)
    return as_index(value)


def normalize_axis(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def wrap_index(index: Dim, size: Dim) -> Expr:
    """A position counted from the front, where a negative one counts from the end."""
    position = as_index(index)
    return as_index(sym.select(position < 0, position + size, position))


def require_all(x: Tensor, test: Callable[[Expr], Scalar], message: str, *about: Any) -> None:
    """Require something of every element."""
    holds = compute((), lambda: sym.reduce("min", x.shape, lambda *at: test(x[at])))
    require(holds[()], message, x, *about)


def require_shape(x: Tensor | None, name: str, *shape: Dim) -> None:
    """Require that an operand, if it is given, has exactly this shape."""
    if x is not None:
        fits = x.rank == len(shape) and sym.all_of(map(sym.equal, x.shape, shape))
        require(fits, f"{name} has the wrong shape", x, "instead of", *shape)


def with_axes(axes: Integers, rank: int, build: Callable[[list[int]], Tensor]) -> Tensor:
    """`build(axes)` with distinct, non-negative, static, sorted axes.

    Axes that arrive at run time choose among branches, one for each possibility.
    """
    given = integers(axes)
    require(len(given) <= rank, f"{len(given)} axes are too many for rank {rank}")
    if (known := static(given)) is not None:
        chosen = [normalize_axis(axis, rank) for axis in known]
        require(len(set(chosen)) == len(chosen), f"the axes {known} repeat")
        return build(sorted(chosen))
    limit_cases(math.comb(rank, len(given)), "possible sets of axes")
    wrapped = [wrap_index(axis, rank) for axis in given]
    options = [list(option) for option in itertools.combinations(range(rank), len(given))]

    def matches(option: list[int]) -> Expr:
        return sym.all_of(sym.any_of(sym.equal(w, axis) for w in wrapped) for axis in option)

    def among(some: list[list[int]]) -> list[Tensor]:
        if len(some) == 1:
            return [build(some[0])]
        first, rest = some[: len(some) // 2], some[len(some) // 2 :]
        return cond(sym.any_of(map(matches, first)), lambda: among(first), lambda: among(rest))

    valid = sym.any_of(map(matches, options))
    require(valid, f"the axes repeat or are out of range for rank {rank}", *given)
    return among(options)[0]


def converted(x: Tensor, dtype: DType) -> Tensor:
    return elementwise(lambda value: sym.cast(value, dtype), x)


def widened(operator: F) -> F:
    """Compute in float32 where the inputs are narrower floats. The results go by their type."""

    def widen(x: Any) -> Any:
        is_float = isinstance(x, Tensor) and x.dtype.is_float
        return converted(x, x.dtype.wide) if is_float and x.dtype.is_narrow else x

    @functools.wraps(operator)
    def in_float32(*inputs: Any, **named: Any) -> Any:
        result = operator(*map(widen, inputs), **{k: widen(x) for k, x in named.items()})
        first = next((x for x in (*inputs, *named.values()) if isinstance(x, Tensor)), None)
        if first is None or not (first.dtype.is_float and first.dtype.is_narrow):
            return result
        dtype = first.dtype

        def narrowed(y: Tensor | None) -> Tensor | None:
            return converted(y, dtype) if y is not None and y.dtype is dtype.wide else y

        return tuple(map(narrowed, result)) if isinstance(result, tuple) else narrowed(result)

    return in_float32  # type: ignore[return-value]
