"""ONNX's own node tests and small models, through `onnxite.backend`."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from onnxite import backend
from onnxite.errors import InputError, UnsupportedError

# Each pattern matches whole names, less their `test_`.
EXPECTED_FAILURES = {
    r"bernoulli(_double|_seed)?(_expanded)?|training_dropout(_default)?(_mask)?": (
        "the answer is NumPy's random draw"
    ),
    r"dft_inverse(_opset19)?": (
        "the answer holds an FFT's rounding error of 1.9e-7 where 0 is exact, and atol is 1e-7"
    ),
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the answer counts cells beyond the padding in a window's size; ONNX Runtime does not"
    ),
}

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # the cases overflow on purpose as they are built
    NODE_CASES = load_model_tests(kind="node")


def marked(case):
    name = case.name.removeprefix("test_")
    reasons = [why for pattern, why in EXPECTED_FAILURES.items() if re.fullmatch(pattern, name)]
    marks = [pytest.mark.xfail(reason=why, raises=AssertionError, strict=True) for why in reasons]
    return pytest.param(case, id=name, marks=marks)


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_similar(got, want, case):
    """The runner's comparison, which by itself cannot take None or a scalar in a sequence."""
    if want is None:
        assert got is None
    elif isinstance(want, list):
        assert isinstance(got, list)
        for one, other in zip(got, want, strict=True):
            assert_similar(one, other, case)
    else:
        Runner.assert_similar_outputs([np.asarray(want)], [got], case.rtol, case.atol)


def check(case, model, data_sets):
    assert data_sets
    prepared = backend.prepare(model, cache=False)
    # Repeated, so that working memory is reused, and no random draw is right by luck.
    for inputs, outputs in list(data_sets) * 4:
        assert_similar(list(prepared.run(plain(list(inputs)))), plain(list(outputs)), case)


@pytest.mark.parametrize("case", [marked(case) for case in NODE_CASES])
def test_node(case):
    check(case, case.model, case.data_sets)


def read_values(folder, prefix, declared):
    def read(position):
        value, content = declared[position], (folder / f"{prefix}_{position}.pb").read_bytes()
        if value.type.HasField("sequence_type"):
            return numpy_helper.to_list(onnx.SequenceProto.FromString(content))
        return onnx.TensorProto.FromString(content)

    return [read(position) for position, _ in enumerate(folder.glob(f"{prefix}_*.pb"))]


@pytest.mark.parametrize("case", [marked(case) for case in load_model_tests(kind="simple")])
def test_simple_model(case):
    model = onnx.load(Path(case.model_dir, "model.onnx"))
    data_sets = [
        (read_values(d, "input", model.graph.input), read_values(d, "output", model.graph.output))
        for d in Path(case.model_dir).glob("test_data_set_*")
    ]
    check(case, model, data_sets)


def test_run_node_takes_an_opset_and_names_its_outputs():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), np.float32)
    assert backend.run_node(node, [x])["y"][0, 0, 0] == 1 / 4
    assert backend.run_node(node, x, opset_version=11)[0][0, 0, 0] == 1 / 8


def test_a_wrong_device_or_number_of_inputs_is_refused():
    node = helper.make_node("Neg", ["x"], ["y"])
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:1")
    with pytest.raises(UnsupportedError, match="device 'CUDA'"):
        backend.run_node(node, [np.zeros(1)], "CUDA")
    with pytest.raises(InputError, match="got 2 values"):
        backend.run_node(node, [np.zeros(1)] * 2)
