"""Einsum, Gemm and Det."""

import numpy as np
import pytest

from support import assert_matches, outputs_of, random, run_reference
from support.arrays import ints
from support.nodes import check_feeds, node_model


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 7, 9), (2, 3, 17, 9)]),
        ("ij,jk,kl", [(3, 9), (9, 33), (33, 2)]),
        ("...ii,...->i...", [(2, 4, 4), (1,)]),
        ("Ba,c->", [(2, 3), (0,)]),
    ],
)
def test_einsum(equation, shapes):
    feed = dict(zip("xvw", [random(*shape) for shape in shapes], strict=False))
    (got,) = outputs_of(node_model("Einsum", feed, equation=equation), feed)
    assert_matches(got, np.einsum(equation, *feed.values()))


def test_integer_products_are_exact():
    feed = {"x": ints([2**53 + 1, 1]), "b": ints([3], [-1]), "c": ints(1)}
    assert outputs_of(node_model("Gemm", feed, alpha=2.0, beta=-1.0), feed)[0].tolist() == [
        [6 * 2**53 + 3]
    ]


@pytest.mark.parametrize(("opset", "shape"), [(13, (1, 4)), (29, (4,))])
def test_gemm_of_a_vector(opset, shape):
    feed = {"a": random(3), "b": random(3, 4)}
    (y,) = outputs_of(node_model("Gemm", feed, opset=opset), feed)
    assert_matches(y, (feed["a"] @ feed["b"]).reshape(shape))


def test_det_pivots_and_gives_zero_for_a_singular_matrix():
    x = np.stack([random(5, 5), np.eye(5, dtype=np.float32)[::-1], np.ones((5, 5), np.float32)])
    check_feeds("Det", [{"x": x}, {"x": random(2, 1, 1)}], judge=run_reference)
