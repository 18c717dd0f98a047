"""A sample of ONNX's node tests, as WebAssembly. `ONNXITE_WEB_STRIDE=1` takes them all."""

import os

import numpy as np
import pytest

from onnxite import UnsupportedError
from ops.test_onnx_suite import NODE_CASES, assert_similar, marked, plain
from support.web import NEEDS_NODE, exported, outputs_in_node

pytestmark = NEEDS_NODE

STRIDE = int(os.environ.get("ONNXITE_WEB_STRIDE", "499"))


@pytest.mark.parametrize("case", [marked(case) for case in NODE_CASES[::STRIDE]])
def test_node(case, tmp_path):
    try:
        exported(case.model, tmp_path, cache=False)
    except UnsupportedError as error:
        if "host operators" in str(error) or "can cross into JavaScript" in str(error):
            pytest.skip(str(error))
        raise
    names = [x.name for x in case.model.graph.input]
    feeds = [
        dict(zip(names, map(np.asarray, plain(list(inputs))), strict=True))
        for inputs, _ in case.data_sets
    ]
    for results in outputs_in_node(tmp_path, feeds, {"relaxed": False}, {"relaxed": True}):
        for got, (_, want) in zip(results, case.data_sets, strict=True):
            assert_similar(got, plain(list(want)), case)
