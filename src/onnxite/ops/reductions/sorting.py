"""Operators that order elements. NaN sorts after every number, as in NumPy."""

from __future__ import annotations

from collections.abc import Callable

from onnxite import symbolic as sym
from onnxite.dtypes import float64, int64, string, uint64
from onnxite.graph import Tensor, Writable, bind, compute, elementwise, handwritten, host, require
from onnxite.loops import Builder
from onnxite.ops.movement.indexing import take, true_positions
from onnxite.ops.movement.reshaping import around_axis, transpose, view
from onnxite.ops.reductions.scans import cumsum
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.axes import replaced
from onnxite.ops.support.operands import Number, converted, normalize_axis, scalar
from onnxite.symbolic import Dim, Expr, as_index

_KEY, _PLACE = range(2)  # the two words of an entry that is being sorted
_SMALLEST_BATCH = 32  # candidates that TopK gathers before it sorts them
_MOST_BY_INSERTION = 32
_CHUNK = 32

_Entry = tuple[Expr, Expr]


def _ordinal(value: Expr) -> Expr:
    """An int64 that is ordered as the values are. NaNs are equal, and so are both zeros."""
    if not value.dtype.is_float:
        return (
            sym.cast(value, int64) ^ sym.INT_MIN
            if value.dtype is uint64
            else sym.cast(value, int64)
        )
    size = sym.bitcast(abs(sym.cast(value, float64)), int64)
    return sym.select(sym.is_nan(value), sym.INT_MAX, sym.select(value < 0, -size, size))


def _by_key(a: _Entry, b: _Entry) -> Expr:
    return a[_KEY] < b[_KEY]


class _Entries:
    """One task's list in scratch memory [task, side, capacity, word]. Side 1 is for merges."""

    def __init__(self, b: Builder, slots: Writable, task: Expr) -> None:
        self._b, self._slots, self._task = b, slots, task

    def get(self, i: Dim, side: Dim = 0) -> _Entry:
        key, place = (self._b.let(self._slots[self._task, side, i, word]) for word in range(2))
        return key, place

    def put(self, i: Dim, entry: tuple[Dim, Dim], side: Dim = 0) -> None:
        for word, value in enumerate(entry):
            self._slots[self._task, side, i, word] = value

    def insert(self, last: Dim, entry: _Entry) -> None:
        """Overwrite position `last` of a sorted list, and move the new entry to its place."""
        b = self._b
        hole = b.variable(0, "hole")
        b.assign(hole, last)
        with b.forever():
            b.break_if(hole <= 0)
            previous = self.get(hole - 1)
            b.break_if(~_by_key(entry, previous))
            self.put(hole, previous)
            b.assign(hole, hole - 1)
        self.put(hole, entry)

    def sort(self, count: Dim, before: Callable[[_Entry, _Entry], Expr] = _by_key) -> None:
        """A stable merge sort of the first entries."""
        b = self._b
        width, side = b.variable(1, "width"), b.variable(0, "side")
        with b.forever():
            b.break_if(width >= count)
            with b.loop(b.let(sym.ceil_div(count, 2 * width))) as pair:
                start = b.let(2 * pair * width)
                middle, stop = (b.let(sym.minimum(start + n * width, count)) for n in (1, 2))
                left, right, out = (b.variable(0, name) for name in ("left", "right", "out"))
                for cursor, first in ((left, start), (right, middle), (out, start)):
                    b.assign(cursor, first)
                with b.forever():
                    b.break_if((left >= middle) | (right >= stop))
                    swap = b.let_index(before(self.get(right, side), self.get(left, side)))
                    self.put(out, self.get(left + swap * (right - left), side), 1 - side)
                    for cursor, step in ((left, 1 - swap), (right, swap), (out, 1)):
                        b.assign(cursor, cursor + step)
                rest = b.let(sym.select(left < middle, left, right))
                with b.loop(stop - out) as i:
                    self.put(out + i, self.get(as_index(rest) + i, side), 1 - side)
            b.assign(side, 1 - side)
            b.assign(width, 2 * width)
        with b.when(side > 0), b.loop(count) as i:
            self.put(i, self.get(i, 1))


def _best_positions(x: Tensor, k: Dim, largest: bool) -> Tensor:
    """For each row of a matrix, the positions of its k largest or smallest values.

    Most values are passed over a chunk at a time, none being better than the k-th best so far.
    Those that are better are inserted at once if k is small. Otherwise they gather in a buffer,
    which is sorted and cut back to k when full.
    """
    rows, length = x.shape
    by_insertion = isinstance(k, int) and k <= _MOST_BY_INSERTION
    capacity = k if by_insertion else sym.minimum(k + sym.maximum(k, _SMALLEST_BATCH), length)

    def write(b: Builder, row: Expr, best: Writable, slots: Writable) -> None:
        entries, count = _Entries(b, slots, row), b.variable(0, "count")
        bar_key, bar = b.variable(sym.const(0, int64)), b.variable(sym.const(0, x.dtype), "bar")

        def candidate(i: Expr) -> _Entry:
            key = _ordinal(x[row, i])
            return b.let(~key if largest else key), i

        def may_beat(i: Expr) -> Expr:
            return ~(x[row, i] <= bar if largest else x[row, i] >= bar)

        def raise_bar() -> None:
            key, place = entries.get(k - 1)
            b.assign(bar_key, key)
            b.assign(bar, x[row, as_index(place)])

        def cut_back() -> None:
            entries.sort(b.let(count))
            b.assign(count, k)
            raise_bar()

        def admit(entry: _Entry) -> None:
            if by_insertion:
                entries.insert(k - 1, entry)
                raise_bar()
                return
            entries.put(count, entry)
            b.assign(count, count + 1)
            with b.when(count >= capacity):
                cut_back()

        with b.loop(capacity) as i:
            (entries.insert if by_insertion else entries.put)(i, candidate(i))
        b.assign(count, capacity)
        (raise_bar if by_insertion else cut_back)()
        with b.loop(sym.ceil_div(length - capacity, _CHUNK)) as chunk:
            first = b.let(capacity + chunk * _CHUNK)
            any_better = sym.reduce("max", [_CHUNK], lambda j: may_beat(first + j))
            with (
                b.when(sym.branch(first + _CHUNK <= length, any_better, True)),
                b.loop(sym.minimum(first + _CHUNK, length), start=first) as i,
                b.when(may_beat(i)),
            ):
                entry = candidate(i)
                with b.when(entry[_KEY] < bar_key):
                    admit(entry)
        if not by_insertion:
            with b.when(count > k):
                cut_back()
        with b.loop(k) as i:
            best[row, i] = entries.get(i)[_PLACE]

    tasks = rows * sym.minimum(k, 1)
    outputs = [(int64, (rows, k)), (int64, (tasks, 2, capacity, 2))]
    return handwritten(write, outputs, tasks=tasks, work=length + 256 * k)[0]


@onnx_op("TopK")
def top_k(
    x: Tensor, k: Number, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """Open in the spec: the result is sorted even with `sorted=0`, and NaN is the largest value."""
    axis = normalize_axis(axis, x.rank)
    count = bind(scalar(k), x, likely=16)
    require(as_index(count) <= x.shape[axis], f"k is more than axis {axis} holds", x, count)
    lines = transpose(around_axis(converted(x, x.dtype.wide), axis), [0, 2, 1])
    outer, inner, length = lines.shape
    best = _best_positions(view(lines, [outer * inner, length]), count, largest)
    turned = transpose(view(best, [outer, inner, count]), [0, 2, 1])
    indices = view(turned, replaced(x.shape, axis, count))
    return compute(indices.shape, lambda *at: x[replaced(at, axis, indices[at])]), indices


def _argsort(keys: Tensor, before: Callable[[_Entry, _Entry], Expr] = _by_key) -> Tensor:
    def write(b: Builder, task: Expr, slots: Writable) -> None:
        entries = _Entries(b, slots, task)
        with b.loop(keys.size) as i:
            entries.put(i, (keys[i], i))
        entries.sort(keys.size, before)

    (slots,) = handwritten(write, [(int64, (1, 2, keys.size, 2))])
    return compute(keys.shape, lambda i: slots[0, 0, i, _PLACE])


def _inverse(permutation: Tensor) -> Tensor:
    def write(b: Builder, _: Expr, inverse: Writable) -> None:
        with b.loop(permutation.size) as i:
            inverse[permutation[i]] = i

    return handwritten(write, [(int64, permutation.shape)])[0]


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
        keys = elementwise(_ordinal, x)
    lines = around_axis(keys, axis)
    outer, length, inner = lines.shape
    width = sym.as_dim(outer * inner)

    def before(i: Expr, j: Expr) -> Expr:
        """Whether slice i is below slice j where they first differ."""

        def first_below(a: Expr, b: Expr) -> Expr:
            def place(o: Expr, n: Expr) -> Expr:
                return sym.select(lines[o, a, n] < lines[o, b, n], o * inner + n, width)

            return sym.reduce("min", (outer, inner), place)

        if width == 1:
            return lines[0, i, 0] < lines[0, j, 0]
        return first_below(i, j) < first_below(j, i)

    if width == 1:
        order = _argsort(view(lines, [length]))
    else:
        order = _argsort(compute([length], lambda i: i), lambda a, b: before(a[_PLACE], b[_PLACE]))

    def previous(i: Expr) -> Expr:
        return order[sym.maximum(i - 1, 0)]

    opens = compute([length], lambda i: sym.equal(i, 0) | before(previous(i), order[i]))
    starts = true_positions(opens)

    def stop(g: Expr) -> Expr:
        return sym.branch(g + 1 < starts.size, starts[g + 1], length)

    counts = compute(starts.shape, lambda g: stop(g) - starts[g])
    firsts = take(order, starts, 0)
    groups = take(cumsum(converted(opens, int64), 0) - 1, _inverse(order), 0)
    if not sorted:
        by_appearance = _argsort(firsts)
        firsts, counts = take(firsts, by_appearance, 0), take(counts, by_appearance, 0)
        groups = take(_inverse(by_appearance), groups, 0)
    return take(x, firsts, axis), firsts, groups, counts
