"""A log-softmax that a model spells out keeps the probabilities that are nearly 1."""

import numpy as np
import pytest

from onnxite import ops
from support import assert_matches, compiled, random


def log_sum(x, y):
    return ops.log(ops.reduce_sum(ops.exp(x - ops.reduce_max(y, [1])), [1]))


def test_small_terms_are_kept_and_ties_counted():
    x = np.float32([[0, -30, -40], [5, 5, -1], [-np.inf, 2, -np.inf], [np.nan, 1, 0]])
    got = compiled(lambda x: log_sum(x, x), x="f32[m, n]")(x)
    want = np.float32([[np.exp(-30) + np.exp(-40)], [np.log(2 + np.exp(-6))], [0], [np.nan]])
    assert_matches(got, want, rtol=1e-6, atol=0)


@pytest.mark.parametrize("offset", [-3, 40])
def test_the_maximum_may_be_another_tensors(offset):
    x, y = random(4, 19), random(4, 19, seed=1) + np.float32(offset)
    want = np.log(np.exp(x - y.max(1, keepdims=True)).sum(1, keepdims=True))
    assert_matches(compiled(log_sum, x="f32[m, n]", y="f32[m, n]")(x, y), want)
