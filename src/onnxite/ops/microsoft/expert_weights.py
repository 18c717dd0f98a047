"""The forms in which a mixture's experts keep their matrices."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnxite import symbolic as sym
from onnxite.dtypes import float32, int8, int32, uint2, uint4, uint8
from onnxite.graph import Tensor, constant, require
from onnxite.graph.evaluator import deferred
from onnxite.graph.primitives import define, is_constant
from onnxite.graph.tensor import stored
from onnxite.ops.microsoft.quantized_blocks import code_in_byte
from onnxite.ops.movement.reshaping import view
from onnxite.ops.quantized.gguf import DOUBLED_FLOAT4
from onnxite.ops.quantized.linear import dequantized
from onnxite.ops.support.operands import require_shape
from onnxite.symbolic import Dim, Expr, as_index, ceil_div, product

_CODES = {2: uint2, 3: uint4, 4: uint4, 8: uint8}
_TILE = 64  # the inputs of one output that stay together in prepacked weights

# By expert, output and input.
Element = Callable[[Expr, Expr, Expr], Expr]


class Matrices(NamedTuple):
    """A matrix for each expert, as it is stored."""

    data: Tensor
    outputs: Dim
    inputs: Dim
    bits: int


def matrices(data: Tensor, hidden: Dim, bits: int, *, is_first: bool) -> Matrices:
    """Old files give the shape as [experts, inputs, outputs], for the same order in memory."""
    require(data.rank == 3, "expected a matrix for each expert", data)
    require(as_index(hidden) > 0, "the tokens are empty")
    other = product(data.shape[1:]) * data.dtype.bits // bits // hidden
    outputs, inputs = (other, hidden) if is_first else (hidden, other)

    def has_shape(rows: Dim, length: Dim) -> Expr:
        is_as_long = sym.equal(data.shape[2] * data.dtype.bits, length * bits)
        return sym.equal(data.shape[1], rows) & is_as_long

    fits = has_shape(outputs, inputs) | has_shape(inputs, outputs)
    require(fits, "the experts' weights do not fit the tokens", data, hidden)
    require(sym.equal(inputs * bits % 8, 0), "a row of weights is not whole bytes", data)
    rows = view(data, [data.shape[0], outputs, inputs * bits // data.dtype.bits])
    return Matrices(rows, outputs, inputs, bits)


def float_weights(m: Matrices) -> Element:
    return lambda *at: sym.cast(m.data[at], m.data.dtype.wide)


def _code(x: Tensor, bits: int, *at: Expr) -> Expr:
    """The last axis is a stream of codes, lowest bits first."""
    *row, i = at
    if 8 % bits == 0:
        return code_in_byte(x[*row, i // (8 // bits)], i, bits)
    low, high = (sym.cast(x[*row, bit // 8], int32) for bit in (i * bits, (i + 1) * bits - 1))
    return ((low | high << 8) >> sym.cast(i * bits % 8, int32)) & ((1 << bits) - 1)


def _prepacked_place(m: Matrices, n: Expr, k: Expr) -> tuple[Expr, Expr]:
    """CUDA's order: a few outputs take turns by tiles, and each 16 bytes are transposed."""
    together, span = 16 // m.bits, 128 // m.bits
    within = k % _TILE // span * span + k % 8 * (span // 8) + k % span // 8
    position = (k // _TILE * together + n % together) * _TILE + within
    return n // together * together + position // m.inputs, position % m.inputs


def _codes(m: Matrices, *, is_prepacked: bool = False) -> Element:
    """Constant ones are unpacked now, so that a product can find whole blocks of them."""

    def code(e: Expr, n: Expr, k: Expr) -> Expr:
        place = _prepacked_place(m, n, k) if is_prepacked else (n, k)
        return sym.cast(_code(m.data, m.bits, e, *place), _CODES[m.bits])

    unpacking = define([m.data.shape[0], m.outputs, m.inputs], code)
    if not is_constant(unpacking):
        return code
    codes = stored(deferred(unpacking))
    return lambda *at: codes[at]


def _block_length(m: Matrices, scales: Tensor, stated: int = 0) -> Dim:
    """There is a scale for each output, or for each block of its inputs. Where the length of a
    block is `stated`, the last may be shorter.
    """
    require(m.data.dtype is uint8, "expected uint8 codes", m.data)
    require(scales.rank in (2, 3), "the scales' rank is wrong", scales)
    require_shape(scales, "a scale", m.data.shape[0], m.outputs, *scales.shape[2:])
    blocks = scales.shape[2] if scales.rank == 3 else 1
    require(as_index(blocks) > 0, "there are no scales", scales)
    if stated > 0 and scales.rank == 3:
        fits = sym.equal(blocks, ceil_div(m.inputs, stated))
        require(fits, f"the scales do not fit blocks of {stated}", m.data, scales)
        return stated
    require(sym.equal(m.inputs % blocks, 0), "the blocks do not divide a row", m.data, scales)
    return m.inputs // blocks


def integer_weights(
    m: Matrices, scales: Tensor, zeros: Tensor | None, *, block_size: int, is_prepacked: bool
) -> Element:
    block, bits = _block_length(m, scales, block_size), m.bits
    require(zeros is None or zeros.dtype is uint8, "expected uint8 zero points")
    require_shape(zeros, "a zero point", *scales.shape[:-1], ceil_div(scales.shape[-1] * bits, 8))
    if is_prepacked:
        require(bits in (2, 4), f"prepacked weights of {bits} bits are not supported")
        is_tiled = sym.equal(m.inputs % _TILE, 0) & sym.equal(m.outputs % (16 // bits), 0)
        require(is_tiled, "the prepacked weights are not whole tiles", m.data)
    code = _codes(m, is_prepacked=is_prepacked)

    def weight(e: Expr, n: Expr, k: Expr) -> Expr:
        place = (e, n, k // block)[: scales.rank]
        zero = sym.const(2 ** (bits - 1), int32) if zeros is None else _code(zeros, bits, *place)
        return dequantized(code(e, n, k), zero, scales[place])

    return weight


def float4_weights(m: Matrices, scales: Tensor, factors: Tensor | None) -> Element:
    """MXFP4 and NVFP4. Doubled, their values are integers, which products keep quantized."""
    require(m.bits == 4, f"FP4 weights cannot have {m.bits} bits")
    block, doubled = _block_length(m, scales), constant(DOUBLED_FLOAT4, int8)
    require_shape(factors, "a global scale", m.data.shape[0])
    nibble = _codes(m)

    def weight(e: Expr, n: Expr, k: Expr) -> Expr:
        scale = sym.cast(scales[(e, n, k // block)[: scales.rank]], float32) * 0.5
        code = doubled[sym.cast(nibble(e, n, k), int32)]
        return dequantized(
            code, sym.const(0, int32), scale if factors is None else scale * factors[e]
        )

    return weight
