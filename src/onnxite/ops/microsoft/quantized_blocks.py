"""ONNX Runtime's operators on weights that are quantized in blocks."""

from __future__ import annotations

from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import as_dtype, bfloat16, float32, int32, uint2, uint4, uint8
from onnxite.graph import Tensor, broadcast_index, compute, constant, require, require_broadcasts
from onnxite.graph.tracer import current
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import transpose
from onnxite.ops.products.matrices import matmul
from onnxite.ops.quantized.gguf import packed_rows
from onnxite.ops.quantized.linear import compute_unfolded, dequantized
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import (
    converted,
    normalize_axis,
    require_all,
    require_shape,
    wrap_index,
)
from onnxite.symbolic import Expr, as_index, ceil_div

_CODES = {2: uint2, 4: uint4, 8: uint8}
# What the codes of bitsandbytes stand for.
_FLOAT4 = [sign * n / 12 for sign in (1, -1) for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NORMAL_FLOAT4 = [
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
]  # fmt: skip
_PACKED_TYPES = {
    0: "f32", 1: "f16", 2: "q4_0", 6: "q5_0", 8: "q8_0", 13: "q5_k", 14: "q6_k", 16: "iq2_xxs",
    17: "iq2_xs", 18: "iq3_xxs", 20: "iq4_nl", 22: "iq2_s", 23: "iq4_xs", 30: "bf16", 42: "q2_0",
}  # fmt: skip


def code_in_byte(byte: Expr, position: Expr, bits: int) -> Expr:
    """The code with this position in a row, from the byte that holds it."""
    return (byte >> sym.cast(position % (8 // bits) * bits, uint8)) & ((1 << bits) - 1)


def _matrix(x: Tensor, rows: int, length: int, bits: int | None = None) -> Tensor:
    """Writers differ on whether these operands are flat. With `bits`, rows are packed in bytes."""
    each = 8 // bits if bits else 1
    stored = ceil_div(length, each)
    require(sym.equal(x.size, rows * stored), f"expected {rows} rows of {stored} elements", x)

    def element(i: Expr, j: Expr) -> Expr:
        value = x[sym.unravel(i * stored + j // each, x.shape)]
        return sym.cast(code_in_byte(value, j, bits), _CODES[bits]) if bits else value

    return compute((rows, length), element)


@onnx_op("MatMulNBits", domain=DOMAIN)
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` is a lower bound: only at 4 may activations be rounded, to 8 bits."""
    current().allow_rounding(accuracy_level == 4)
    require(bits in _CODES, f"bits is {bits}, not 2, 4 or 8")
    require(block_size > 0 and block_size % 8 == 0, f"block_size is {block_size}")
    require(min(K, N) >= 0, "K or N is negative")
    require(not weight_prepacked, "the weights are prepacked for another device")
    require(b.dtype is uint8, "the weights must be packed in uint8", b)
    require(a.rank > 0 and sym.equal(a.shape[-1], K), f"the last dimension is not K, {K}", a)
    if b.size == 0:  # a projection that the model leaves out
        y = compute((*a.shape[:-1], N), lambda *_: 0.0)
    else:
        weights = _weights(b, scales, zeros, groups, (K, N), block_size, bits)
        y = matmul(converted(a, float32), weights)
    if bias is not None:
        require_broadcasts(bias, y.shape, y)
        y += converted(bias, float32)
    return converted(y, a.dtype)


def _weights(
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
    shape: tuple[int, int],
    block_size: int,
    bits: int,
) -> Tensor:
    depth, columns = shape
    blocks = -(-depth // block_size)
    codes = _matrix(packed, columns, blocks * block_size, bits)
    scales = _matrix(scales, columns, blocks)
    if zeros is not None:
        zeros = _matrix(zeros, columns, blocks, bits if zeros.dtype is uint8 else None)
    if groups is not None:
        require(groups.rank == 1 and groups.shape[0] >= depth, "expected K block numbers", groups)
        require_all(groups, lambda g: sym.within(as_index(g), blocks), "a block is out of range")

    def element(k: Expr, n: Expr) -> Expr:
        block = k // block_size if groups is None else groups[k]
        zero = sym.const(2 ** (bits - 1), int32) if zeros is None else zeros[n, block]
        return dequantized(codes[n, k], zero, scales[n, block])

    return compute_unfolded(shape, element)


@onnx_op("MatMulBnb4", domain=DOMAIN)
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: bool = True,
    training_mode: bool = False,
) -> Tensor:
    """The weights are [N, K], cut into blocks as one long row. A byte's high half is first."""
    require(quant_type in (0, 1), f"quant_type is {quant_type}, not 0 (FP4) or 1 (NF4)")
    require(block_size > 0 and min(K, N) >= 0, "block_size, K or N is out of range")
    require(b.dtype is uint8, "the weights must be packed in uint8", b)
    require_shape(b, "B", ceil_div(N * K, 2))
    require_shape(scales, "absmax", ceil_div(N * K, block_size))
    levels = constant(_NORMAL_FLOAT4 if quant_type else _FLOAT4, float32)

    def element(n: Expr, k: Expr) -> Expr:
        i = n * K + k
        return levels[code_in_byte(b[i // 2], i + 1, 4)] * sym.cast(
            scales[i // block_size], float32
        )

    weights = compute((N, K), element)
    y = matmul(converted(a, float32), transpose(weights) if transB else weights)
    return converted(y, a.dtype)


@onnx_op("GatherBlockQuantized", domain=DOMAIN)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index out of range gives zeros. In uint8, codes are packed along the last axis."""
    gathered, blocked = (normalize_axis(axis, data.rank) for axis in (gather_axis, quantize_axis))
    is_packed = data.dtype is uint8
    require(not is_packed or bits in _CODES, f"bits is {bits}, not 2, 4 or 8")
    require(block_size >= 0, "block_size is negative")
    each = 8 // bits if is_packed else 1
    shape = [*data.shape[:-1], data.shape[-1] * each]
    blocks = list(shape)
    blocks[blocked] = ceil_div(shape[blocked], block_size) if block_size else 1
    require(scales.rank == data.rank, "the scales differ in rank from the data", scales, data)
    require_broadcasts(scales, blocks, data)
    if zeros is not None:
        fits = zeros.dtype is data.dtype and zeros.rank == data.rank
        wanted = [*blocks[:-1], ceil_div(blocks[-1], each)]
        fits_blocks = fits and sym.all_of(map(sym.equal, zeros.shape, wanted))
        require(fits_blocks, "expected one zero point for each block", zeros, data)

    def code(x: Tensor, at: Sequence[Expr]) -> Expr:
        return code_in_byte(x[*at[:-1], at[-1] // each], at[-1], bits) if each > 1 else x[at]

    def element(*at: Expr) -> Expr:
        after = gathered + indices.rank
        index = wrap_index(indices[at[gathered:after]], shape[gathered])
        source = [*at[:gathered], index, *at[after:]]
        block = list(source)
        block[blocked] = source[blocked] // block_size if block_size else as_index(0)
        middle = sym.const(2 ** (bits - 1) if is_packed else 0, int32)
        zero = middle if zeros is None else code(zeros, block)
        scale = scales[broadcast_index(scales.shape, blocks, block)]
        value = sym.cast(dequantized(code(data, source), zero, scale), scales.dtype)
        return sym.branch(sym.within(index, shape[gathered]), value, 0)

    return compute((*shape[:gathered], *indices.shape, *shape[gathered + 1 :]), element)


@onnx_op("GatherPacked", domain=DOMAIN)
def gather_packed(
    data: Tensor, indices: Tensor, *, K: int, packed_type: int, output_dtype: int = bfloat16.onnx
) -> Tensor:
    """Rows of a table in one of GGUF's formats. An index out of range gives the first row."""
    require(packed_type in _PACKED_TYPES, f"packed_type {packed_type} is unknown")
    dtype = as_dtype(output_dtype)
    require(dtype.is_float, f"cannot dequantize to {dtype}")
    table = packed_rows(data, _PACKED_TYPES[packed_type], K)
    require((as_index(data.shape[0]) > 0) | sym.equal(indices.size, 0), "there are no rows", data)

    def element(*at: Expr) -> Expr:
        index = as_index(indices[at[:-1]])
        row = as_index(sym.select(sym.within(index, data.shape[0]), index, 0))
        return sym.cast(table(row, at[-1]), dtype)

    return compute((*indices.shape, K), element)
