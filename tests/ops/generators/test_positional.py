"""Range and OneHot."""

import numpy as np

import onnxite
from support import assert_matches, outputs_of
from support.arrays import floats
from support.nodes import node_model


def test_range_reaches_the_ends_of_int64():
    feed = lambda *values: dict(zip("abc", map(np.array, values), strict=True))
    ours = onnxite.compile(node_model("Range", feed(0, 1, 1)))
    for given in [(-(2**63), 2**63 - 1, 2**62), (2**63 - 1, 2**63 - 4, -2), (5, 1, 1), (3, 3, -1)]:
        assert ours.run(feed(*given))["y0"].tolist() == list(range(*given))


def test_one_hot_wraps_negative_indices_and_ignores_those_out_of_range():
    constants = {"depth": np.float32(3), "values": floats(-1, 5)}
    feed = {"x": floats(0, -1, 2.9, 3, -4, np.nan)}
    (got,) = outputs_of(node_model("OneHot", feed, constants), feed)
    assert_matches(
        got, np.vstack([np.eye(3, dtype=np.float32)[[0, 2, 2]] * 6 - 1, -np.ones((3, 3), "f")])
    )
