"""Operands that would lead a kernel out of its memory are refused."""

import numpy as np
import pytest

from onnxite import OnnxiteError
from support import random
from support.nodes import run


def test_offsets_whose_differences_wrap():
    offsets = np.array([0, 2**62 + 2**40, -(2**62), 4])
    operands = random(4, 2), random(2, 1, 2), offsets, None, random(3, 2, 1)
    with pytest.raises(OnnxiteError, match="the offsets are out of range"):
        run("com.microsoft:VarlenCausalConvWithState", *operands, outputs=2)


def test_weights_for_one_of_two_directions():
    cell = random(1, 1, 2), random(1, 8, 5), random(1, 8, 2), *[None] * 5
    attention = random(1, 2, 4), random(1, 3, 4), random(1, 4), random(1, 1, 3)
    options = {"hidden_size": 2, "direction": "bidirectional", "symbolic": True}
    with pytest.raises(OnnxiteError, match="weights for 2 direction"):
        run("com.microsoft:AttnLSTM", *cell, *attention, **options)
