"""TopK and Unique."""

import numpy as np
import pytest

from support import outputs_of, random
from support.arrays import floats, ints
from support.nodes import check_feeds, node_model


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_is_stable_for_any_k(largest):
    x = np.random.default_rng(0).integers(0, 50, (300, 3)).astype(np.float32)
    x[:, 1] = np.sort(x[:, 1])
    feeds = [{"x": x, "k": ints(k)} for k in (0, 1, 5, 100, 300)]
    check_feeds("TopK", feeds, outputs=2, axis=0, largest=largest)
    check_feeds(
        "TopK", [{"x": x - 25}, {"x": x[:5]}], {"k": ints(5)}, outputs=2, axis=0, largest=largest
    )


@pytest.mark.parametrize("dtype", [np.uint64, np.int64, np.int8])
def test_top_k_of_extreme_integers(dtype):
    info = np.iinfo(dtype)
    feed = {"x": np.array([1, info.max - 1, info.min, info.max], dtype)}
    assert outputs_of(node_model("TopK", feed, {"k": ints(4)}, outputs=2), feed)[1].tolist() == [
        3,
        1,
        0,
        2,
    ]


def test_nan_is_the_top_value():
    feed = {"x": floats(1, np.nan, np.inf, np.nan)}
    assert outputs_of(node_model("TopK", feed, {"k": ints(3)}, outputs=2), feed)[1].tolist() == [
        1,
        3,
        2,
    ]


@pytest.mark.parametrize("options", [{}, {"sorted": 0}, {"axis": 1}, {"axis": 0, "sorted": 0}])
def test_unique(options):
    feeds = [{"x": (random(*shape) > 0).astype(np.int64)} for shape in [(40, 3), (2, 33), (1, 1)]]
    check_feeds("Unique", feeds, outputs=4, **options)


def test_unique_strings_are_in_alphabetical_order():
    check_feeds("Unique", [{"x": np.array(["b", "é", "a", "b", ""], object)}], outputs=4)
