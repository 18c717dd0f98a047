"""Operators that pick elements by position."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from onnxite import symbolic as sym
from onnxite.dtypes import int64
from onnxite.graph import (
    Tensor,
    Writable,
    assume,
    bind,
    compute,
    constant,
    handwritten,
    require,
    same,
)
from onnxite.graph.tracer import current
from onnxite.loops import Builder
from onnxite.ops.movement.reshaping import view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.axes import Axes, clamped_integer, replaced
from onnxite.ops.support.limits import MAX_LIST
from onnxite.ops.support.operands import (
    Integers,
    UnknownLengthError,
    integers,
    normalize_axis,
    require_all,
    wrap_index,
)
from onnxite.symbolic import MAX_SIZE, Dim, Expr, as_dim, as_index, unravel

Picker = Callable[[Sequence[Expr]], list[Expr]]

_MEANT_AS_ENDLESS = 10**9  # exporters write "to the end" as this, 2**31 - 1 or 2**63 - 1


def _from_front(bound: Expr, size: Dim) -> Expr:
    """A slice's bound as a position. One such as `2 * n - 1` or `-n` changes sign only where an
    input is empty, and ruling that out keeps the result's size a plain polynomial.
    """
    if sym.follows_from_shapes(bound) and not isinstance(bound < 0, sym.Const):
        for symbol in sorted(bound.free, key=lambda v: v.serial):
            negative = sym.substitute(bound, {symbol: symbol + 1}) < 0
            if isinstance(negative, sym.Const):
                assume(sym.equal(bound < 0, negative), "a slice's bound changes sign", bound)
                return bound + size if negative else bound
    return wrap_index(bound, size)


def _unclamped_length(size: Dim, start: Expr, end: Expr) -> Dim | None:
    """end - start, where computed bounds lie in order within the axis unless an input is empty."""
    fits = (start >= 0) & (start <= end) & (end <= size)
    if sym.follows_from_shapes(fits) and (start.free or (end.free and end != size)):
        for symbol in sorted(fits.free, key=lambda v: v.serial):
            if sym.substitute(fits, {symbol: symbol + 1}) is sym.TRUE:
                assume(fits, "a slice is cut short", start, end, size)
                return as_dim(end - start)
    return None


def _slice_axis(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Expr, Expr, Dim]:
    """The first position, the step and the count."""
    require(~sym.equal(step, 0), "a step is 0")
    if isinstance(end, int) and end >= _MEANT_AS_ENDLESS and not isinstance(size, int):
        if end < MAX_SIZE:
            assume(size <= end, "a dimension is longer than the end of its slice", size)
        end = size
    if (start, end, step) == (0, size, 1):
        return as_index(0), as_index(1), size
    start, end, stride = map(clamped_integer, (start, end, step))
    start, end = _from_front(start, size), _from_front(end, size)
    if stride == 1 and (length := _unclamped_length(size, start, end)) is not None:
        return start, stride, length
    forward = stride > 0
    top = sym.select(forward, size, size - 1)
    # Going forward, a start beyond the top leaves nothing to read, so it needs no clamp.
    first = sym.maximum(sym.select(forward, start, sym.minimum(start, top)), 0)
    last = sym.clamp(end, sym.select(forward, 0, -1), top)
    span = sym.select(forward, last - first, sym.minimum(first, top) - last)
    count = sym.maximum(sym.ceil_div(as_index(span), as_index(abs(stride))), 0)
    return as_index(first), stride, bind(count, likely=size)


@onnx_op("Slice")
@onnx_op("DynamicSlice")  # withdrawn, but ONNX Runtime still runs it
def slice(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    firsts, lasts = integers(starts), integers(ends)
    strides = [1] * len(firsts) if steps is None else integers(steps)
    chosen = Axes(range(len(firsts)) if axes is None else axes, x.rank)

    def spread(values: Sequence[Dim], default: int, what: str) -> list[Dim]:
        return [as_dim(value) for value in chosen.spread(values, default, what)]

    bounds = spread(firsts, 0, "starts"), spread(lasts, MAX_SIZE, "ends")
    cuts = list(map(_slice_axis, x.shape, *bounds, spread(strides, 1, "steps")))

    def element(*at: Expr) -> Expr:
        return x[[first + i * step for i, (first, step, _) in zip(at, cuts, strict=True)]]

    return compute([count for _, _, count in cuts], element)


@onnx_op("Split", since=2)
def split(
    x: Tensor,
    split: Integers | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
    opset: int = 18,
) -> tuple[Tensor, ...]:
    axis = normalize_axis(axis, x.rank)
    size, lengths = x.shape[axis], [] if split is None else integers(split, MAX_LIST + outputs)
    require(num_outputs in (None, outputs), f"num_outputs is {num_outputs}, not {outputs}")
    if not lengths:
        if opset < 18:
            require(sym.equal(size % outputs, 0), f"axis {axis} has no {outputs} equal parts", x)
        part = size // outputs if opset < 18 else sym.ceil_div(size, outputs)
        lengths = [part] * (outputs - 1) + [part if opset < 18 else size - part * (outputs - 1)]
    else:
        lengths = [bind(length, x, likely=size // outputs) for length in lengths]
        require(sym.equal(sum(lengths), size), "the parts do not add up", x, "into", *lengths)
    require(len(lengths) == outputs, f"split has {len(lengths)} values for {outputs} outputs")
    require(as_index(lengths[-1]) >= 0, f"axis {axis} is too short for {outputs} parts", x)
    return consecutive(x, axis, lengths)


def narrow(x: Tensor, axis: int, start: Dim, length: Dim) -> Tensor:
    """A stretch of one axis, which must lie within it."""
    shape = replaced(x.shape, axis, length)
    return compute(shape, lambda *at: x[replaced(at, axis, at[axis] + start)])


def consecutive(x: Tensor, axis: int, lengths: Sequence[Dim]) -> tuple[Tensor, ...]:
    """Stretches of one axis, end to end from its start."""
    starts = accumulate(lengths, initial=0)
    return tuple(narrow(x, axis, start, n) for start, n in zip(starts, lengths, strict=False))


def require_indices(indices: Tensor, size: Dim, x: Tensor) -> None:
    """Require that each index, which may count from the end, lies within `size`."""
    inside = lambda i: (as_index(i) >= -as_index(size)) & (as_index(i) < size)
    require_all(indices, inside, "an index is out of range", x)


@onnx_op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    size, after = x.shape[axis], axis + indices.rank
    require_indices(indices, size, x)

    def element(*at: Expr) -> Expr:
        return x[*at[:axis], wrap_index(indices[at[axis:after]], size), *at[after:]]

    return compute((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), element)


def element_picker(x: Tensor, indices: Tensor, axis: int) -> Picker:
    """Where in x each of GatherElements' or ScatterElements' indices points, once checked."""
    require(indices.rank == x.rank, "the ranks differ", x, indices)
    for i, (own, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        require(i == axis or as_index(own) <= size, f"axis {i} is too long", indices, "for", x)
    require_indices(indices, x.shape[axis], x)
    return lambda at: replaced(at, axis, wrap_index(indices[at], x.shape[axis]))


@onnx_op("GatherElements", since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    picked = element_picker(x, indices, normalize_axis(axis, x.rank))
    return compute(indices.shape, lambda *at: x[picked(at)])


def tuple_picker(
    x: Tensor, indices: Tensor, skip: int = 0, implied: int | None = None
) -> tuple[int, Picker]:
    """How many axes of x, after the first `skip`, each row of `indices` addresses, and where it
    points, once checked. `implied` is that count as other operands' ranks give it.
    """
    require(indices.rank > skip >= 0, "the indices have too few axes", indices)
    depth = indices.shape[-1]
    if implied is not None and implied >= 0 and not isinstance(depth, int):
        same(depth, implied, "the indices' last dimension does not fit the ranks", x, indices)
        depth = implied
    if not isinstance(depth, int):
        raise UnknownLengthError(f"the last dimension of {indices} must be static", indices)
    require(skip + depth <= x.rank, "the indices address too many axes", x, indices)
    sizes = x.shape[skip : skip + depth]
    for i, size in enumerate(sizes):
        require_indices(narrow(indices, indices.rank - 1, i, 1), size, x)
    return depth, lambda at: [wrap_index(indices[*at, i], size) for i, size in enumerate(sizes)]


@onnx_op("GatherND", since=11)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth, picked = tuple_picker(x, indices, batch_dims)
    for own, size in zip(indices.shape[:batch_dims], x.shape, strict=False):
        same(own, size, "the batch dimensions differ", x, indices)
    rest = indices.rank - 1
    shape = (*indices.shape[:-1], *x.shape[batch_dims + depth :])
    return compute(shape, lambda *at: x[*at[:batch_dims], *picked(at[:rest]), *at[rest:]])


def true_positions(x: Tensor) -> Tensor:
    """The row-major positions of the elements that are not zero."""
    if x.constant is not None:
        return constant(np.flatnonzero(x.constant), int64)
    # Exporters repeat a NonZero for each use of a mask. One count lets those shapes agree.
    earlier: Tensor | None = current().recall(("true positions", x))
    if earlier is not None:
        return earlier
    flat = view(x, [x.size])
    flags = compute(flat.shape, lambda i: ~sym.equal(flat[i], 0))

    def write(b: Builder, _: Expr, positions: Writable, total: Writable) -> None:
        count = b.variable(0, "count")
        with b.loop(x.size) as i:  # always storing leaves no branch to mispredict
            positions[count] = i
            b.assign(count, count + as_index(flags[i]))
        total[()] = count

    positions, total = handwritten(write, [(int64, flat.shape), (int64, ())])
    result = narrow(positions, 0, 0, bind(total[()], likely=x.size // 2))
    current().remember(("true positions", x), result)
    return result


@onnx_op("NonZero", since=9)
def nonzero(x: Tensor) -> Tensor:
    positions = true_positions(x)

    def element(axis: Expr, i: Expr) -> Expr:
        return sym.pick(axis, unravel(positions[i], x.shape) or [0])

    return compute((x.rank, positions.size), element)


@onnx_op("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    """Open in the spec: entries of the condition beyond the end of the axis are ignored."""
    require(condition.rank == 1, "the condition must be a vector", condition)
    if axis is None:
        x, axis = view(x, [x.size]), 0
    along = normalize_axis(axis, x.rank)
    kept = true_positions(narrow(condition, 0, 0, sym.minimum(condition.size, x.shape[along])))
    return take(x, kept, along)


def take(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """Gather by a vector of positions that are known to be in range."""
    shape = replaced(x.shape, axis, positions.size)
    return compute(shape, lambda *at: x[replaced(at, axis, positions[at[axis]])])


@onnx_op("ReverseSequence", since=10)
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require(x.rank >= 2 and {batch_axis, time_axis} == {0, 1}, "the axes must be 0 and 1", x)
    require(lengths.rank == 1, "expected one length per sequence", lengths)
    same(lengths.size, x.shape[batch_axis], "the batch sizes differ", x, lengths)
    fits = lambda n: sym.within(as_index(n), x.shape[time_axis] + 1)
    require_all(lengths, fits, "a length is out of range", x)

    def element(*at: Expr) -> Expr:
        time, length = at[time_axis], as_index(lengths[at[batch_axis]])
        return x[replaced(at, time_axis, sym.select(time < length, length - 1 - time, time))]

    return compute(x.shape, element)
