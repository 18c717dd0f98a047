"""What Windows does otherwise: files that are in use, names, and access lists."""

import gc
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxite
from onnxite import ops
from onnxite.driver import cache
from onnxite.platforms.windows import access, api
from support import compiled, make_model
from support.systems import windows_only

pytestmark = windows_only
ONES = np.ones((1, 40), np.float32)


def filled(value):
    weights = np.full((40, 16_384), value, np.float32)
    return make_model(
        [helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": ONES}, ["y"], {"w": weights}
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "Mes modèles 模型").mkdir()
    monkeypatch.setenv("ONNXITE_CACHE_DIR", str(folder / "cache"))
    return folder


def test_a_mapped_artifact_is_replaced_and_its_model_runs_on(folder):
    onnxite.compile(filled(1), cache=False).save(path := folder / "é.oxt")
    old = onnxite.load(path)
    onnxite.compile(filled(2), cache=False).save(path)
    new = onnxite.load(path)
    with pytest.raises(PermissionError):
        shutil.copyfile(__file__, path)
    assert (old(ONES).max(), new(ONES).max()) == (40, 80)
    del old
    gc.collect()
    assert os.listdir(folder) == [path.name]


def test_a_file_that_another_program_holds_is_kept(folder):
    (path := folder / "held.oxt").write_bytes(b"theirs")
    with path.open("rb"), pytest.raises(onnxite.InputError, match=r"cannot write .*held\.oxt"):
        compiled(ops.relu, x="f32[2]").save(path)
    assert ([*folder.glob("*.*")], path.read_bytes()) == ([path], b"theirs")


def test_the_cache_is_cleared_while_an_entry_is_in_use(folder):
    onnxite.compile(filled(1))
    assert cache.usage().models == 1
    model = onnxite.compile(filled(1))
    cache.clear()
    assert (cache.usage().models, model(ONES).max()) == (0, 40)


def test_the_command_line_takes_any_name(folder):
    onnx.save(filled(1), folder / "é 模.onnx", save_as_external_data=True, location="data")
    command = [sys.executable, "-m", "onnxite", "compile", "é 模.onnx"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    assert onnxite.load(folder / "é 模.oxt")(ONES).max() == 40


def test_a_source_is_known_in_another_letter_case(folder):
    onnx.save(filled(1), folder / "model.onnx")
    with pytest.raises(onnxite.InputError, match="which is read"):
        onnxite.compile(folder / "model.onnx").save(folder / "MODEL.ONNX")


@pytest.mark.parametrize("location", ["D:data", "C:\\data", "\\data", "..\\data", "../data"])
def test_data_outside_the_folder_is_refused(folder, location):
    model = filled(1)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(onnxite.ModelError, match="outside the model's folder"):
        onnxite.compile(folder / "model.onnx")


def test_a_folder_that_everyone_can_write_is_not_trusted(folder):
    access.make_private(inner := folder / "inner")
    assert access.is_private(inner)
    put = api.function("advapi32", "SetFileSecurityW", api.BOOL, api.TEXT, api.DWORD, api.POINTER)
    with access.descriptor("D:(A;OICI;FA;;;WD)") as open_to_all:
        assert put(str(inner), 4, open_to_all)
    assert not access.is_private(inner)
