"""Matrix products of 16-bit integers, and of 4-bit codes in one blob."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import float32, int16, int32, uint8, uint16, uint32
from onnxite.graph import Tensor, bind, compute, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import view
from onnxite.ops.products.matrices import matmul
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted, integers, require_shape
from onnxite.symbolic import Expr

_SCALE_BYTES, _RUN = 4, 32
_FORMATS = {0: (32, False), 1: (32, True), 2: (64, False)}  # a block's codes; has it a zero point?


@onnx_op("MatMulInteger16", domain=DOMAIN)
def matmul_integer_16(a: Tensor, b: Tensor) -> Tensor:
    require({a.dtype, b.dtype} <= {int16, uint16}, "expected integers of 16 bits", a, b)
    total = uint32 if a.dtype is b.dtype is uint16 else int32
    return matmul(converted(a, total), converted(b, total))


@onnx_op("MatMulFpQ4", domain=DOMAIN)
def matmul_fp_q4(a: Tensor, blob: Tensor, shape: Tensor, *, blk_quant_type: int = 1) -> Tensor:
    """Open in the spec: the blob holds each column's blocks in turn. A block is its scale, any zero
    point, and runs of 32 codes, of which the first 16 are in the low halves of the bytes.
    """
    require(blk_quant_type in _FORMATS, f"blk_quant_type {blk_quant_type} is unknown")
    require(a.dtype is float32 and blob.dtype is uint8, "expected float32 and bytes", a, blob)
    require_shape(shape, "B_shape", 2)
    depth, width = (bind(n, shape) for n in integers(view(shape, [2])))
    require((depth < 2**31) & (width < 2**31), "B_shape is too large", shape)
    size, has_zero = _FORMATS[blk_quant_type]
    header, count = _SCALE_BYTES + has_zero, sym.ceil_div(depth, size)
    require_shape(blob, "B", width * count * (header + size // 2))
    blocks = view(blob, [width, count, header + size // 2])

    def scale(n: Expr, block: Expr) -> Expr:
        first, *rest = (sym.cast(blocks[n, block, i], uint32) << 8 * i for i in range(_SCALE_BYTES))
        return sym.bitcast(sum(rest, first), float32)

    scales = compute([width, count], scale)

    def weight(k: Expr, n: Expr) -> Expr:
        block, half = k // size, _RUN // 2
        byte = blocks[n, block, header + k % size // _RUN * half + k % half]
        code = sym.select(k % _RUN < half, byte & 15, byte >> 4)
        zero = sym.cast(blocks[n, block, _SCALE_BYTES], float32) if has_zero else 8
        return (sym.cast(code, float32) - zero) * scales[n, block]

    return matmul(a, compute([depth, width], weight))
