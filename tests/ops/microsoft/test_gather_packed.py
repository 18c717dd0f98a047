"""Embeddings in GGUF's formats, against ONNX Runtime."""

import numpy as np
import pytest

from support.arrays import U8, codes
from support.nodes import Fixed, check

# The bytes that 256 elements take, by the format's number.
ROW_BYTES = {0: 1024, 1: 512, 2: 144, 6: 176, 8: 272, 13: 176, 14: 210, 16: 66, 17: 74, 18: 98}
ROW_BYTES |= {20: 144, 22: 82, 23: 136, 30: 512, 42: 72}


@pytest.mark.parametrize(("kind", "size"), ROW_BYTES.items())
def test_rows_are_unpacked_and_wild_indices_give_the_first(kind, size):
    table, indices = Fixed(codes(U8, 3, 2 * size)), np.array([[2, -1], [3, 1]], np.int32)
    options = {"K": 512, "packed_type": kind, "output_dtype": 1, "symbolic": True}
    check("com.microsoft:GatherPacked", table, indices, **options)
