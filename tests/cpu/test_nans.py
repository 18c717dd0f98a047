"""The thread count does not choose between two NaNs, and a NaN that is moved keeps its bits."""

import numpy as np
import pytest

import onnxite
from fuzz.trial import with_nans
from onnxite import ops
from onnxite.cpu.chains.nodes import Chain
from onnxite.driver.options import Options
from onnxite.driver.pipeline import optimize
from onnxite.dtypes import float64
from onnxite.graph.tensor import stored
from onnxite.ops.elementwise.casting import bit_cast
from onnxite.symbolic import const
from onnxite.target import host
from support import random

ENDINGS = {
    "as is": lambda y: y,
    "as bits": lambda y: bit_cast(y, to="int32"),
    "as float16": lambda y: ops.cast(y, "float16"),
    "as float4": lambda y: ops.cast(ops.cast(y, "float4_e2m1fn"), "float32"),
}


def salted(*shape, seed):
    return with_nans(random(*shape, seed=seed), np.random.default_rng(seed), share=0.5)


def chained(function, **types):
    graph = onnxite.trace(function, **types)
    assert any(isinstance(n, Chain) for n in optimize(graph, Options(host())).body.nodes)
    return graph


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("weigh", [ops.softmax, ops.tanh], ids=["attention", "a chain"])
def test_two_products_give_the_same_nans_on_any_threads(weigh, ending):
    def products(q, k, v):
        return ENDINGS[ending](ops.matmul(weigh(ops.matmul(q, k)), v))

    trace = onnxite.trace if weigh is ops.softmax else chained
    graph = trace(products, q="f32[1, s, 16]", k="f32[16, t]", v="f32[t, 16]")
    feeds = salted(1, 47, 16, seed=1), salted(16, 19, seed=2), salted(19, 16, seed=3)
    assert len({onnxite.compile(graph, threads=n)(*feeds).tobytes() for n in (1, 2, 3, 5)}) == 1


def test_a_chain_settles_the_nans_it_computes_and_keeps_those_it_moves():
    def flattened(keep, x, y, shape):
        return ops.reshape(ops.where(keep, x, x + y), shape)

    graph = chained(flattened, keep="bool[n, 1]", x="f32[n, 1]", y="f32[n, 1]", shape="i64[1]")
    x, y, keep = salted(63, 1, seed=1), salted(63, 1, seed=2), random(63, 1, seed=3) > 0
    want = np.where(keep, x, np.where(np.isnan(x + y), np.float32("nan"), x + y))
    for threads in (1, 2, 3):
        assert onnxite.compile(graph, threads=threads)(keep, x, y, [-1]).tobytes() == want.tobytes()


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [("float32", 0x7F80_0001), ("float32", 0xFFC0_0123), ("float16", 0xFE12), ("float64", -1)],
)
def test_a_constant_nan_keeps_its_bits(dtype, bits):
    whole = f"u{np.dtype(dtype).itemsize}"
    want = np.array(bits).astype(whole)

    def moved(keep, x):
        nan = stored(want.view(dtype))
        return bit_cast(nan, to=want.dtype.name), ops.where(keep, nan, x)

    feeds = np.ones(3, bool), np.zeros(3, dtype)
    graph = onnxite.trace(moved, keep="bool[n]", x=f"{dtype}[n]")
    folded, chosen = onnxite.compile(graph)(*feeds)
    assert folded == want
    assert (chosen.view(whole) == want).all()


def test_a_nan_in_a_formula_does_not_depend_on_earlier_ones():
    earlier = const(-np.nan, float64)
    assert not np.signbit(const(np.nan, float64).value)
    assert not np.signbit(earlier.value)
