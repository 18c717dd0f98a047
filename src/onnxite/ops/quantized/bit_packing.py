"""Small codes packed side by side into words, lowest bits first."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnxite import symbolic as sym
from onnxite.dtypes import as_dtype, uint8, uint32, uint64
from onnxite.graph import Tensor, bind, compute, require
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import normalize_axis, scalar
from onnxite.symbolic import Dim, Expr, ceil_div


class _Grouping(NamedTuple):
    """`size` codes are the digits of one number in base `radix`."""

    radix: int
    size: int

    @property
    def width(self) -> int:
        return int(self.radix**self.size - 1).bit_length()

    def words(self, codes: Dim, word_bits: int) -> Dim:
        return ceil_div(ceil_div(codes, self.size) * self.width, word_bits)


def _grouping(bits: int | None, radix: int | None, size: int | None) -> _Grouping:
    if bits is not None:
        require(radix is None and size is None, "bits excludes radix and group_size")
        require(1 <= bits <= 8, f"bits is {bits}, not from 1 to 8")
        return _Grouping(2**bits, 1)
    require(radix is not None and size is not None, "give bits, or both radix and group_size")
    assert radix is not None
    assert size is not None
    require(2 <= radix <= 256, f"radix is {radix}, not from 2 to 256")
    require(1 <= size < 63 and radix**size < 2**63, f"group_size {size} is out of range")
    return _Grouping(radix, size)


def _recut(piece: Callable[[Expr], Expr], width: int, position: Expr, new_width: int) -> Expr:
    """Cut a stream of `width`-bit pieces into others. Bits above `new_width` are left in."""
    start = position * new_width
    first, skipped = start // width, sym.cast(start % width, uint64)
    aligned = width % new_width == 0 or new_width % width == 0
    value = piece(first) >> skipped
    for i in range(1, -(-new_width // width) + (not aligned)):
        value |= piece(first + i) << (i * width - skipped)
    return value


@onnx_op("Pack", since=29)
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = uint8.onnx,
) -> Tensor:
    grouping, dtype = _grouping(bits, radix, group_size), as_dtype(output_type)
    require(x.dtype is uint8, "the codes must be uint8", x)
    require(dtype in (uint8, uint32), f"output_type is {dtype}, not uint8 or uint32")
    axis = normalize_axis(axis, x.rank)
    count = x.shape[axis]

    def word(*at: Expr) -> Expr:
        def group(number: Expr) -> Expr:
            value: Expr = sym.const(0, uint64)
            for digit in range(grouping.size):
                i = number * grouping.size + digit
                code = sym.branch(i < count, x[*at[:axis], i, *at[axis + 1 :]], 0)
                value += sym.cast(code, uint64) * grouping.radix**digit
            return value

        return sym.cast(_recut(group, grouping.width, at[axis], dtype.bits), dtype)

    words = grouping.words(count, dtype.bits)
    return compute((*x.shape[:axis], words, *x.shape[axis + 1 :]), word)


@onnx_op("Unpack", since=29)
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    grouping = _grouping(bits, radix, group_size)
    require(x.dtype in (uint8, uint32), "the words must be uint8 or uint32", x)
    axis = normalize_axis(axis, x.rank)
    codes, words = bind(scalar(count), count), x.shape[axis]
    fits = sym.equal(words, grouping.words(codes, x.dtype.bits))
    require(fits, "the number of words does not fit the count", x, codes)
    powers = [sym.const(grouping.radix**digit, uint64) for digit in range(grouping.size)]

    def code(*at: Expr) -> Expr:
        def word(i: Expr) -> Expr:
            return sym.cast(sym.branch(i < words, x[*at[:axis], i, *at[axis + 1 :]], 0), uint64)

        group = _recut(word, x.dtype.bits, at[axis] // grouping.size, grouping.width)
        digits = (group & (2**grouping.width - 1)) // sym.pick(at[axis] % grouping.size, powers)
        return sym.cast(digits % grouping.radix, uint8)

    return compute((*x.shape[:axis], codes, *x.shape[axis + 1 :]), code)
