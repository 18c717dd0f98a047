"""However long a sum, it errs by no more than about twice what ONNX Runtime's does."""

import numpy as np
import pytest
from onnx import helper

import onnxite
from support import make_model, run_onnxruntime

FLOOR = 2e-7  # a few roundings, below which a ratio is luck


def uniform(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def error(got, want):
    return np.sqrt(np.mean((got / want - 1) ** 2))


def assert_no_drift(nodes, arrays, want, kind):
    fixed = {"constant": list(arrays)[1:], "folded": list(arrays)}.get(kind, [])
    feeds = {name: x for name, x in arrays.items() if name not in fixed}
    symbolic = feeds if kind == "symbolic" else ()
    model = make_model(nodes, feeds, ["y"], {n: arrays[n] for n in fixed}, symbolic=symbolic)
    theirs = error(run_onnxruntime(model, feeds)[0], want)
    assert error(onnxite.compile(model)(**feeds), want) <= max(2.2 * theirs, FLOOR)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "kind"),
    [
        *[(24, 2000, 256, kind) for kind in ("static", "symbolic", "constant", "folded")],
        *[(16, 1_000_000, 16, kind) for kind in ("static", "symbolic")],
        *[(2, 100_000, 40, kind) for kind in ("static", "symbolic", "folded")],
    ],
)
def test_matrix_product(rows, depth, columns, kind):
    a, b = uniform(rows, depth), uniform(depth, columns)
    nodes = [helper.make_node("MatMul", ["a", "b"], ["y"])]
    assert_no_drift(nodes, {"a": a, "b": b}, a.astype(float) @ b.astype(float), kind)


@pytest.mark.parametrize("kind", ["static", "symbolic"])
def test_gram_matrix_of_a_tall_table(kind):
    x = uniform(4_000_000, 2)
    nodes = [helper.make_node("Gemm", ["x", "x"], ["y"], transA=1)]
    assert_no_drift(nodes, {"x": x}, x.T.astype(float) @ x.astype(float), kind)


@pytest.mark.parametrize("symbolic", [(), ("x",)])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((4_000_000,), [0]), ((500_000, 2, 3), [0, 2]), ((200_000, 2, 3, 8), [0, 2])],
)
def test_sum_over_any_axes(shape, axes, symbolic):
    x, nodes = np.full(shape, 0.1, np.float32), [helper.make_node("ReduceSum", ["x", "a"], ["y"])]
    model = make_model(nodes, {"x": x}, ["y"], {"a": axes}, symbolic=symbolic)
    assert error(onnxite.compile(model)(x), x.sum(tuple(axes), float, keepdims=True)) < 3e-5
