"""Programs that random ones seldom come near: hashing, negative divisors, and long repetitions."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxite
from onnxite import ops
from onnxite import symbolic as sym
from onnxite.api import compile_with
from onnxite.driver.compiler import build
from onnxite.driver.options import Options
from onnxite.graph.primitives import compute, concat
from onnxite.target import host
from support import assert_agrees, assert_matches, compiled, make_model, random


def of_positions(formula, size):
    """formula(i) + x[i], so that it is not folded."""
    model = compiled(lambda x: compute(x.shape, lambda i: formula(i) + x[i]), x=f"int64[{size}]")
    return lambda count: model(np.zeros(count, np.int64))


@pytest.mark.parametrize("formula", [lambda i: i % -4, lambda i: i // -4])
def test_an_axis_is_not_split_by_a_negative_divisor(formula):
    assert_matches(of_positions(formula, 64)(64), formula(np.arange(64)))


@pytest.mark.parametrize("size", [20000, "n"])
def test_a_power_of_a_position_wraps(size):
    formula = lambda i: i * i * i * i * i % 7
    assert_matches(of_positions(formula, size)(20000), formula(np.arange(20000)))


def test_cropping_again_and_again_keeps_a_size_simple():
    n = size = sym.symbol("n")
    for _ in range(50):
        size = sym.maximum(size - 1, 0)
    assert size is sym.maximum(n - 50, 0)

    nodes = [make_node("Slice", [f"x{i}", "start", "end"], [f"x{i + 1}"]) for i in range(50)]
    bounds = {"start": np.array([1]), "end": np.array([2**63 - 1])}
    model = make_model(nodes, {"x0": random(1)}, ["x50"], bounds, symbolic=["x0"])
    assert_agrees(model, *[{"x0": random(count)} for count in (0, 49, 50, 70)])


def test_parts_of_one_shape_share_the_kernel_that_copies_them():
    graph = onnxite.trace(lambda a, b: concat([a, b] * 10, 1), a="float32[n,3]", b="float32[n,3]")
    kernels = build(graph, Options(host())).plan.kernels
    assert len(kernels) == 20 and len({kernel.function for kernel in kernels}) == 1
    a, b = random(5, 3), random(5, 3, seed=1)
    assert_matches(onnxite.compile(graph)(a, b), np.concatenate([a, b] * 10, 1))


def test_a_size_may_be_a_long_sum():
    parts = {f"x{i}_": random(i % 3) for i in range(21)}
    node = make_node("Concat", list(parts), ["y"], axis=0)
    assert_agrees(make_model([node], parts, ["y"], symbolic=parts), parts)


def test_a_product_may_choose_what_its_epilogue_reads():
    def looked_up(x, w, table):
        scores = ops.matmul(x, w)
        return compute(
            scores.shape, lambda i, j: table[i, sym.as_index(sym.select(scores[i, j] > 0, 1, 0)), j]
        )

    x, w, table = random(20, 8), random(8, 32), random(20, 2, 32)
    model = compiled(looked_up, x="float32[20,8]", w="float32[8,32]", table="float32[20,2,32]")
    assert_matches(model(x, w, table), np.where(x @ w > 0, table[:, 1], table[:, 0]))


@pytest.mark.parametrize("rows", [300_000, "n"])
def test_a_long_sum_down_columns_keeps_its_accuracy(rows):
    def sums_and_peaks(x):
        down = lambda combiner, j: sym.reduce(combiner, x.shape[:1], lambda k: x[k, j])
        return compute([16], lambda j: down("add", j) - down("max", j))

    model = compiled(sums_and_peaks, x=f"float32[{rows},16]")
    for count in (300_000, 1025, 1024, 2) if rows == "n" else (rows,):
        x = np.full((count, 16), 0.3, np.float32)
        x[count // 2] = 9
        assert_matches(model(x), np.full(16, 0.3 * (count - 1), np.float32), rtol=3e-5)


def test_long_sums_along_rows_and_in_tiles_keep_their_accuracy():
    x = np.full((32, 1 << 17), 0.3, np.float32)
    summed = lambda x: compute([], lambda: sym.reduce("add", x.shape, lambda *k: x[k]))
    total = compiled(summed, x=f"float32[32,{1 << 17}]")(x)
    assert_matches(total, np.float32(0.3 * x.size), rtol=3e-5)

    gram = compiled(ops.matmul, a=f"float32[32,{1 << 17}]", b=f"float32[{1 << 17},32]")(x, x.T)
    assert_matches(gram, np.full((32, 32), 0.09 * (1 << 17), np.float32), rtol=1e-4)


def test_a_tensor_that_is_always_empty_gets_no_kernel():
    def layer(x, y):
        joined = ops.concat(x, y, axis=1)
        return ops.matmul(joined, ops.constant(random(32, 25))) + ops.constant(random(25))

    graph = onnxite.trace(layer, x="f32[2, m, 0, 32]", y="f32[2, n, 0, 32]")
    assert build(graph, Options(host(), checked=True)).plan.kernels == ()
    assert onnxite.compile(graph)(random(2, 3, 0, 32), random(2, 1, 0, 32)).shape == (2, 4, 0, 25)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_rows_share_the_widening_of_half_precision_weights(threads):
    w = random(5000, 43, dtype=np.float16)
    graph = onnxite.trace(
        lambda x: ops.matmul(x, ops.cast(ops.constant(w), "float32")), x="f32[n, 5000]"
    )
    model = compile_with(graph, threads=threads, checked=True)
    for x in (random(rows, 5000) for rows in (1, 7, 40, 300)):
        assert_matches(model(x), x @ w.astype(np.float32), atol=1e-3)
