"""Pickled models, those that the first release wrote above all."""

import io
import os
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnxite
from artifacts.make_released import DEFAULT, write_sources
from onnxite import ort
from support import assert_matches

RELEASED = Path(__file__).parents[1] / "artifacts" / "released"
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the fixtures hold x86 code")


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sources(tmp_path / "files")
    return tmp_path / "files"


def content_of(name):
    """The folder of its source becomes one of ours, whose name is as long."""
    return (RELEASED / f"{name}.pickle").read_bytes().replace(b"/models/", b"./files/")


@pytest.fixture(params=["as released", "pickled again"])
def released(request):
    def opened(name):
        model = pickle.loads(content_of(name))
        return model if request.param == "as released" else pickle.loads(pickle.dumps(model))

    return opened


def test_one_from_a_path_runs_and_compiles_again(released):
    model = released("path")
    assert (model.threads, model([1], [2]).tolist()) == (3, [2, 4])
    assert model([1], [2, 3]).tolist() == [2, 4, 6]


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("other")])
def test_one_whose_file_has_changed_runs_and_says_so(released, sources, change):
    change(sources / "names.onnx")
    model = released("path")
    assert model([1], [2]).tolist() == [2, 4]
    with pytest.raises(onnxite.ModelError, match="has changed or gone"):
        model([1], [2, 3])


def test_one_from_bytes_runs_and_takes_an_override(released):
    model, x = released("bytes"), np.ones_like(DEFAULT)
    assert_matches(model(x), x + DEFAULT)
    assert_matches(model(x, w=x), x + x)
    assert model._variants.first.max_memory == 1 << 20


def test_one_that_was_never_compiled_takes_any_rank(released):
    model = released("proto")
    assert [(info.name, info.shape) for info in model.inputs] == [("x", None)]
    assert (model([1, 2]).tolist(), model([[1]], k=5).tolist()) == ([3, 6], [[5]])


def test_one_from_an_artifact_runs(released):
    model = released("artifact")
    assert model([1], [2]).tolist() == [2, 4]
    with pytest.raises(onnxite.InputError, match="cannot be compiled again"):
        model([1], [2, 3])


@pytest.mark.parametrize("name", ["path", "proto", "session"])
def test_a_released_one_opens_in_a_fresh_process(name):
    script = "import pickle, sys; print(type(pickle.loads(sys.stdin.buffer.read())).__name__)"
    environment = os.environ | {"PYTHONPATH": str(Path(onnxite.__file__).parents[1])}
    said = subprocess.check_output(
        [sys.executable, "-c", script], input=content_of(name), env=environment
    )
    assert said.decode().strip() == ("InferenceSession" if name == "session" else "Model")


class WithoutTarget(pickle.Unpickler):
    """As if that class had left only its name."""

    def find_class(self, module, name):
        return type(name, (), {}) if name == "Target" else super().find_class(module, name)


def test_the_released_ones_need_nothing_of_the_target_that_they_name():
    opened = lambda name: WithoutTarget(io.BytesIO(content_of(name))).load()
    assert opened("path")([1], [2, 3]).tolist() == [2, 4, 6]
    assert opened("proto")([1]) == 3


def named_in_a_pickle(value):
    named = []

    class Watching(pickle.Unpickler):
        def find_class(self, *place):
            named.append(place)
            return super().find_class(*place)

    Watching(io.BytesIO(pickle.dumps(value))).load()
    return named


@pytest.mark.parametrize("name", ["path", "bytes", "proto", "artifact"])
def test_a_new_one_names_one_function_and_no_class(name):
    assert named_in_a_pickle(pickle.loads(content_of(name))) == [("onnxite.model", "_from_plain")]


def test_a_new_session_names_that_function_and_public_classes(sources):
    options = ort.SessionOptions()
    options.add_session_config_entry("key", "value")
    session = ort.InferenceSession(sources / "scalar.onnx", options)
    ours = {name for module, name in named_in_a_pickle(session) if module != "builtins"}
    assert ours - set(ort.__all__) == {"_from_plain"}
    again = pickle.loads(pickle.dumps(session)).get_session_options()
    assert again.get_session_config_entry("key") == "value"
    with pytest.raises(RuntimeError, match="no configuration entry"):
        again.get_session_config_entry("other")


def test_a_session_runs_and_compiles_again(released):
    session = released("session")
    for x in (np.array(2, np.float32), np.array([2], np.float32)):
        assert_matches(session.run(None, {"x": x})[0], -x)
