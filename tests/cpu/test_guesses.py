"""A size that is only guessed at decides no schedule for good."""

import numpy as np
import pytest

import onnxite
from onnxite import graph, ops
from onnxite.graph.evaluator import evaluate
from onnxite.ops.products.einsum import einsum
from onnxite.ops.vision.pooling import max_pool
from support import assert_matches, compiled, random
from support.nodes import Fixed, check


def schedules_run(model, *arrays):
    feeds = {info.name: x for info, x in zip(model.inputs, arrays, strict=True)}
    return [(k.schedule, k.result) for k in model._profile(feeds, 0).kernels]


def test_the_rows_that_arrive_choose_a_product():
    model = compiled(lambda a, b: ops.matmul(a, ops.transpose(b)), a="f32[m, 40]", b="f32[n, 40]")
    ways = {1: "pointwise", 3: "unrolled", 5: "m columns", 70: "n columns"}
    for rows, way in ways.items():
        a, b = random(rows, 40), random(90, 40, seed=1)
        assert_matches(model(a, b), a @ b.T)
        assert any(way in schedule for schedule, _ in schedules_run(model, a, b))


def test_the_sizes_that_arrive_order_an_einsum():
    def f(a, b, c):
        return einsum(a, b, c, equation="ij,jk,kl->il")

    model = compiled(f, a="f32[i, j]", b="f32[j, k]", c="f32[k, l]")
    for first, last, between in (50, 2, "f32[j, l]"), (2, 50, "f32[i, k]"):
        a, b, c = random(first, 30), random(30, 30), random(30, last)
        assert_matches(model(a, b, c), a @ b @ c, atol=1e-4)
        assert between in [result for _, result in schedules_run(model, a, b, c)]


def test_a_matrix_of_any_height_is_turned_in_squares():
    model = compiled(ops.transpose, x="f32[a, b]")
    assert "transposing" in model._program.plan.kernels[0].schedule
    for shape in (1, 40), (15, 16), (16, 1), (37, 1050):
        assert np.array_equal(model(x := random(*shape)), x.T)


@pytest.mark.parametrize(("size", "groups"), [(2, 11), (4, 5), (8, 3)])
def test_small_groups_fill_whole_vectors(size, groups):
    def f(x):
        mix = ops.constant(random(size * groups, size * groups, 1, 1) / 4)
        weights = ops.constant(random(size * groups, size, 3, 3) / 4)
        return ops.conv(ops.conv(ops.conv(x, mix), weights, group=groups, pads=[1] * 4), mix)

    x, kind = random(2, size * groups, 5, 11), f"f32[n, {size * groups}, h, w]"
    assert_matches(compiled(f, x=kind)(x), evaluate(onnxite.trace(f, x=kind), [x])[0], atol=1e-4)


@pytest.mark.parametrize("symbolic", [False, True])
def test_wide_windows(symbolic):
    x, window = random(2, 3, 13, 37), {"kernel_shape": [13, 7], "pads": [6, 3, 6, 3]}
    for op in ("MaxPool", "AveragePool"):
        check(op, x, symbolic=symbolic, **window)
    check("Conv", x, Fixed(random(3, 1, 13, 7)), group=3, symbolic=symbolic, **window)
    huge = {"kernel_shape": [900, 900], "strides": [900, 900], "ceil_mode": 1}
    check("AveragePool", x, symbolic=symbolic, **huge)


def test_a_group_is_read_whole_beside_a_ragged_end():
    def f(x):
        def element(i, j):
            return x[i, j] - x[i, j // 4 * 4 + 3]

        return graph.compute([3, 10], element)

    x = random(3, 12)
    assert_matches(compiled(f, x="f32[3, 12]")(x), (x - x[:, 3::4].repeat(4, 1))[:, :10])


def test_a_chain_may_hold_a_sum_whose_length_follows_its_position():
    def f(x):
        pooled = max_pool(x, [5000], pads=[2500, 2499])
        return ops.conv(pooled, ops.constant(np.ones((16, 16, 1), np.float32)))

    x = random(1, 16, 9)
    assert_matches(compiled(f, x="f32[1, 16, n]")(x), np.full((1, 16, 9), x.max(2).sum()))


def test_a_signal_that_strides_shrink_is_guessed_to_be_long():
    w = random(8, 1, 400) / 20

    def likeness(x):
        frames = ops.conv(x, ops.constant(w), strides=[320])
        return ops.matmul(ops.transpose(frames, [0, 2, 1]), frames)

    model, x = compiled(likeness, x="f32[b, 1, n]"), random(1, 1, 9000)
    frames = np.lib.stride_tricks.sliding_window_view(x[0, 0], 400)[::320] @ w[:, 0].T
    assert_matches(model(x), (frames @ frames.T)[None], atol=1e-4)
    assert sum("tiles" in schedule for schedule, _ in schedules_run(model, x)) == 2
