"""Operators that overwrite or accumulate into chosen elements of a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from onnxite import symbolic as sym
from onnxite.dtypes import float64, int64, uint64
from onnxite.graph import Tensor, Writable, compute, elementwise, handwritten, require, same
from onnxite.loops import Builder
from onnxite.ops.movement.indexing import element_picker, tuple_picker
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.axes import replaced
from onnxite.ops.support.operands import converted, normalize_axis, require_all, require_shape
from onnxite.symbolic import Expr, as_index, product, unravel

_REDUCTIONS = ("none", "add", "mul", "min", "max", "mean")
# So few updates to so few elements become a formula, which folds and fuses.
_FEW_UPDATES, _FEW_ELEMENTS = 8, 1024


def _scatter(
    x: Tensor,
    updates: Tensor,
    destination: Callable[[Sequence[Expr]], Sequence[Expr]],
    reduction: str,
    *,
    apart: int = 0,
    in_rows: bool,
) -> Tensor:
    """Combine each `updates[at]` into `x[destination(at)]`, in row-major order. Updates that
    differ on the first `apart` axes never meet; nor, `in_rows`, those that differ on the last.
    """
    require(reduction in _REDUCTIONS, f"reduction {reduction!r} is unknown")
    require(x.dtype is updates.dtype, "the types differ", x, updates)

    def combined(start: Tensor, term: Callable[[Sequence[Expr]], Expr], how: str) -> Tensor:
        def write(b: Builder, task: Expr, out: Writable) -> None:
            at = [b.let(i) for i in unravel(task, updates.shape[:apart])]
            with ExitStack() as loops:
                for axis in range(apart, updates.rank):
                    loop = b.each if in_rows and axis == updates.rank - 1 else b.loop
                    at.append(loops.enter_context(loop(updates.shape[axis])))
                place = [b.let(i) for i in destination(at)]
                out[place] = term(at) if how == "none" else sym.apply(how, out[place], term(at))

        tasks, work = product(updates.shape[:apart]), 8 * product(updates.shape[apart:])
        return handwritten(write, [start], tasks=tasks, work=work, only_overwrites=how == "none")[0]

    def total(part: Callable[[Expr, Sequence[Expr]], Expr], how: str = "add") -> Tensor:
        """The combination of `part(value, its place in x)` over x and its updates."""
        start = compute(x.shape, lambda *at: part(x[at], at))
        return combined(start, lambda at: part(updates[at], destination(at)), how)

    if reduction == "none":
        return combined(x, updates.__getitem__, reduction)
    if reduction != "mean":
        return converted(total(lambda v, _: sym.cast(v, x.dtype.wide), reduction), x.dtype)
    wide = float64 if x.dtype.is_float else uint64 if x.dtype is uint64 else int64
    counts = total(lambda *_: sym.const(1, wide))
    if x.dtype.is_float:
        return converted(total(lambda v, _: sym.cast(v, wide)) / counts, x.dtype)
    # Quotients and remainders are summed apart, so that no sum overflows.
    quotients = total(lambda v, at: sym.cast(v, wide) // counts[at])
    remainders = total(lambda v, at: sym.cast(v, wide) % counts[at])
    return elementwise(lambda q, r, n: sym.cast(q + r // n, x.dtype), quotients, remainders, counts)


@onnx_op("Scatter", since=9)
@onnx_op("ScatterElements", since=11)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    """Open in the spec: of several updates to one element with no reduction, the last wins."""
    axis = normalize_axis(axis, x.rank)
    require_shape(updates, "updates", *indices.shape)
    picked = element_picker(x, indices, axis)
    return _scatter(x, updates, picked, reduction, apart=axis, in_rows=axis < x.rank - 1)


@onnx_op("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    """Open in the spec: of several updates to one element with no reduction, the last wins."""
    depth, picked = tuple_picker(x, indices, implied=x.rank + indices.rank - 1 - updates.rank)
    tuples, count = indices.shape[:-1], product(indices.shape[:-1])
    require_shape(updates, "updates", *tuples, *x.shape[depth:])
    is_small = x.constant is not None or (isinstance(x.size, int) and x.size <= _FEW_ELEMENTS)
    if reduction != "none" or not (is_small and isinstance(count, int) and count <= _FEW_UPDATES):
        destination = lambda at: [*picked(at[: len(tuples)]), *at[len(tuples) :]]
        return _scatter(x, updates, destination, reduction, in_rows=depth < x.rank)
    require(x.dtype is updates.dtype, "the types differ", x, updates)

    def element(*at: Expr) -> Expr:
        value = x[at]
        for place in (unravel(i, tuples) for i in range(count)):
            is_hit = sym.all_of(map(sym.equal, picked(place), at))
            value = sym.select(is_hit, updates[*place, *at[depth:]], value)
        return value

    return compute(x.shape, element)


@onnx_op("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = normalize_axis(axis, cache.rank)
    require(axis > 0, "the axis cannot be the batch axis")
    require(mode in ("linear", "circular"), f"mode {mode!r} is unknown")
    require(update.rank == cache.rank, "the ranks differ", cache, update)
    capacity, length = cache.shape[axis], update.shape[axis]
    require_shape(update, "update", *replaced(cache.shape, axis, length))
    require(as_index(length) <= capacity, "the update is longer than the cache", cache, update)
    if write_indices is not None:
        require(write_indices.rank == 1, "expected one index per sample", write_indices)
        same(write_indices.size, cache.shape[0], "the batch sizes differ", cache, write_indices)
        if mode == "linear":
            fits = lambda i: sym.within(as_index(i), capacity - length + 1)
            require_all(write_indices, fits, "the update does not fit in the cache", cache, update)

    def element(*at: Expr) -> Expr:
        start = as_index(0 if write_indices is None else write_indices[at[0]])
        step = (at[axis] - start % capacity) % capacity if mode == "circular" else at[axis] - start
        return sym.branch(sym.within(step, length), update[replaced(at, axis, step)], cache[at])

    return compute(cache.shape, element)
