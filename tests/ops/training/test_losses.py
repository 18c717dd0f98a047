"""Loss functions."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxite
from support import assert_agrees, make_model, random


def test_loss_reads_nothing_at_an_ignored_label_and_refuses_a_wrong_one():
    node = make_node("SoftmaxCrossEntropyLoss", ["x", "labels", "w"], ["y"], ignore_index=-(2**40))
    feed = {"x": random(40, 3), "labels": np.int64([2, -(2**40), 0, 1] * 10), "w": abs(random(3))}
    model = make_model([node], feed, ["y"], symbolic=feed)
    assert_agrees(model, feed)
    with pytest.raises(onnxite.OnnxiteError, match="not one of the classes"):
        onnxite.compile(model).run(feed | {"labels": np.full(40, 3)})
