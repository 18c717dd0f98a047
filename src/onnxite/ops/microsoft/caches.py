"""Caches of keys and values that each batch entry fills to its own length."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxite import symbolic as sym
from onnxite.dtypes import DType, float32, int8, int32, uint8
from onnxite.graph import (
    Tensor,
    compute,
    elementwise,
    require,
)
from onnxite.graph.tracer import current
from onnxite.ops.movement.reshaping import view
from onnxite.ops.support.operands import converted, require_all, require_shape
from onnxite.symbolic import Dim, Expr, as_index


def written(buffer: Tensor, new: Tensor, start: Callable[[Expr], Dim]) -> Tensor:
    """A buffer with the new tokens of each batch entry `n` at `start(n)`."""
    batch, heads, length, width = new.shape
    require(buffer.rank == 4, "expected [batch, head, position, feature]", buffer)
    require_shape(buffer, "the past", batch, heads, buffer.shape[2], width)

    def element(n: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
        row = j - start(n)
        return sym.branch(sym.within(row, length), new[n, h, row, d], buffer[n, h, j, d])

    return compute(buffer.shape, element)


@dataclass(frozen=True)
class Lengths:
    """Where things stand in each batch entry `n`, in tokens."""

    seqlens_k: Tensor
    query_seqlens: Tensor | None
    queries: Dim  # rows of the query, with padding
    fresh: Dim  # rows of the new keys
    capacity: Dim  # of the past
    window: int | None  # set if the cache evicts what has left the window

    def total(self, n: Expr) -> Expr:
        return as_index(self.seqlens_k[n]) + 1

    def valid(self, n: Expr) -> Expr:
        if self.query_seqlens is None:
            return sym.minimum(self.queries, self.total(n))
        return as_index(self.query_seqlens[n])

    def first_query(self, n: Expr) -> Expr:
        return self.total(n) - self.valid(n)

    def position(self, n: Expr, row: Expr) -> Expr:
        """A query's place in the rotary tables, which a padded chunk may run off the end of."""
        place = self.first_query(n) + row
        return place if self.query_seqlens is None else sym.select(row < self.valid(n), place, 0)

    def past(self, n: Expr) -> Expr:
        return self.total(n) - sym.minimum(self.valid(n), self.fresh)

    def evicted(self, tokens: Dim) -> Dim:
        """The position in the first row of a cache that has seen so many tokens."""
        if self.window is None:
            return 0
        chunk = self.capacity - self.window + 1
        return chunk * sym.ceil_div(sym.maximum(tokens - self.capacity, 0), chunk)

    def origin(self, n: Expr) -> Dim:
        return self.evicted(self.past(n))

    def joined(self, past: Tensor | None, new: Tensor, keys: Dim) -> Tensor:
        """The tokens in the past, then the new ones, then zeros. In a state, as in a buffer that
        ONNX Runtime shares between past and present, the rows beyond the `keys` stay as they were.
        """
        is_shared = self.window is None and bool(current().recall(("state", id(past))))
        batch, heads, _, width = new.shape
        require_shape(past, "the past", batch, heads, self.capacity, width)
        if past is not None:
            require(past.dtype is new.dtype, "the past has the wrong type", past, new)

        def element(n: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
            row = j - (self.past(n) - self.origin(n))
            count = self.fresh if self.query_seqlens is None else self.total(n) - self.past(n)
            value = sym.branch(sym.within(row, count), new[n, h, row, d], 0)
            is_old = (row < 0) | sym.all_of((is_shared, j >= keys))
            return value if past is None else sym.branch(is_old, past[n, h, j, d], value)

        return compute((batch, heads, sym.maximum(keys, self.capacity), width), element)

    def present(self, joined: Tensor) -> Tensor:
        if self.window is None:
            return joined

        def element(n: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
            row = j + self.evicted(self.total(n)) - self.origin(n)
            return sym.branch(row < joined.shape[2], joined[n, h, row, d], 0)

        return compute((*joined.shape[:2], self.capacity, joined.shape[3]), element)


class Coding:
    """How a cache holds its values: as they are, as int8, or two to a byte with an offset of 8."""

    def __init__(self, kind: str, scale: Tensor | None, bits: int, like: Tensor) -> None:
        require(kind in ("NONE", "PER_TENSOR", "PER_CHANNEL"), f"{kind!r} is no quantization type")
        self.bits, self.scale = bits, None
        if kind != "NONE":
            require(scale is not None and bits in (4, 8), "expected a scale, and 4 or 8 bits")
            assert scale is not None
            shape = (1, 1, 1) if kind == "PER_TENSOR" else (like.shape[1], 1, like.shape[3])
            require(sym.equal(scale.size, sym.product(shape)), f"the scale is not {kind}", scale)
            require(bits == 8 or sym.equal(like.shape[3] % 2, 0), "the head size is odd", like)
            self.scale = view(scale, shape)

    def encode(self, x: Tensor, dtype: DType) -> Tensor:
        if self.scale is None:
            return converted(x, dtype)
        half = 2 ** (self.bits - 1)

        def level(value: Expr, scale: Expr) -> Expr:
            steps = sym.select(sym.equal(scale, 0), 0, sym.apply("round", value / scale))
            return sym.cast(sym.clamp(steps, -half, half - 1), int32)

        levels = elementwise(level, converted(x, float32), self.scale)
        if self.bits == 8:
            return converted(levels, int8)

        def pair(*at: Expr) -> Expr:
            low, high = (levels[*at[:3], 2 * at[3] + i] + half for i in range(2))
            return sym.cast(low | high << 4, uint8)

        return compute((*x.shape[:3], x.shape[3] // 2), pair)

    def decode(self, x: Tensor, dtype: DType) -> Tensor:
        if self.scale is None:
            return converted(x, dtype)

        def nibble(*at: Expr) -> Expr:
            byte = sym.cast(x[*at[:3], at[3] // 2], int32)
            return (byte >> sym.cast(at[3] % 2 * 4, int32) & 15) - 8

        levels = x if self.bits == 8 else compute((*x.shape[:3], 2 * x.shape[3]), nibble)
        return converted(levels, dtype) * converted(self.scale, dtype)


def in_buffer(
    buffer: Tensor, new: Tensor, used: Dim, beams: Tensor | None
) -> tuple[Tensor, Tensor]:
    """What there is to attend to, and the buffer with `new` after its `used` positions."""
    batch, heads, length, width = new.shape
    present = written(buffer, new, lambda _: used)
    require(used + length <= buffer.shape[2], "the buffer is full", buffer, used)
    if beams is not None:
        require(beams.rank == 3, "expected [batch, beam, position]", beams)
        fits = sym.equal(beams.shape[0] * beams.shape[1], batch) & (used <= beams.shape[2])
        require(fits, "cache_indirection does not fit the past", beams, buffer)
        followed = compute((*beams.shape[:2], used), lambda *at: beams[at])
        require_all(followed, lambda b: sym.within(as_index(b), beams.shape[1]), "no such beam")

    def seen(n: Expr, h: Expr, j: Expr, d: Expr) -> Expr:
        if beams is not None:
            entry, beam = sym.unravel(n, beams.shape[:2])
            n = sym.branch(j < used, n - beam + as_index(beams[entry, beam, j]), n)
        return present[n, h, j, d]

    return compute((batch, heads, used + length, width), seen), present
