"""Independent answers, and what it takes to agree with them."""

import numpy as np
from onnx.reference import ReferenceEvaluator

import onnxite
from onnxite.tools.peer_session import open_session


def run_onnxruntime(model, feeds):
    import onnxruntime

    return open_session(onnxruntime, model.SerializeToString()).run(None, feeds)


def run_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def assert_matches(got, want, rtol=1e-4, atol=1e-5):
    """Types and shapes are equal; floats are close, with NaN equal to NaN; the rest is exact."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if "float" in want.dtype.name:
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)
    else:
        np.testing.assert_array_equal(got, want)


def assert_agrees(model, *feeds, judge=run_onnxruntime, **tolerance):
    """One compile gives the judge's outputs on each of the feeds."""
    ours = onnxite.compile(model)
    for feed in feeds:
        for got, want in zip(ours.run(feed).values(), judge(model, feed), strict=True):
            assert_matches(got, want, **tolerance)
