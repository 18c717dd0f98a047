import dataclasses
import os
import pickle
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import onnxite
from onnxite import ops
from onnxite.dtypes import float16
from onnxite.export import export
from onnxite.runtime import artifact, encoding
from onnxite.runtime.program import HostCall, Port
from support import assert_matches, compiled, random
from support.systems import posix_only

WEIGHTS, X = random(40, 24), random(3, 40)
FIXTURES = Path(__file__).parents[1] / "artifacts"


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.oxt"
    compiled(lambda x: ops.matmul(x, ops.constant(WEIGHTS)), x="f32[n, 40]").save(path)
    return path.read_bytes()


@pytest.fixture
def saved(content, tmp_path):
    path = tmp_path / "model.oxt"
    path.write_bytes(content)
    return path


def save_filled(path, value, columns=16_384):
    weights = np.full((40, columns), value, np.float32)
    compiled(lambda x: ops.matmul(x, ops.constant(weights)), x="f32[n, 40]").save(path)


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :]


def test_a_loaded_model_runs_and_pickles(saved):
    model = onnxite.load(saved, threads=1)
    assert_matches(model(X), X @ WEIGHTS)
    assert_matches(pickle.loads(pickle.dumps(model))(X), X @ WEIGHTS)


def test_loading_maps_the_weights_and_imports_no_compiler(saved):
    save_filled(saved, 1)
    script = """import sys, numpy as np, onnxite
model = onnxite.load(sys.argv[1])
assert model(np.ones((1, 40), np.float32)).max() == 40
assert type(model._program.weights.base.obj).__name__ == "mmap"
assert not model._program.weights.flags.writeable
ours = {f"onnxite.{name}" for name in ("driver.compiler", "graph", "loops", "symbolic")}
assert not {"onnx", "llvmlite", *ours} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script, saved], check=True)


def test_large_weights_start_on_a_huge_page(content):
    weights = np.arange(3 << 20, dtype=np.uint32).view(np.uint8)
    written = artifact.dumps(dataclasses.replace(artifact.loads(content), weights=weights))
    assert written[2 << 20 :] == weights.tobytes()


@pytest.mark.parametrize("size", [0, 5, 20, 100, 3000, -1])
def test_a_truncated_file_is_refused(content, saved, size):
    saved.write_bytes(content[:size])
    with pytest.raises(onnxite.ModelError, match=r"model\.oxt' is truncated"):
        onnxite.load(saved)


def test_damage_anywhere_before_the_padding_is_found(content, saved):
    code_end = len(content[: -WEIGHTS.nbytes * 2].rstrip(b"\0")) - 4096
    for at in [*range(12, 64), *range(64, code_end, 997)]:
        saved.write_bytes(flipped(content, at))
        with pytest.raises(onnxite.ModelError, match=r"damaged|truncated"):
            artifact.read(saved)


def test_damaged_weights_are_found_on_request(content, saved):
    saved.write_bytes(flipped(content, len(content) - 9))
    onnxite.load(saved)
    with pytest.raises(onnxite.ModelError, match="weights fail the checksum"):
        onnxite.load(saved, verify=True)


def test_damaged_weights_are_not_passed_on(content, saved, tmp_path):
    saved.write_bytes(flipped(content, len(content) - 9))
    model = onnxite.load(saved)
    for write in (
        lambda: model.save(tmp_path / "new.oxt"),
        lambda: pickle.dumps(model),
        lambda: export(model._program, tmp_path / "library", "model"),
    ):
        with pytest.raises(onnxite.ModelError, match=r"model\.oxt' is damaged"):
            write()
    assert os.listdir(tmp_path) == [saved.name]


def test_a_loaded_model_can_be_saved_over_its_file(content, saved):
    onnxite.load(saved).save(saved)
    assert saved.read_bytes() == content


def test_a_newer_format_is_refused(content, saved):
    saved.write_bytes(content[:8] + bytes([artifact.FORMAT + 1]) + content[9:])
    with pytest.raises(onnxite.UnsupportedError, match="upgrade"):
        onnxite.load(saved)


def test_other_files_are_refused(saved, tmp_path):
    saved.write_bytes(b"\x08\x0a an ONNX model")
    for path, cause in [
        (saved, "not an Onnxite"),
        (tmp_path, "directory"),
        ("none", "No such|not f[io]u?nd"),
    ]:
        with pytest.raises(onnxite.ModelError, match=cause):
            onnxite.load(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"arch": "riscv64"}, "on riscv64"),
        ({"features": ("warp",)}, "needs warp"),
        ({"platform": "plan9"}, "for plan9 on .*this is (Linux|Windows)"),
    ],
)
def test_code_for_another_machine_is_refused(content, saved, change, cause):
    artifact.write(dataclasses.replace(artifact.loads(content), **change), saved)
    with pytest.raises(onnxite.UnsupportedError, match=cause):
        onnxite.load(saved)


def test_a_failed_write_leaves_the_old_file(content, saved):
    def pieces():
        yield b"half"
        raise OSError(28, "No space left on device")

    with pytest.raises(onnxite.InputError, match="No space"):
        artifact.write_atomically(saved, pieces())
    assert (os.listdir(saved.parent), saved.read_bytes()) == ([saved.name], content)


@posix_only
def test_saving_does_not_replace_a_pipe(saved, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(onnxite.InputError, match="not a regular file"):
        onnxite.load(saved).save(tmp_path / "pipe")


def test_a_model_survives_the_replacing_of_its_file(saved):
    model = onnxite.load(saved)
    compiled(lambda x: x + 1, x="f32[2]").save(saved)
    assert_matches(model(X), X @ WEIGHTS)


def test_a_small_model_survives_a_copy_over_its_file(saved):
    model = onnxite.load(saved)
    saved.write_bytes(bytes(saved.stat().st_size))
    assert_matches(model(X), X @ WEIGHTS)


@pytest.mark.parametrize("columns", [16_384, 16])
@posix_only
def test_a_large_model_reports_a_copy_over_its_file(saved, tmp_path, columns):
    save_filled(saved, 1)
    model, ones = onnxite.load(saved), np.ones((1, 40), np.float32)
    os.utime(saved, (1, 1))  # which changes nothing
    assert (model(ones) == 40).all()
    save_filled(tmp_path / "other.oxt", 5, columns)
    shutil.copyfile(tmp_path / "other.oxt", saved)
    for use in (lambda: model(ones), lambda: model(x=ones), lambda: pickle.dumps(model)):
        with pytest.raises(onnxite.ModelError, match=r"model\.oxt' has changed"):
            use()


def test_attributes_of_every_kind_survive():
    attributes = {
        "plain": (None, True, 2**70, 0.1, float("-inf"), float("nan"), "\udcff é", b"\0\xff"),
        "nested": [[], (), {1: ("a",), ("$", 2): {"$": "list"}}, float16],
        "arrays": [
            np.ones((2, 0)),
            np.ones(3, ml_dtypes.bfloat16),
            np.array([["a", b"b"]], object),
        ],
        "scalar": np.float32(1.5),
    }
    call = HostCall("name", attributes, (Port("string", 1),), (), "origin")
    assert repr(encoding.decode(*encoding.encode(call))) == repr(call)


def test_an_attribute_that_is_not_data_is_refused():
    with pytest.raises(onnxite.UnsupportedError, match="holds a function"):
        encoding.encode({"callback": lambda: 0})


def test_fields_may_be_missing_or_unknown():
    text = b'{"$":"Signature","inputs":[],"outputs":[],"from_the_future":1}'
    assert encoding.decode(text, b"").metadata == {}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fixtures hold x86-64 code")
@pytest.mark.parametrize("version", range(1, artifact.FORMAT + 1))
def test_an_artifact_of_each_format_still_runs(version):
    model = onnxite.load(FIXTURES / f"format-{version}.oxt", threads=2, verify=True)
    x, w = random(100_000, 2), np.array([[1, 2], [3, 4]], np.float32)
    feeds = {"x": x, "trips": np.array(2), "words": np.array(["1.5", "-2"], object)}
    results = model.run(feeds)
    assert model.metadata["purpose"] == "fixture"
    assert_matches(results["y"], x @ w @ w)
    assert_matches(results["positive"], np.array(np.nonzero(x > 0)))
    assert_matches(np.stack(results["both"]), np.stack([x, x @ w @ w]))
    assert results["numbers"].tolist() == [1.5, -2]
    with pytest.raises(onnxite.InputError, match=r"'x'.*\[1, 3\]"):
        model.run(feeds | {"x": random(1, 3)})


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the fixtures hold x86-64 code")
@pytest.mark.parametrize("version", range(2, artifact.FORMAT + 1))
def test_an_artifact_of_each_format_still_streams(version):
    stream = onnxite.load(FIXTURES / f"format-{version}-stream.oxt", verify=True).stream()
    x = random(1, 1, 701, 8)
    stream.run({"x": x[:, :, :700]})
    weights = np.exp(x[:, :, 700:] @ x.swapaxes(2, 3) / np.sqrt(np.float32(8)))
    assert_matches(stream.run({"x": x[:, :, 700:]})["y"], weights / weights.sum() @ x)
    assert_matches(stream.state["past_k"], x)
    assert stream.state["h"].tolist() == [2]
