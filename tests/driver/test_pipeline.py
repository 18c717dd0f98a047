"""Each pass has a witness: a graph that comes out right with it, and wrong without it."""

from dataclasses import replace

import numpy as np
import pytest

import onnxite
from onnxite import ops
from onnxite.driver import compiler, pipeline
from onnxite.driver.options import Options
from onnxite.graph import limits, nodes
from onnxite.ops.quantized.linear import dequantize, quantize
from onnxite.ops.reductions.scans import cumsum
from onnxite.target import TARGETS
from onnxite.tuning import Tuning
from support import random

OPTIONS = Options(TARGETS["x86-64-v3"])
NAMES = [step.name for step in pipeline.PASSES]


def weights(*shape, seed=0):
    return ops.constant(random(*shape, seed=seed))


def product(x):
    return ops.matmul(x, weights(64, 64))


def two_products(x):
    return product(product(x))


def quantized_product(x):
    scale, codes = ops.constant(np.float32(0.1)), ops.constant(np.ones((64, 64), np.int8))
    return ops.matmul(dequantize(x, scale), dequantize(codes, scale))


def requantized_product(x):
    return quantize(quantized_product(x), ops.constant(np.float32(0.3)))


def with_unused_reader(x):
    y = ops.exp(x)
    cumsum(y, 0)
    return y + 1


def with_arm_that_folds_away(x):
    top = ops.reduce_max(ops.transpose(weights(100, 100)), [0, 1])
    return ops.where(ops.less(top, 0.0), cumsum(x, 0), x)


def siblings(x):
    return [ops.softmax(ops.matmul(x, weights(64, 32, seed=seed))) for seed in range(2)]


def convolution(x):
    return ops.conv(x, weights(64, 64, 3, 3), pads=[1] * 4)


def attention(x):
    return ops.matmul(ops.softmax(ops.matmul(x, ops.transpose(x, [0, 2, 1]))), x)


def attention_to_a_cache(x):
    keys = ops.concat(x, weights(2, 1, 16), axis=1)
    scores = ops.matmul(ops.tanh(keys), ops.transpose(keys, [0, 2, 1]))
    return keys, ops.matmul(ops.softmax(scores), keys)


def log_sum_exp(x):
    return ops.log(ops.reduce_sum(ops.exp(x - ops.reduce_max(x, [1])), [1]))


def shows(text, times=1):
    return lambda graph: str(graph).count(text) == times


def has_nodes(count):
    return lambda graph: sum(not isinstance(n, nodes.Check) for n in graph.body.nodes) == count


def folds(x):
    return x + ops.exp(weights(100, 100))


WITNESSES = {
    "count-weights": (folds, "f32[100, 100]", shows("exp", 0)),
    "logarithms": (log_sum_exp, "f32[m, n]", shows("log1p")),
    "prune": (with_unused_reader, "f32[8]", has_nodes(1)),
    "precisions": (product, "f32[n, 64]", shows("q8x64")),
    "integers": (quantized_product, "i8[n, 64]", shows("f32((total")),
    "last-rows": (product, "f32[n, 64]", lambda graph: graph.outputs[0].shape == (1, 64)),
    "states": (attention_to_a_cache, "f32[2, s, 16]", lambda graph: bool(graph.states)),
    "fold": (folds, "f32[100, 100]", shows("exp", 0)),
    "fuse": (lambda x: ops.exp(x) + 1, "f32[8]", has_nodes(1)),
    "fold-views": (lambda x: ops.exp(ops.transpose(weights(100, 90))), "f32[8]", shows("exp", 0)),
    "requantize": (requantized_product, "i8[n, 64]", shows(" / ", 0)),
    "isolate": (lambda x: x, "f32[8]", has_nodes(1)),
    "siblings": (siblings, "f32[n, 64]", shows("product(")),
    "products": (product, "f32[n, 64]", shows("product(")),
    "layout": (convolution, "f32[1, 64, 9, 9]", lambda graph: bool(graph.layouts)),
    "pack": (product, "f32[n, 64]", shows("in panels of")),
    "prune-folded": (with_arm_that_folds_away, "f32[m, n]", has_nodes(1)),
    "winograd": (convolution, "f32[1, 64, 28, 28]", shows("winograd")),
    "attention": (attention, "f32[b, s, 16]", shows("attention")),
    "caches": (attention_to_a_cache, "f32[2, s, 16]", lambda graph: graph.inputs[0].rank > 3),
    "narrow": (product, "f32[n, 64]", shows("q8x64")),
    "deep-products": (
        lambda x: ops.matmul(x, weights(9000, 16)),
        "f32[8, 9000]",
        shows("product(", 2),
    ),
    "long-sums": (lambda x: ops.reduce_sum(x, [0]), "f32[100000]", has_nodes(3)),
    "chains": (two_products, "f32[b, s, 64]", shows("chain along")),
    "nans": (two_products, "f32[b, s, 64]", shows("nan")),
}
SETTINGS = {
    "precisions": {"tuning": Tuning("int8")},
    "last-rows": {"last_rows": ("output0",)},
    "states": {"state": {"x": "output0"}},
    "caches": {"state": {"x": "output0"}},
    "narrow": {"tuning": Tuning("int8")},
}


@pytest.mark.parametrize("name", NAMES)
def test_a_pass_does_what_no_other_does(name, monkeypatch):
    function, kind, is_right = WITNESSES[name]
    graph = onnxite.trace(function, x=kind)
    if name == "count-weights":  # as for a model too large for what every model is allowed
        monkeypatch.setattr(limits, "_SPARE_BYTES", 0)
    options = replace(OPTIONS, **SETTINGS.get(name, {}))
    assert is_right(pipeline.optimize(graph, options))
    monkeypatch.setattr(pipeline, "PASSES", [p for p in pipeline.PASSES if p.name != name])
    assert not is_right(pipeline.optimize(graph, options))


def test_a_pass_that_breaks_the_graph_is_named(monkeypatch):
    def forgetful(graph, *_):
        return replace(graph, body=nodes.Region(graph.body.nodes[1:], graph.outputs))

    broken = [pipeline.Pass("forgetful", forgetful), *pipeline.PASSES]
    monkeypatch.setattr(pipeline, "PASSES", broken)
    with pytest.raises(AssertionError, match="after the pass 'forgetful'"):
        pipeline.optimize(onnxite.trace(lambda x: ops.exp(x) + 1, x="f32[n]"), OPTIONS)


def test_the_graph_is_printed_after_any_pass():
    graph = onnxite.trace(product, x="f32[n, 64]")
    texts = {name: compiler.stage_text(graph, OPTIONS, name) for name in NAMES}
    assert [name for name in NAMES if "product(" in texts[name]] == NAMES[NAMES.index("products") :]
    assert [name for name in NAMES if "panels" in texts[name]] == NAMES[NAMES.index("pack") :]
    with pytest.raises(onnxite.InputError, match="unknown stage 'fusion'; choose from graph, "):
        compiler.stage_text(graph, OPTIONS, "fusion")
