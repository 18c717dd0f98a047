"""The checked build stops an access out of bounds before it happens, and names its kernel."""

import numpy as np
import pytest

import onnxite
from fuzz.trial import guarded
from onnxite import graph, ops
from onnxite import symbolic as sym
from onnxite.api import compile_with
from onnxite.graph.handwriting import handwritten
from support import assert_matches, random


def checked(function, **types):
    return compile_with(onnxite.trace(function, **types), checked=True, cache=False)


@pytest.mark.parametrize("size", [1, 5, 64, 100_001])
@pytest.mark.parametrize("shift", [-1, 1])
def test_a_stray_read_is_reported_and_not_made(size, shift):
    model = checked(lambda x: graph.compute(x.shape, lambda i: x[i + shift]), x="f32[n]")
    with pytest.raises(onnxite.RunError, match=r"kernel_\w+ .* out of bounds"):
        model(guarded(random(size), at_end=shift > 0))


def test_a_stray_store_is_reported_though_the_algebra_trusts_its_index():
    def write_past_the_end(x):
        def write(b, task, out):
            position = sym.Var("trusted", extent=sym.as_index(4))
            b.define(position, x[0])
            out[position] = 1

        return handwritten(write, [x])

    model = checked(write_past_the_end, x="i64[4]")
    assert model(np.array([3, 0, 0, 0])).tolist() == [3, 0, 0, 1]
    with pytest.raises(onnxite.RunError, match=r"kernel_\w+ .* out of bounds"):
        model(np.array([4, 0, 0, 0]))


def test_the_rows_of_register_tiles_are_checked():
    weights = random(16, 32)

    def product(x):
        w = ops.constant(weights)
        total = lambda i, j: sym.reduce("add", [16], lambda k: x[i + 1, k] * w[k, j])
        return graph.compute((x.shape[0], 32), total)

    model = checked(product, x="f32[n, 16]")
    assert model._program.plan.kernels[0].schedule.startswith("tiles")
    with pytest.raises(onnxite.RunError, match="out of bounds"):
        model(guarded(random(9, 16), at_end=True))


@pytest.mark.parametrize("size", [0, 1, 7, 33])
def test_masked_lanes_and_untaken_branches_are_no_fault(size):
    shifted = lambda x: graph.compute(x.shape, lambda i: sym.branch(i > 0, x[i - 1], 0))
    x = random(size)
    assert_matches(checked(shifted, x="f32[n]")(x), np.pad(x, (1, 0))[:-1])
