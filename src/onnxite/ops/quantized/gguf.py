"""GGUF's block formats. Each is a formula for element `i` of a block, from the block's bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxite import symbolic as sym
from onnxite.dtypes import as_dtype, float16, float32, int8, int32, uint8, uint16
from onnxite.graph import Tensor, compute, constant, require
from onnxite.ops.movement.reshaping import view
from onnxite.ops.registry import onnx_op
from onnxite.symbolic import Dim, Expr

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _float(x: Expr) -> Expr:
    return sym.cast(x, float32)


def _bits(word: Expr, start: Dim, count: int) -> Expr:
    return (word >> sym.cast(start, int32)) & ((1 << count) - 1)


def _half(bits: Expr) -> Expr:
    return _float(sym.bitcast(sym.cast(bits, uint16), float16))


def _lookup(table: Sequence[int], code: Expr) -> Expr:
    return constant(table, float32)[code]


class _Block(NamedTuple):
    """Fields of a block, by their offset in bytes. Integers come as int32."""

    payload: Tensor
    start: Expr

    def number(self, offset: Dim, size: int = 1) -> Expr:
        parts = (sym.cast(self.payload[self.start + offset + j], int32) for j in range(size))
        return sum((part << 8 * j for j, part in enumerate(parts)), sym.const(0, int32))

    def signed(self, offset: Dim) -> Expr:
        return _float(sym.bitcast(self.payload[self.start + offset], int8))

    def half(self, offset: int) -> Expr:
        return _half(self.number(offset, 2))

    def code(self, offset: int, i: Expr, bits: int, span: int = 1) -> Expr:
        """Code `i`, where each `span` bytes hold `span` codes in their lowest bits, and so on."""
        each = 8 // bits
        byte = self.number(offset + i // (span * each) * span + i % span)
        return _bits(byte, i // span % each * bits, bits)


def _five_bits(b: _Block, offset: int, i: Expr) -> Expr:
    return b.code(offset + 4, i, 4, 16) | b.code(offset, i, 1) << 4


def _q2_k(b: _Block, i: Expr) -> Expr:
    pair = b.number(i // 16)
    scale, least = b.half(80) * _float(pair & 15), b.half(82) * _float(pair >> 4)
    return scale * _float(b.code(16, i, 2, 32)) - least


def _q3_k(b: _Block, i: Expr) -> Expr:
    scale = (b.code(96, i // 16, 4, 8) | b.code(104, i // 16, 2, 4) << 4) - 32
    code = (b.code(32, i, 2, 32) | b.code(0, i, 1, 32) << 2) - 4
    return b.half(108) * _float(scale) * _float(code)


def _six_bit_affine(b: _Block, i: Expr, code: Expr) -> Expr:
    """The last four groups keep their top two bits above those of the first four."""
    group = i // 32

    def factor(which: int) -> Expr:
        shared = b.number(4 + 4 * which + group % 4)
        late = _bits(b.number(12 + group % 4), 4 * which, 4) | shared >> 6 << 4
        return b.half(2 * which) * _float(sym.select(group < 4, shared & 63, late))

    return factor(0) * _float(code) - factor(1)


def _q6_k(b: _Block, i: Expr) -> Expr:
    code = (b.code(0, i, 4, 64) | b.code(128, i, 2, 32) << 4) - 32
    return b.half(208) * b.signed(192 + i // 16) * _float(code)


def _iq4_xs(b: _Block, i: Expr) -> Expr:
    scale = (b.code(4, i // 32, 4) | b.code(2, i // 32, 2) << 4) - 32
    return b.half(0) * _float(scale) * _lookup(_NONLINEAR, b.code(8, i, 4, 16))


@cache
def _codebook(name: str) -> Tensor:
    """The tables are part of ONNX's standard, which has them from the ggml authors (MIT)."""
    with np.load(Path(__file__).with_name("gguf_codebooks.npz")) as tables:
        return constant(tables[name], float32)


def _entry(name: str, row: Expr, i: Expr) -> Expr:
    book = _codebook(name)
    return book[row, i % book.shape[1]]


def _negated_if(bit: Expr, value: Expr) -> Expr:
    return sym.select(sym.equal(bit, 1), -value, value)


def _even_signs(seven: Expr, i: Expr) -> Expr:
    """Sign `i` of eight, of which the last makes the number of negatives even."""
    parity = seven
    for shift in (4, 2, 1):
        parity ^= parity >> shift
    return _bits(seven | (parity & 1) << 7, i % 8, 1)


def _xxs(b: _Block, i: Expr, offset: Expr, unit: float, entry: Expr) -> Expr:
    word = b.number(offset, 4)
    scale = b.half(0) * (_float(_bits(word, 28, 4)) + 0.5) * unit
    return _negated_if(_even_signs(_bits(word, i // 8 % 4 * 7, 7), i), scale * entry)


def _iq2_xxs(b: _Block, i: Expr) -> Expr:
    row = b.number(2 + i // 32 * 8 + i // 8 % 4)
    return _xxs(b, i, 6 + i // 32 * 8, 0.25, _entry("iq2xxs", row, i))


def _iq3_xxs(b: _Block, i: Expr) -> Expr:
    return _xxs(b, i, 66 + i // 32 * 4, 0.5, _entry("iq3xxs", b.number(2 + i // 4), i))


def _iq2_xs(b: _Block, i: Expr) -> Expr:
    word = b.number(2 + i // 8 * 2, 2)
    scale = b.half(0) * (_float(b.code(66, i // 16, 4)) + 0.5) * 0.25
    return _negated_if(_even_signs(word >> 9, i), scale * _entry("iq2xs", word & 511, i))


def _iq2_s(b: _Block, i: Expr) -> Expr:
    row = b.number(2 + i // 8) | b.code(66, i // 8, 2) << 8
    scale = b.half(0) * (_float(b.code(74, i // 16, 4)) + 0.5) * 0.25
    return _negated_if(b.code(34, i, 1), scale * _entry("iq2s", row, i))


def _iq3_s(b: _Block, i: Expr) -> Expr:
    row = b.number(2 + i // 4) | b.code(66, i // 4, 1) << 8
    scale = b.half(0) * _float(b.code(106, i // 32, 4) * 2 + 1)
    return _negated_if(b.code(74, i, 1), scale * _entry("iq3s", row, i))


def _iq1(unit: Expr, scale: Expr, row: Expr, lowered: Expr, i: Expr) -> Expr:
    shift = _negated_if(lowered, sym.const(0.125, float32))
    return unit * _float(scale * 2 + 1) * (_entry("iq1s", row, i) + shift)


def _iq1_s(b: _Block, i: Expr) -> Expr:
    word = b.number(34 + i // 32 * 2, 2)
    row = b.number(2 + i // 8) | _bits(word, i // 8 % 4 * 3, 3) << 8
    return _iq1(b.half(0), _bits(word, 12, 3), row, word >> 15, i)


def _iq1_m(b: _Block, i: Expr) -> Expr:
    nibbles = (b.number(49 + 2 * j) >> 4 << 4 * j for j in range(4))
    unit = _half(sum(nibbles, sym.const(0, int32)))
    scale = _bits(b.number(48 + i // 64 * 2, 2), i // 16 % 4 * 3, 3)
    high = b.code(32, i // 8, 4)
    return _iq1(unit, scale, b.number(i // 8) | (high & 7) << 8, high >> 3, i)


def _tq1_0(b: _Block, i: Expr) -> Expr:
    """A byte is a fraction in base 3. Spans of 32, 16 and 4 bytes give their digits in turn."""
    places = [
        (start + j, 3**digit)
        for start, span, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
        for digit in range(digits)
        for j in range(span)
    ]
    table = constant(places, int32)
    fraction = b.number(sym.as_index(table[i, 0])) * table[i, 1] & 255
    return b.half(52) * _float((fraction * 3 >> 8) - 1)


def _mxfp4(b: _Block, i: Expr) -> Expr:
    scales = constant(np.exp2(np.arange(256) - 128.0), float32)
    return scales[b.number(0)] * _lookup(DOUBLED_FLOAT4, b.code(1, i, 4, 16))


def _nvfp4(b: _Block, i: Expr) -> Expr:
    """Scales are float8 without a sign, halved; its NaN counts as zero."""
    exponent, fraction = np.divmod(np.arange(256) % 128, 8)
    scales = np.where(exponent > 0, 8 + fraction, 2 * fraction) * np.exp2(exponent - 11.0)
    scales[127] = 0
    value = _lookup(DOUBLED_FLOAT4, b.code(4, i, 4, 8))
    return constant(scales, float32)[b.number(i // 16)] * value


# The elements and bytes in a block, and the formula.
_FORMATS: dict[str, tuple[int, int, Callable[[_Block, Expr], Expr]]] = {
    "q1_0": (128, 18, lambda b, i: _negated_if(b.code(2, i, 1), -b.half(0))),
    "q2_0": (64, 18, lambda b, i: b.half(0) * _float(b.code(2, i, 2) - 1)),
    "q4_0": (32, 18, lambda b, i: b.half(0) * _float(b.code(2, i, 4, 16) - 8)),
    "q4_1": (32, 20, lambda b, i: b.half(0) * _float(b.code(4, i, 4, 16)) + b.half(2)),
    "q5_0": (32, 22, lambda b, i: b.half(0) * _float(_five_bits(b, 2, i) - 16)),
    "q5_1": (32, 24, lambda b, i: b.half(0) * _float(_five_bits(b, 4, i)) + b.half(2)),
    "q8_0": (32, 34, lambda b, i: b.half(0) * b.signed(2 + i)),
    "q8_1": (32, 36, lambda b, i: b.half(0) * b.signed(4 + i)),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b, i: _six_bit_affine(b, i, b.code(16, i, 4, 32))),
    "q5_k": (
        256,
        176,
        lambda b, i: _six_bit_affine(b, i, b.code(48, i, 4, 32) | b.code(16, i, 1, 32) << 4),
    ),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b, i: sym.bitcast(b.number(0, 4), float32) * b.signed(4 + i)),
    "iq1_s": (256, 50, _iq1_s),
    "iq1_m": (256, 56, _iq1_m),
    "iq2_xxs": (256, 66, _iq2_xxs),
    "iq2_xs": (256, 74, _iq2_xs),
    "iq2_s": (256, 82, _iq2_s),
    "iq3_xxs": (256, 98, _iq3_xxs),
    "iq3_s": (256, 110, _iq3_s),
    "iq4_nl": (32, 18, lambda b, i: b.half(0) * _lookup(_NONLINEAR, b.code(2, i, 4, 16))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b, i: b.half(64) * _float(b.code(0, i, 2, 32) - 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}

# GGUF's plain floats, which DequantizePacked does not take.
_FLOATS: dict[str, tuple[int, int, Callable[[_Block, Expr], Expr]]] = {
    "f32": (1, 4, lambda b, _: sym.bitcast(b.number(0, 4), float32)),
    "f16": (1, 2, lambda b, _: b.half(0)),
    "bf16": (1, 2, lambda b, _: sym.bitcast(b.number(0, 2) << 16, float32)),
}


def packed_rows(x: Tensor, name: str, length: int) -> Callable[[Expr, Expr], Expr]:
    """The elements of a matrix whose rows are whole blocks, by their row and column."""
    elements, size, formula = (_FORMATS | _FLOATS)[name]
    require(length > 0 and length % elements == 0, f"{length} is not whole blocks of {elements}")
    stride = length // elements * size
    fits = x.dtype is uint8 and x.rank == 2 and sym.equal(x.shape[1], stride)
    require(fits, f"expected rows of {stride} bytes", x)
    payload = view(x, [x.size])
    return lambda row, i: formula(
        _Block(payload, row * stride + i // elements * size), i % elements
    )


@onnx_op("DequantizePacked", since=29)
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = float32.onnx
) -> Tensor:
    family, _, name = format.partition(":")
    require(family == "gguf" and name in _FORMATS, f"the format {format!r} is unknown")
    elements, size, formula = _FORMATS[name]
    dtype = as_dtype(output_dtype)
    require(dtype.is_float, f"cannot dequantize to {dtype}")
    whole = len(shape) > 0 and min(shape) >= 0 and shape[-1] % elements == 0
    require(whole, f"the shape {list(shape)} does not end in whole blocks of {elements}")
    expected = math.prod(shape) // elements * size
    fits = x.dtype is uint8 and x.rank == 1 and sym.equal(x.shape[0], expected)
    require(fits, f"expected a vector of {expected} bytes", x)

    def element(*at: Expr) -> Expr:
        block = sym.ravel([*at[:-1], at[-1] // elements], [*shape[:-1], shape[-1] // elements])
        return sym.cast(formula(_Block(x, block * size), at[-1] % elements), dtype)

    return compute(shape, element)
