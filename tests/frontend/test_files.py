"""Models as users have them on disk, and files that are no models."""

import gzip
import io
import pickle
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from google.protobuf import json_format, text_format
from onnx import numpy_helper

import onnxite
from onnxite import ModelError
from onnxite.frontend import read_model
from onnxite.frontend.tensors import to_array
from support import assert_matches, random
from support.texts import HEADER, parsed

NEGATE = "g (float[n] x) => (float[n] y) {\n y = Neg(x)\n}"
BINARY = parsed(NEGATE).SerializeToString()
TEXTS = {
    "onnx": HEADER + NEGATE,
    "textproto": "# a comment\n" + text_format.MessageToString(parsed(NEGATE)),
    "json": json_format.MessageToJson(parsed(NEGATE)),
}
WEIGHTS = random(1000)


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"")
    return content.getvalue()


def with_external(folder, location="weights.bin", data=WEIGHTS, **entries):
    """The path of a model that gathers from external weights, which are not written."""
    model = parsed("g (int64[n] i) => (float[n] y) { y = Gather(w, i) }")
    tensor = model.graph.initializer.add(name="w", dims=data.shape, data_type=1, data_location=1)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_text_formats_are_known_by_their_content(form, encoding, newline, tmp_path):
    (tmp_path / "model.txt").write_text(TEXTS[form], encoding, newline=newline)
    assert onnxite.compile(tmp_path / "model.txt")([1, -2]).tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (BINARY[:30], "truncated or damaged"),
        (BINARY[:2], "holds no graph"),
        (BINARY[: BINARY.rindex(b"B\x04")], "names no opset"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (zipped("archive/data.pkl"), "a PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}), "Python pickle"),
        (b'\x10\0\0\0\0\0\0\0{"w":{"dtype":1}}', "safetensors"),
        (b"\x14\0\0\0ORTM\0\0", "ONNX Runtime's own format"),
        (gzip.compress(BINARY), "unpack it"),
        (b'{"error": "not found"}', "not an ONNX model in JSON"),
        (b"ir_version: 10 graph {", "protobuf's text format"),
        (TEXTS["onnx"][:-5].encode(), "ONNX's text syntax"),
        (b"\xff\x00" * 9, "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(content, cause, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=rf"bad\.onnx.*{cause}"):
        onnxite.compile(tmp_path / "bad.onnx")
    with pytest.raises(ModelError, match=cause):
        onnxite.compile(content)


def test_a_folder_a_missing_file_and_an_artifact_are_refused(tmp_path):
    (tmp_path / "inner.onnx").write_bytes(BINARY)
    onnxite.compile(BINARY).save(tmp_path / "model.oxt")
    causes = {".": "folder.*'inner.onnx'", "gone": "No such file", "model.oxt": "onnxite.load"}
    for name, cause in causes.items():
        with pytest.raises(ModelError, match=cause):
            onnxite.compile(tmp_path / name)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_is_found_in_initializers_attributes_and_subgraphs(one_file, tmp_path):
    model = parsed("""g (bool c) => (float[1000] y) {
        k = Constant<value = float {0}>()
        y = If(c) <then_branch = a () => (float[1000] p) { p = Add(w, k) },
                   else_branch = b () => (float[1000] q) { q = Identity(inner) }>
    }""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.float32(2), "k"))
    model.graph.node[1].attribute[1].g.initializer.append(
        numpy_helper.from_array(-WEIGHTS, "inner")
    )
    options = {"all_tensors_to_one_file": one_file, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, **options)
    compiled = onnxite.compile(tmp_path / "model.onnx")
    assert_matches(compiled(True), WEIGHTS + 2)
    assert_matches(compiled(False), -WEIGHTS)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.bfloat16, bool])
def test_external_data_of_narrow_types(dtype, tmp_path):
    model, values = parsed(NEGATE), (np.arange(9001) % 3).astype(dtype)
    model.graph.initializer.append(numpy_helper.from_array(values, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    assert_matches(to_array(read_model(tmp_path / "model.onnx").graph.initializer[0]), values)


def test_data_may_lie_past_2_gb_and_be_unaligned(tmp_path):
    offset = (2 << 30) + 1
    path = with_external(tmp_path, offset=offset)
    with open(tmp_path / "weights.bin", "wb") as sparse:
        sparse.seek(offset)
        sparse.write(WEIGHTS.tobytes())
    assert_matches(onnxite.compile(path, cache=False)([0, 999]), WEIGHTS[[0, 999]])


def test_a_hugging_face_caches_links_are_followed(tmp_path):
    blob, snapshot = with_external(tmp_path / "blobs"), tmp_path / "snapshots" / "main"
    WEIGHTS.tofile(tmp_path / "blobs" / "0123")
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to(blob)
    (snapshot / "weights.bin").symlink_to("../../blobs/0123")
    assert_matches(onnxite.compile(snapshot / "model.onnx")([5]), WEIGHTS[[5]])


def hub_snapshot(cache, shared):
    """As `huggingface_hub` lays out a repository, with the `shared` files in the common store."""
    repository = cache / "models--owner--name"
    snapshot = repository / "snapshots" / "0a1b" / "onnx"
    with_external(snapshot)
    WEIGHTS.tofile(snapshot / "weights.bin")
    (repository / "blobs").mkdir()
    for name, digest in [("model.onnx", "ab" * 32), ("weights.bin", "cd" * 32)]:
        blob = (snapshot / name).rename(repository / "blobs" / digest[::-1])
        (snapshot / name).symlink_to(f"../../../blobs/{blob.name}")
        if name in shared:
            (cache / "blobs" / digest[:2]).mkdir(parents=True)
            blob.rename(cache / "blobs" / digest[:2] / digest)
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return snapshot


@pytest.mark.parametrize("shared", [["model.onnx"], ["weights.bin"], ["model.onnx", "weights.bin"]])
def test_the_hubs_shared_store_is_followed(shared, tmp_path):
    snapshot = hub_snapshot(tmp_path, shared)
    assert_matches(onnxite.compile(snapshot / "model.onnx", cache=False)([5]), WEIGHTS[[5]])


@pytest.mark.parametrize("where", ["token", "hub/token", "hub/blobs/cd/token", "blobs/cd/cdcd"])
def test_a_link_in_the_hubs_cache_may_lead_nowhere_else(where, tmp_path):
    snapshot = hub_snapshot(tmp_path / "hub", ["weights.bin"])
    (tmp_path / where).parent.mkdir(parents=True, exist_ok=True)
    stored = (snapshot / "weights.bin").resolve()
    stored.symlink_to(stored.rename(tmp_path / where))
    with pytest.raises(ModelError, match="outside the model's folder"):
        onnxite.compile(snapshot / "model.onnx", cache=False)


def test_a_model_outside_the_hubs_cache_may_not_link_into_its_store(tmp_path):
    stored = hub_snapshot(tmp_path, ["weights.bin"]) / "weights.bin"
    path = with_external(tmp_path / "downloads")
    path.with_name("weights.bin").symlink_to(stored.resolve())
    with pytest.raises(ModelError, match="outside the model's folder"):
        onnxite.compile(path, cache=False)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"offset": 4}, "has 4,000 of 4,004 bytes"),
        ({"length": 8}, "takes 4,000 bytes, but its data is 8"),
        ({"offset": "x"}, "cannot be read"),
        ({"location": "."}, "not a regular file"),
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "{root}/outside.bin"}, "outside the model's folder"),
    ],
)
def test_bad_external_data_is_refused_with_its_cause(entries, cause, tmp_path):
    folder = tmp_path / "model"
    path = with_external(folder, **{k: str(v).format(root=tmp_path) for k, v in entries.items()})
    WEIGHTS.tofile(folder / "weights.bin")
    WEIGHTS.tofile(tmp_path / "outside.bin")
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(ModelError, match=f"tensor 'w': .*{cause}"):
        onnxite.compile(path)


def test_a_model_in_memory_reads_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    WEIGHTS.tofile("weights.bin")
    with pytest.raises(ModelError, match="give the model by its path"):
        onnxite.compile(with_external(tmp_path).read_bytes())
