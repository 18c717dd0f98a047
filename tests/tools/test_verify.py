"""What `onnxite verify` calls a mismatch, and whom it blames for one."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import onnxite
from onnxite import custom, ops
from onnxite.cli import main
from onnxite.tools import peers
from onnxite.tools.compare import difference
from support import make_model

RNG = np.random.default_rng(0)
SCORES = RNG.standard_normal((40, 40)).astype(np.float32)


@pytest.mark.parametrize(
    "want",
    [
        np.array([1, -3.4e38], np.float32),
        np.array([0, -3.4e38], np.float32),
        np.array([1, -65504], np.float16),
        np.where(np.arange(40) < 2, SCORES, np.float32(-1e9)),
        SCORES + np.triu(np.full_like(SCORES, -1e4), 1),
        np.append(SCORES * 1000, np.float32(1e30)),
    ],
    ids=["one mask", "only a mask", "float16", "mostly masked", "mask added", "one outlier"],
)
def test_a_large_value_hides_no_error_elsewhere(want):
    got = want.copy()
    got.flat[0] += 0.5 + abs(got.flat[0]) / 10
    assert not difference(got, want).matches
    assert difference(np.nextafter(want, want.dtype.type(0)), want).matches


def test_a_mask_leaves_the_others_their_own_size():
    assert not difference(np.float32([-3.4e38, 9e-5]), np.float32([-3.4e38, 1e-6])).matches
    assert not difference(np.float16([-65504, 1500]), np.float16([-65504, 1100])).matches


def test_small_values_among_ordinary_large_ones_share_their_tolerance():
    left, right = SCORES * 1e4, SCORES.T.copy()
    right[:, 0] = np.linalg.svd(left[:-1].astype(float))[2][-1]  # these sums cancel
    exact = (left.astype(float) @ right).astype(np.float32)
    assert difference(left @ right, exact).matches
    assert difference(np.array([1, 1e-12], np.float32), np.array([1, 6e-8], np.float32)).matches


@pytest.fixture
def verify(capsys, tmp_path, monkeypatch):
    """Runs the command on some nodes, which make `y` of `x`."""
    monkeypatch.chdir(tmp_path)

    def call(nodes, x, weights=None, options=""):
        onnx.save(make_model(nodes, {"x": x}, ["y"], weights or {}), "model.onnx")
        np.save("x.npy", x)
        with pytest.raises(SystemExit) as ended:
            main(f"verify model.onnx -i x.npy --json {options}".split())
        found = json.loads(capsys.readouterr().out)
        assert found["matches"] == (ended.value.code == 0)
        (verdict,) = found["verdicts"].values()
        return ended.value.code, verdict, found["divergence"]

    return call


@pytest.fixture
def plant(monkeypatch):
    def replace(name, function):
        monkeypatch.setitem(custom.CUSTOM, ("", name), None)  # so that it is removed afterwards
        onnxite.custom_op("", name)(function)

    return replace


def quantized_layers(last="Identity"):
    """A last bit tips a code, and each later layer tips more of them."""
    nodes, weights, x = [], {"scale": np.float32(2.0**-5), "zero": np.int8(0)}, "x"
    rng = np.random.default_rng(1)
    for i in range(6):
        weights[f"w{i}"] = rng.standard_normal((256, 256), np.float32) / 16
        nodes += [
            make_node("MatMul", [x, f"w{i}"], [f"product{i}"]),
            make_node("Erf", [f"product{i}"], [f"bent{i}"]),
            make_node("QuantizeLinear", [f"bent{i}", "scale", "zero"], [f"codes{i}"]),
            make_node("DequantizeLinear", [f"codes{i}", "scale", "zero"], [x := f"layer{i}"]),
        ]
    return [*nodes, make_node(last, [x], ["y"])], rng.standard_normal((2000, 256), "f4"), weights


def test_a_sensitive_model_is_called_so(verify, tmp_path):
    code, verdict, cause = verify(*quantized_layers())
    assert (code, verdict["culprit"], cause) == (0, "rounding", None)
    assert "sensitive to rounding" in verdict["reason"]
    assert not (tmp_path / "onnxite-mismatch").exists()


def test_a_sensitive_model_does_not_hide_a_smaller_fault(verify, plant):
    plant("Neg", lambda x: x * -1.001)
    code, verdict, cause = verify(*quantized_layers("Neg"))
    assert (code, verdict["culprit"], cause["nodes"]) == (1, "onnxite", ["Neg 'y'"])


def test_a_step_that_is_wrong_at_its_edge_is_no_matter_of_rounding(verify, plant):
    plant("Greater", lambda x, y: ops.equal(ops.maximum(x, y), x))
    x = np.arange(40, dtype=np.float32)
    code, verdict, _ = verify([make_node("Greater", ["x", "w"], ["y"])], x, {"w": x})
    assert (code, verdict["culprit"]) == (1, "onnxite")


def test_sums_that_cancel_are_no_fault(verify):
    half = np.random.default_rng(2).standard_normal((50, 500), np.float32) * 1e4
    x = np.hstack([half, -half[:, ::-1]])
    code, verdict, _ = verify([make_node("ReduceSum", ["x", "axes"], ["y"])], x, {"axes": [1]})
    assert (code, verdict["culprit"]) == (0, "rounding")


def overflowing(last):
    """The reference evaluator rounds the squares to infinity."""
    nodes = [
        make_node("Mul", ["x", "x"], ["square"]),
        make_node("Sqrt", ["square"], ["size"]),
        make_node("Cast", ["size"], ["stored"], to=TensorProto.FLOAT16),
        make_node(last, ["stored"], ["y"]),
    ]
    return nodes, (SCORES * 300).astype(np.float16), {}, "--against reference"


def test_a_judge_that_rounds_to_float16_between_nodes_is_no_witness(verify, plant):
    code, verdict, _ = verify(*overflowing("Identity"))
    assert (code, verdict["culprit"]) == (0, "rounding") and "narrow floats" in verdict["reason"]
    plant("Neg", lambda x: x)
    code, verdict, cause = verify(*overflowing("Neg"))
    assert (code, verdict["culprit"], cause["nodes"]) == (1, "onnxite", ["Neg 'y'"])


def test_the_second_judge_says_when_the_first_is_off(verify):
    """ONNX Runtime pads for the undilated kernel."""
    window = {"kernel_shape": [3], "dilations": [2], "auto_pad": "SAME_UPPER"}
    code, verdict, cause = verify([make_node("AveragePool", ["x"], ["y"], **window)], SCORES[None])
    assert (code, verdict["culprit"], cause["nodes"]) == (1, "expected", ["AveragePool 'y'"])
    assert verdict["reason"].startswith(f"{peers.Peer.ONNXRUNTIME} is off")


def test_random_numbers_are_no_matter_of_rounding(verify):
    code, verdict, _ = verify([make_node("RandomNormalLike", ["x"], ["y"])], SCORES)
    assert (code, verdict["culprit"]) == (1, "open")
