"""The 32-bit MurmurHash3 of strings."""

from __future__ import annotations

import numpy as np

from onnxite.dtypes import Array
from onnxite.host import host_op

_WORD = (1 << 32) - 1


def _rotated(word: int, by: int) -> int:
    return (word << by | word >> 32 - by) & _WORD


def _hash(content: bytes, state: int) -> int:
    for start in range(0, len(content), 4):
        word = int.from_bytes(content[start : start + 4], "little")
        state ^= _rotated(word * 0xCC9E_2D51 & _WORD, 15) * 0x1B87_3593 & _WORD
        if start + 4 <= len(content):  # a last, short word is not stirred in
            state = (_rotated(state, 13) * 5 + 0xE654_6B64) & _WORD
    state ^= len(content) & _WORD
    for shift, factor in ((16, 0x85EB_CA6B), (13, 0xC2B2_AE35)):
        state = (state ^ state >> shift) * factor & _WORD
    return state ^ state >> 16


@host_op("microsoft.murmur_hash")
def murmur_hash(x: Array, *, seed: int) -> Array:
    return np.array([_hash(text.encode(), seed) for text in x.flat], np.uint32).reshape(x.shape)
