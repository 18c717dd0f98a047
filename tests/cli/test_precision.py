"""`--precision`, `--calibration` and `--max-error`."""

import json

import numpy as np
import onnx
import pytest

import onnxite
from onnxite.cli import main
from onnxite.tools.tensors import proto_bytes
from support import random
from support.layers import perceptron

ROWS = [random(16, 64, seed=seed) for seed in range(3)]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """In a folder with model.onnx, and `samples` that holds a feed in each kind of file."""
    monkeypatch.chdir(tmp_path)
    onnx.save(perceptron(64, 64, 64), "model.onnx")
    (tmp_path / "samples/c").mkdir(parents=True)
    np.save("samples/a.npy", ROWS[0])
    np.savez("samples/b.npz", x=ROWS[1])
    (tmp_path / "samples/b.npz").rename("samples/b.NPZ")
    (tmp_path / "samples/c/input_0.pb").write_bytes(proto_bytes("x", ROWS[2]))
    (tmp_path / "samples/notes.txt").write_text("not a tensor")

    def call(command, code=0):
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        said = capsys.readouterr()
        assert (ended.value.code or 0) == code, said.err
        return said

    return call


def test_a_folder_calibrates_as_its_feeds_do(cli):
    cli("compile model.onnx --precision INT8 --calibration samples")
    same = onnxite.compile("model.onnx", precision="int8", calibration=[{"x": x} for x in ROWS])
    np.testing.assert_array_equal(onnxite.load("model.oxt")(ROWS[0]), same(ROWS[0]))
    assert json.loads(cli("inspect model.oxt --json").out)["precision"] == "int8"
    assert "compiled already" in cli("run model.oxt --precision int4", 2).err


def test_the_layers_that_stay_wide_are_named(cli):
    said = cli("compile model.onnx --precision int8 --calibration samples --max-error 0")
    assert "kept at f32: MatMul 'layer1'" in said.out


def test_verify_compares_with_float32(cli):
    command = "verify model.onnx --precision int4 -i samples/a.npy"
    found = json.loads(cli(f"{command} --json").out)
    y = found["outputs"]["y"]
    assert 0.03 < y["relative_error"] < 0.2 and 0.98 < y["cosine"] < 1 and 0.5 < y["top_class"] <= 1
    assert [layer["name"].split()[1] for layer in found["layers"]] == ["'layer0'", "'layer1'"]
    assert found["speedup"] == found["f32_ms"] / found["ms"]
    assert "lose most" in cli(f"{command} --tolerance 0.01", 1).out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench model.onnx --precision fp8", "choose from f32, bf16, int8, int4"),
        ("profile model.onnx --precision int8 --calibration empty", "'empty' holds no data set"),
        ("run model.onnx --precision int8 --calibration gone.npz", "cannot read 'gone.npz'"),
        ("run model.onnx --precision int8 --calibration short.npy", "'short.npy' does not fit"),
        ("run model.onnx --precision int8 --calibration samples -o samples/a.npy", "a.npy"),
        ("compile model.onnx --precision int8 --calibration short.npy -o short.npy", "short.npy"),
        ("export model.onnx -o out --max-error 0.1", "needs calibration"),
    ],
)
def test_mistakes_are_named_and_nothing_is_lost(cli, tmp_path, command, message):
    (tmp_path / "empty").mkdir()
    np.save("short.npy", ROWS[0][:, 1:])
    assert message in cli(command, 2).err
    np.testing.assert_array_equal(np.load("samples/a.npy"), ROWS[0])
    np.testing.assert_array_equal(np.load("short.npy"), ROWS[0][:, 1:])
