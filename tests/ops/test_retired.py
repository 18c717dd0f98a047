"""Operators that ONNX has withdrawn, against ONNX Runtime."""

import pytest

import onnxite
from support import random
from support.arrays import ints
from support.nodes import check, run


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Affine", {"alpha": 0.5, "beta": -2.0}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 1.7, "beta": 0.6}),
        ("ParametricSoftplus", {"alpha": 0.3, "beta": 40.0}),
        ("ThresholdedRelu", {"alpha": 0.4}),
        ("ImageScaler", {"scale": 0.25, "bias": [1.0, -2.0, 3.0]}),
        ("Crop", {"border": [1, 0, 3, 2]}),
        ("Crop", {"border": [2, 1, 0, 0], "scale": [3, 7]}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
    ],
)
def test_on_images(op, attributes):
    check(op, random(2, 3, 5, 9) + 0.5, opset=8, symbolic=True, **attributes)


def test_dynamic_slice():
    check("DynamicSlice", random(4, 9), ints(-7), ints(100), ints(1), opset=9)


@pytest.mark.parametrize(
    ("op", "attributes", "cause"),
    [
        ("Crop", {"border": [5, 0, 5, 0]}, "does not fit"),
        ("Crop", {"border": [0, 3, 0, 0], "scale": [3, 1]}, "does not fit"),
        ("Crop", {"border": [-1, 0, 0, 0]}, "negative"),
        ("ImageScaler", {"bias": [1.0, 2.0]}, "each channel"),
    ],
)
def test_what_does_not_fit_the_image_is_refused(op, attributes, cause):
    with pytest.raises(onnxite.OnnxiteError, match=cause):
        run(op, random(2, 3, 5, 9), opset=8, symbolic=True, **attributes)
