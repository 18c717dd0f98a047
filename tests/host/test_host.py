"""Calls from native code back into Python, and strings as handles."""

import numpy as np
import pytest

import onnxite
from onnxite import ops
from onnxite.dtypes import float32, int64, object_, string
from onnxite.graph import host
from onnxite.graph.tracer import current
from onnxite.host import host_op
from support import compiled


@host_op("test.positives")
def positives(x, *, scale):
    return x[x > 0] * np.float32(scale), np.int64((x > 0).sum())


@host_op("test.upper")
def upper(x):
    return np.frompyfunc(str.upper, 1, 1)(x)


@host_op("test.box")
def box(x):
    return np.array([{"value": value} for value in x.tolist()])


@host_op("test.fussy")
def fussy(x):
    if x[0] == 1:
        raise ValueError("no ones")
    if x[0] == 2:
        raise KeyboardInterrupt
    return {3: x[:1], 4: x.astype(np.float64), 5: (x, x)}.get(int(x[0]), x)


@pytest.mark.parametrize("x", [[1, -2, 3], [-1], []])
def test_an_operator_decides_a_size_that_later_kernels_use(x):
    def graph(x):
        outputs = [(float32, [None]), (int64, [])]
        kept, count = host("test.positives", [x + 0.5], outputs, {"scale": 2})
        return kept + 1, count

    x = np.array(x, np.float32)
    kept, count = compiled(graph, x="f32[n]")(x)
    np.testing.assert_array_equal(kept, (x[x > 0] + 0.5) * 2 + 1)
    assert count == (x > 0).sum()


def test_equal_strings_are_equal_wherever_they_come_from():
    def graph(x):
        (loud,) = host("test.upper", [x], [(string, x.shape)])
        return loud, ops.equal(loud, x), ops.equal(loud, ops.constant(np.array("É")))

    model = compiled(graph, x="string[n]")
    for x in (np.array(["é", "B", ""]), np.array(["é".encode(), b"B", b""], object)):
        loud, unchanged, constant = model(x)
        assert (loud.dtype, loud.tolist()) == (object, ["É", "B", ""])
        assert unchanged.tolist() == [False, True, True]
        assert constant.tolist() == [True, False, False]


def test_objects_come_out_as_they_were_made():
    model = compiled(lambda x: host("test.box", [x], [(object_, x.shape)])[0], x="i64[n]")
    assert model(np.array([4, 5])).tolist() == [{"value": 4}, {"value": 5}]


@pytest.mark.parametrize(
    ("first", "error", "message"),
    [
        (1, onnxite.RunError, "Fussy 'f': ValueError: no ones"),
        (2, KeyboardInterrupt, None),
        (3, onnxite.RunError, r"Fussy 'f': it must return float32\[2\], not float32\[1\]"),
        (4, onnxite.RunError, r"not float64\[2\]"),
        (5, onnxite.RunError, "must return 1 arrays, not 2"),
    ],
)
def test_a_failing_operator_names_its_node_and_leaves_the_model_usable(first, error, message):
    def graph(x):
        current().origin = "Fussy 'f'"
        return host("test.fussy", [x], [(float32, x.shape)])[0]

    model = compiled(graph, x="f32[n]")
    with pytest.raises(error, match=message):
        model(np.array([first, 0], np.float32))
    assert model(np.array([9, 8], np.float32)).tolist() == [9, 8]


def test_an_unknown_operator_is_refused_before_any_run():
    with pytest.raises(onnxite.UnsupportedError, match=r"test\.absent"):
        compiled(lambda x: host("test.absent", [x], [(float32, [1])])[0], x="f32[1]")
