"""What the passes make of a graph. Values are judged by the evaluator on the graph as traced."""

import numpy as np
import pytest

import onnxite
from onnxite import ops
from onnxite.driver.options import Options
from onnxite.driver.pipeline import optimize
from onnxite.graph import nodes
from onnxite.graph.evaluator import evaluate
from onnxite.target import TARGETS
from support import assert_matches, random

AVX2 = TARGETS["x86-64-v3"]


def weights(*shape, seed=0):
    return ops.constant(random(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5))


def optimized(function, fast_conv=True, **types):
    return optimize(onnxite.trace(function, **types), Options(AVX2, fast_conv=fast_conv))


def kinds(graph):
    return [type(n).__name__ for n in graph.body.nodes if not isinstance(n, nodes.Check)]


def assert_right(function, *arrays, **types):
    graph = onnxite.trace(function, **types)
    model = onnxite.compile(graph)
    got = model.run(dict(zip(types, arrays, strict=True))).values()
    for ours, want in zip(got, evaluate(graph, arrays), strict=True):
        assert_matches(ours, want, atol=1e-4)


def test_opposite_transposes_leave_only_the_copy_to_the_output():
    graph = optimized(
        lambda x: ops.transpose(ops.transpose(x, [1, 2, 0]), [2, 0, 1]), x="f32[a, b, c]"
    )
    assert str(graph).splitlines()[1].endswith("= (i0, i1, i2) -> x[i0, i1, i2]")
    assert kinds(graph) == ["Compute"]


def test_shape_arithmetic_vanishes():
    def split_heads(x):
        leading = ops.slice(ops.shape(x), [0], [2])
        return ops.relu(ops.reshape(x, ops.concat(leading, ops.constant([4, -1]), axis=0)))

    graph = optimized(split_heads, x="f32[b, s, 32]")
    assert graph.outputs[0].type == "f32[b, s, 4, 8]"
    assert len(graph.body.nodes) == 1


def test_constants_fold():
    graph = optimized(lambda x: x + ops.exp(weights(100, 100)), x="f32[100, 100]")
    assert "exp" not in str(graph)


def test_a_constant_that_would_grow_is_not_stored():
    graph = optimized(lambda: ops.expand(weights(8), [1 << 20, 8]))
    assert all(x.size == 8 for node in graph.body.nodes for x in node.inputs())


def test_a_layer_norm_is_one_kernel():
    norm = lambda x: ops.layer_norm(x, weights(96), weights(96, seed=1))
    assert kinds(optimized(norm, x="f32[n, 96]")) == ["Compute"]
    assert_right(norm, random(5, 96), x="f32[n, 96]")


def test_layers_that_are_fused_alike_keep_their_own_constants():
    def layers(x):
        for factors in ([1, 2], [3, 1], [1, 5], [0, 1]):  # a factor of 1 folds away
            scaled = ops.reshape(x, [-1, 1]) * ops.constant(np.float32(factors))
            x = ops.softmax(ops.exp(ops.gather(scaled, ops.constant(np.int64(0)), axis=1)))
        return x

    assert_right(layers, random(50), x="f32[50]")


def test_layers_that_differ_only_in_what_they_share_are_fused_apart():
    def layers(x, y):
        return ops.exp(x + y) * x, ops.exp(x + y * 2) * y, ops.exp(y + x) * x

    assert_right(layers, random(9), random(9, seed=1), x="f32[n]", y="f32[n]")


@pytest.mark.parametrize("is_centred", [False, True])
def test_a_spelled_out_norm_after_a_product_is_one_kernel(is_centred):
    def layer(x):
        y = ops.matmul(x, weights(96, 96)) + x
        y = y - ops.reduce_mean(y, [-1]) if is_centred else y
        return y / ops.sqrt(ops.reduce_mean(y * y, [-1]) + 1e-5)

    assert kinds(optimized(layer, x="f32[n, 96]")) == ["PackedProduct", "Compute"]
    assert_right(layer, random(5, 96), x="f32[n, 96]")


def test_bias_activation_and_residual_are_the_epilogue_of_a_product():
    def block(x):
        y = ops.matmul(x, weights(64, 64)) + weights(64)
        return y * (ops.erf(y) + 1) + x

    assert kinds(optimized(block, x="f32[n, 64]")) == ["PackedProduct"]
    assert_right(block, random(7, 64), x="f32[n, 64]")


def test_a_value_with_two_readers_is_computed_once():
    def both(x):
        y = ops.exp(x)
        return y + 1, y * 2

    assert str(optimized(both, x="f32[n]")).count("exp") == 1


def test_products_of_one_input_become_one():
    def three(x):
        q, k, v = (ops.matmul(x, weights(32, n, seed=n)) + weights(n) for n in (48, 16, 24))
        return ops.reduce_max(q, [1]), ops.reduce_max(k, [1]), ops.reduce_max(v, [1])

    assert kinds(optimized(three, x="f32[n, 32]")).count("PackedProduct") == 1
    assert_right(three, random(9, 32), x="f32[n, 32]")


def test_convolutions_are_channels_last_between_input_and_output():
    def two(x):
        return ops.conv(ops.relu(ops.conv(x, weights(16, 16, 1, 1))), weights(8, 16, 1, 1))

    graph = optimized(two, x="f32[1, 16, 9, 9]")
    assert [order[-1] for order in graph.layouts.values()] == [1, 1, 1]
    assert graph.outputs[0] not in graph.layouts


def attention(q, k, v):
    scores = ops.matmul(q, ops.transpose(k, [0, 1, 3, 2])) * 0.25
    return ops.matmul(ops.softmax(scores), v)


def test_attention_never_stores_its_scores():
    types = {"q": "f32[b, 4, s, 16]", "k": "f32[b, 4, t, 16]", "v": "f32[b, 4, t, 16]"}
    stored = [x.type for n in optimized(attention, **types).body.nodes for x in n.outputs]
    assert "f32[b, 4, s, t]" not in stored
    assert_right(
        attention, random(2, 4, 45, 16), random(2, 4, 19, 16), random(2, 4, 19, 16, seed=1), **types
    )


@pytest.mark.parametrize(("stride", "size"), [(1, 1), (1, 61), (2, 2), (2, 75)])
def test_an_inverted_residual_block_is_one_chain(stride, size):
    def block(x):
        wide = ops.relu(ops.conv(x, weights(96, 16, 1, 1)))
        depthwise = weights(96, 1, 3, 3)
        mixed = ops.conv(wide, depthwise, group=96, pads=[1] * 4, strides=[stride] * 2)
        return ops.transpose(ops.conv(ops.relu(mixed), weights(24, 96, 1, 1)), [0, 2, 3, 1])

    assert kinds(optimized(block, x="f32[n, 16, h, w]")) == ["Chain"]
    assert_right(block, random(2, 16, size, 67), x="f32[n, 16, h, w]")


def test_fast_conv_decides_on_winograd():
    conv = lambda x: ops.conv(x, weights(64, 64, 3, 3), pads=[1] * 4)
    assert "Winograd" in kinds(optimized(conv, x="f32[1, 64, 28, 28]"))
    x, graph = random(1, 64, 28, 28), onnxite.trace(conv, x="f32[1, 64, 28, 28]")
    profile = onnxite.compile(graph, fast_conv=False).profile({"x": x})
    assert "tiles" in repr(profile.kernels) and "winograd" not in repr(profile.kernels)
