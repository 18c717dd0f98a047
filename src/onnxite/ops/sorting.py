"""Operators that order elements. NaN sorts after every number, as in NumPy."""

from __future__ import annotations

from collections.abc import Callable

from onnxite import symbolic as sym
from onnxite.dtypes import int64, string
from onnxite.graph import Tensor, Writable, bind, compute, host, kernel, require
from onnxite.loops import Builder
from onnxite.ops.axes import replaced
from onnxite.ops.indexing import take, true_positions
from onnxite.ops.operands import Number, converted, normalize_axis, scalar
from onnxite.ops.registry import onnx_op
from onnxite.ops.reshaping import around_axis, view
from onnxite.ops.scans import cumsum
from onnxite.symbolic import Dim, Expr, as_index

_SMALLEST_BATCH = 32  # candidates that TopK gathers before it sorts them


def _less(a: Expr, b: Expr) -> Expr:
    return (a < b) | (sym.is_nan(b) & ~sym.is_nan(a)) if a.dtype.is_float else a < b


def _merge_sort(
    b: Builder, slots: Writable, row: Expr, count: Dim, before: Callable[[Expr, Expr], Expr]
) -> None:
    """Sort the items `slots[row, 0, :count]` stably, with `slots[row, 1]` as scratch."""
    width, side = b.variable(1, "width"), b.variable(0, "side")
    with b.forever():
        b.break_if(width >= count)
        with b.loop(b.let(sym.ceil_div(count, 2 * width))) as pair:
            start = b.let(2 * pair * width)
            middle, stop = (b.let(sym.minimum(start + n * width, count)) for n in (1, 2))
            left, right = b.variable(0, "left"), b.variable(0, "right")
            b.assign(left, start)
            b.assign(right, middle)
            with b.loop(stop, start=start) as out:
                first = b.let_index(slots[row, side, left])
                second = b.let_index(slots[row, side, sym.minimum(right, stop - 1)])
                swap = b.let((left >= middle) | ((right < stop) & before(second, first)))
                slots[row, 1 - side, out] = sym.select(swap, second, first)
                b.assign(right, right + as_index(swap))
                b.assign(left, left + as_index(~swap))
        b.assign(side, 1 - side)
        b.assign(width, 2 * width)
    with b.when(side > 0), b.loop(count) as i:
        slots[row, 0, i] = slots[row, 1, i]


def _best_positions(lines: Tensor, k: Dim, largest: bool) -> Tensor:
    """For [outer, length, inner], the positions of the best k of each line: [outer, k, inner].

    Elements that beat the k-th best so far gather in a buffer, which is sorted and cut back to k
    when full. That takes one comparison for most elements, and n log k at worst.
    """
    outer, length, inner = lines.shape
    capacity = sym.minimum(k + sym.maximum(k, _SMALLEST_BATCH), length)
    beats = (lambda a, b: _less(b, a)) if largest else _less

    def write(b: Builder, task: Expr, best: Writable, slots: Writable) -> None:
        row, column = b.let(task // inner), b.let(task % inner)
        value = lambda i: lines[row, i, column]
        count, at = b.variable(0, "count"), b.variable(0, "at")
        with b.loop(capacity) as i:
            slots[task, 0, i] = i
        b.assign(count, capacity)
        b.assign(at, capacity)
        with b.forever():
            _merge_sort(b, slots, task, b.let(count), lambda i, j: beats(value(i), value(j)))
            b.break_if(at >= length)
            bar = b.let(value(slots[task, 0, k - 1]))
            b.assign(count, k)
            with b.forever():
                b.break_if(at >= length)
                with b.when(beats(value(at), bar)):
                    b.break_if(count >= capacity)
                    slots[task, 0, count] = at
                    b.assign(count, count + 1)
                b.assign(at, at + 1)
        with b.loop(k) as i:
            best[row, i, column] = slots[task, 0, i]

    tasks = outer * inner * sym.minimum(k, 1)
    outputs = [(int64, (outer, k, inner)), (int64, (tasks, 2, capacity))]
    return kernel(write, outputs, tasks=tasks, work=16 * length + 256 * k)[0]


@onnx_op("TopK")
def top_k(
    x: Tensor, k: Number, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """Open in the spec: the result is sorted even with `sorted=0`, and NaN is the largest value."""
    axis = normalize_axis(axis, x.rank)
    count = bind(scalar(k), x, likely=16)
    require(as_index(count) <= x.shape[axis], f"k is more than axis {axis} holds", x, count)
    lines = around_axis(converted(x, x.dtype.wide), axis)
    indices = view(_best_positions(lines, count, largest), replaced(x.shape, axis, count))
    return compute(indices.shape, lambda *at: x[replaced(at, axis, indices[at])]), indices


def _argsort(count: Dim, before: Callable[[Expr, Expr], Expr]) -> Tensor:
    def write(b: Builder, task: Expr, slots: Writable) -> None:
        with b.loop(count) as i:
            slots[task, 0, i] = i
        _merge_sort(b, slots, task, count, before)

    (slots,) = kernel(write, [(int64, (1, 2, count))])
    return compute([count], lambda i: slots[0, 0, i])


def _inverse(permutation: Tensor) -> Tensor:
    def write(b: Builder, _: Expr, inverse: Writable) -> None:
        with b.loop(permutation.size) as i:
            inverse[permutation[i]] = i

    return kernel(write, [(int64, permutation.shape)])[0]


@onnx_op("Unique", since=11)
def unique(
    x: Tensor, *, axis: int | None = None, sorted: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Open in the spec: NaNs count as equal to each other, and sort last."""
    if axis is None:
        x, axis = view(x, [x.size]), 0
    axis = normalize_axis(axis, x.rank)
    if x.dtype is string:
        (keys,) = host("onnx.string_ranks", [x], [(int64, x.shape)])
    else:
        keys = converted(x, x.dtype.wide if x.dtype.kind != "bool" else int64)
    lines = around_axis(keys, axis)
    outer, length, inner = lines.shape
    width = sym.as_dim(outer * inner)

    def before(i: Expr, j: Expr) -> Expr:
        """Whether slice i is below slice j where they first differ."""

        def first_below(a: Expr, b: Expr) -> Expr:
            def place(o: Expr, n: Expr) -> Expr:
                return sym.select(_less(lines[o, a, n], lines[o, b, n]), o * inner + n, width)

            return sym.reduce("min", (outer, inner), place)

        if width == 1:
            return _less(lines[0, i, 0], lines[0, j, 0])
        return first_below(i, j) < first_below(j, i)

    order = _argsort(length, before)
    previous = lambda i: order[sym.maximum(i - 1, 0)]
    opens = compute([length], lambda i: sym.equal(i, 0) | before(previous(i), order[i]))
    starts = true_positions(opens)
    stop = lambda g: sym.branch(g + 1 < starts.size, starts[g + 1], length)
    counts = compute(starts.shape, lambda g: stop(g) - starts[g])
    firsts = take(order, starts, 0)
    groups = take(cumsum(converted(opens, int64), 0) - 1, _inverse(order), 0)
    if not sorted:
        by_appearance = _argsort(firsts.size, lambda g, h: firsts[g] < firsts[h])
        firsts, counts = take(firsts, by_appearance, 0), take(counts, by_appearance, 0)
        groups = take(_inverse(by_appearance), groups, 0)
    return take(x, firsts, axis), firsts, groups, counts
