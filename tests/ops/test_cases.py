"""The edge cases in tests/cases, each compiled once for all of its data sets."""

from pathlib import Path

import onnx
import pytest

import onnxite
from support import assert_matches

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/*/model.onnx"))


def read_tensors(folder, prefix):
    files = sorted(folder.glob(f"{prefix}_*.pb"), key=lambda f: int(f.stem.split("_")[1]))
    return {t.name: onnx.numpy_helper.to_array(t) for t in map(onnx.load_tensor, files)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}/{case.name}")
def test_case(case):
    model = onnxite.compile(case / "model.onnx")
    data_sets = sorted(case.glob("test_data_set_*"))
    assert data_sets
    for data_set in data_sets:
        outputs = model.run(read_tensors(data_set, "input"))
        expected = read_tensors(data_set, "output")
        for got, want in zip(outputs.values(), expected.values(), strict=True):
            assert_matches(got, want, rtol=1e-3, atol=1e-5)
