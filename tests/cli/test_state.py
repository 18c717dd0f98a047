"""The options that give a model state, and the commands on an artifact that has it."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxite
from onnxite.cli import main
from support import random
from support.texts import parsed


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parsed("""g (float[s, 2] x, float[p, 2] past) => (float[?, 2] y, float[?, 2] present)
    { present = Concat<axis = 0>(past, x)  y = Neg(present) }""")
    onnx.save(model, "model.onnx")

    def call(command, code=0):
        with pytest.raises(SystemExit) as ended:
            main(command.split())
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return err if code else out

    return call


def test_every_command_takes_an_artifact_with_state(cli):
    cli("compile model.onnx --state")
    assert onnxite.load("model.oxt").state == {"past": "present"}
    assert "past <- present: kept as float32, growing along axis 0" in cli("inspect model.oxt")

    x, past = random(3, 2), random(4, 2)
    present = np.concatenate([past, x])
    (data := Path("test_data_set_0")).mkdir()
    stored = {"input_0": x, "input_1": past, "output_0": -present, "output_1": present}
    for name, value in stored.items():
        onnx.save_tensor(numpy_helper.from_array(value), data / f"{name}.pb")
    cli(f"run model.oxt -i {data} -o out.npz")
    assert np.array_equal(np.load("out.npz")["present"], present)
    assert json.loads(cli("verify model.oxt --json"))["matches"]
    assert json.loads(cli("bench model.oxt --seconds 0 --json"))["engines"]["onnxite"]["runs"]
    assert json.loads(cli("profile model.oxt --seconds 0 --html page.html --json"))["kernels"]


def test_inspect_takes_named_pairs(cli):
    found = json.loads(cli("inspect model.onnx --state-pair past=y --state-precision f16 --json"))
    assert found["state"] == [
        {"input": "past", "output": "y", "stored_as": "float32", "grows": None}
    ]
    assert "kernel(past)" in cli("inspect model.onnx --state --stage states")


@pytest.mark.skipif(not shutil.which("cc"), reason="an export needs cc")
def test_an_export_has_streams(cli):
    cli("export model.onnx -o build --name net --state")
    assert "net_state_past," in Path("build/net.h").read_text()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("compile model.onnx --state-pair past", "expected --state-pair INPUT=OUTPUT"),
        ("compile model.onnx --state-pair past=z", "names the output 'z'"),
        ("compile model.onnx --state --state-pair past=y", "not both"),
        ("compile model.onnx --state-precision f16", "needs --state"),
        ("compile model.onnx --state --state-precision f8", "must be one of"),
        ("export model.oxt -o build --state", "compiled already"),
        ("inspect model.oxt --state", "compiled already"),
    ],
)
def test_options_that_cannot_be_are_refused(cli, command, cause):
    cli("compile model.onnx")
    assert cause in cli(command, 2)
