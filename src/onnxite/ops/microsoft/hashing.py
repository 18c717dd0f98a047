"""The 32-bit MurmurHash3, which feature hashers use."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import int32, string, uint32, uint64
from onnxite.graph import Tensor, elementwise, host, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.registry import onnx_op
from onnxite.symbolic import Expr


def _rotated(word: Expr, by: int) -> Expr:
    return (word << by) | (word >> 32 - by)


def _hash_of_number(value: Expr, seed: int) -> Expr:
    """Of its little-endian bytes."""
    size = value.dtype.itemsize
    bits = sym.bitcast(value, uint32 if size == 4 else uint64)
    state: Expr = sym.const(seed, uint32)
    for shift in range(0, 8 * size, 32):
        word = _rotated(sym.cast(bits >> shift, uint32) * 0xCC9E_2D51, 15) * 0x1B87_3593
        state = _rotated(state ^ word, 13) * 5 + 0xE654_6B64
    state ^= size
    for shift, factor in ((16, 0x85EB_CA6B), (13, 0xC2B2_AE35)):
        state = (state ^ (state >> shift)) * factor
    return state ^ (state >> 16)


@onnx_op("MurmurHash3", domain=DOMAIN)
def murmur_hash(x: Tensor, *, seed: int = 0, positive: bool = True) -> Tensor:
    seed %= 1 << 32
    if x.dtype is string:
        (hashes,) = host("microsoft.murmur_hash", [x], [(uint32, x.shape)], {"seed": seed})
    else:
        require(x.dtype.bits in (32, 64), "expected strings, or numbers of 32 or 64 bits", x)
        hashes = elementwise(lambda value: _hash_of_number(value, seed), x)
    return hashes if positive else elementwise(lambda word: sym.bitcast(word, int32), hashes)
