"""Large constants, which are never held whole: each part is read, or made from others, on demand.

So a pass that rearranges weights only says how. The work is done as the block of weights is filled,
a piece at a time, from the model's file through every such step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxite.dtypes import Array

Box: TypeAlias = tuple[slice, ...]  # a start and a stop for each axis
Contents: TypeAlias = "Array | Deferred"

_FEWEST_BYTES = 1 << 16  # a smaller constant is simply held
# Elements. A small piece stays in cache; but each may cost a visit to all of its source's rows.
_SMALL_PIECE, _LARGE_PIECE, _PIECES = 1 << 20, 1 << 23, 4
_MOST_SHRINKING = 16  # beyond this, a result is taken to read only some of its source


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def _all_of(shape: Sequence[int]) -> Box:
    return tuple(slice(0, n) for n in shape)


class Deferred:
    """The little of an array's interface that a constant needs. `np.asarray` gives all of it.

    `make` gives the elements in a box, in which the last `whole` axes are never cut. It may build
    expressions, so only the compiling thread may ask for any.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        make: Callable[[Box], Array],
        sources: Sequence[Contents] = (),
        whole: int = 0,
    ) -> None:
        self.shape, self.dtype, self._make, self.whole = tuple(shape), np.dtype(dtype), make, whole
        self.size = math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize
        # How many are made for each request, and the elements of the largest on the way.
        self.steps: int = 1 + sum(map(steps_of, sources))
        largest = max(map(_effort, sources), default=0)
        self.effort: int = max(self.size, min(largest, _MOST_SHRINKING * self.size))

    def __getitem__(self, at: tuple[int | slice, ...]) -> Any:
        spans = [i if isinstance(i, slice) else slice(i, i + 1) for i in at]
        box = [slice(*span.indices(n)[:2]) for span, n in zip(spans, self.shape, strict=False)]
        cut = min(len(self.shape) - self.whole, len(box))
        part = self._make((*box[:cut], *_all_of(self.shape[cut:])))
        kept = [slice(None) if isinstance(i, slice) else 0 for i in at[:cut]]
        return part[(*kept, *at[cut:])] if at else part

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.empty(self.shape, dtype or self.dtype)
        copy_to(array, self)
        return array

    def transpose(self, order: Sequence[int]) -> Deferred:
        def make(box: Box) -> Array:
            return np.transpose(self[tuple(box[order.index(d)] for d in range(len(box)))], order)

        return Deferred([self.shape[d] for d in order], self.dtype, make, [self])

    def reshape(self, shape: Sequence[int]) -> Deferred:
        """One size may be -1."""
        shape = [self.size // -math.prod(shape) if n < 0 else n for n in shape]
        return self if tuple(shape) == self.shape else self._reshaped(shape)

    def _reshaped(self, shape: Sequence[int]) -> Deferred:
        def make(box: Box) -> Array:
            corners = [(span.start, span.stop - 1) for span in box]
            first, last = np.ravel_multi_index(tuple(corners), shape)
            own, start = _around(first, last, shape)
            size = math.prod(sizes_of(own))
            old, old_start = _around(start, start + size - 1, self.shape)
            part = np.reshape(self[old], -1)[start - old_start :][:size].reshape(sizes_of(own))
            return part[within(box, own)]

        return Deferred(shape, self.dtype, make, [self])


def steps_of(x: Contents) -> int:
    return x.steps if isinstance(x, Deferred) else 0


def _effort(x: Contents) -> int:
    return x.effort if isinstance(x, Deferred) else x.size


def within(box: Box, outer: Box) -> Box:
    """The place of a box in a larger one."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )


def _around(first: Any, last: Any, shape: Sequence[int]) -> tuple[Box, int]:
    """The least contiguous box that holds two positions in row-major order, and where it starts."""
    box: list[slice] = []
    for low, high in np.array(np.unravel_index([first, last], shape)).tolist():
        box.append(slice(low, high + 1))
        if low != high:
            break
    box += _all_of(shape[len(box) :])
    return tuple(box), int(np.ravel_multi_index([span.start for span in box], shape))


def _boxes(x: Contents, whole: int) -> Iterator[Box]:
    piece = min(max(_effort(x) // _PIECES, _SMALL_PIECE), _LARGE_PIECE)
    shape = x.shape
    free = len(shape) - max(whole, x.whole if isinstance(x, Deferred) else 0)
    if _effort(x) <= piece or not free:
        yield _all_of(shape)
        return
    piece = piece * x.size // _effort(x)
    cut = next((d for d in range(free) if math.prod(shape[d + 1 :]) <= piece), free - 1)
    count, rest = max(piece // math.prod(shape[cut + 1 :]), 1), _all_of(shape[cut + 1 :])
    for at in np.ndindex(*shape[:cut]):
        for first in range(0, shape[cut], count):
            span = slice(first, min(first + count, shape[cut]))
            yield (*[slice(i, i + 1) for i in at], span, *rest)


def pieces(x: Contents, whole: int = 0) -> Iterator[Array]:
    """All of it in row-major order, with the last `whole` axes never cut."""
    return (x[box] for box in _boxes(x, whole))


def copy_to(array: Array, x: Contents) -> None:
    if isinstance(x, Deferred):
        for box in _boxes(x, 0):
            array[box] = x[box]
    else:
        np.copyto(array, x)


def unless_small(x: Deferred) -> Contents:
    return x if x.nbytes >= _FEWEST_BYTES else np.asarray(x[()])


def mapped(
    x: Contents, whole: int, tail: Sequence[int], dtype: Any, change: Callable[[Array], Array]
) -> Contents:
    """With the last `whole` axes changed into some of the shape `tail`, for each position before
    them. `change` takes any number of those along its first axis, and gives their elements.
    """
    outer = len(x.shape) - whole

    def make(box: Box) -> Array:
        return change(x[box[:outer]].reshape(-1, *x.shape[outer:])).reshape(sizes_of(box))

    return unless_small(Deferred((*x.shape[:outer], *tail), dtype, make, [x], len(tail)))


def joined(parts: Sequence[Contents], axis: int) -> Contents:
    starts = np.cumsum([0, *[part.shape[axis] for part in parts]]).tolist()

    def make(box: Box) -> Array:
        first, stop, found = box[axis].start, box[axis].stop, []
        for part, start in zip(parts, starts, strict=False):
            span = slice(max(first - start, 0), min(stop - start, part.shape[axis]))
            if span.start < span.stop:
                found.append(part[(*box[:axis], span, *box[axis + 1 :])])
        return found[0] if len(found) == 1 else np.concatenate(found or parts, axis)

    shape = (*parts[0].shape[:axis], starts[-1], *parts[0].shape[axis + 1 :])
    return unless_small(Deferred(shape, parts[0].dtype, make, [max(parts, key=steps_of)]))
