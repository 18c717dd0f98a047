"""Weights go from the model's file to the program's block a piece at a time."""

import os
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxite
from onnxite import ModelError
from onnxite.driver import cache, compiler, contents
from onnxite.driver.pipeline import optimize
from onnxite.driver.recipe import Recipe
from onnxite.frontend import read_model
from onnxite.frontend.external import inline_external_data
from onnxite.graph import deferred
from onnxite.runtime import artifact
from support import assert_matches, make_model, random
from support.texts import parsed

LARGE = random(1100, 1000) / 32  # enough for its file to be outlined
X = random(2, 1100)
node = helper.make_node


def product(weights=LARGE, **options):
    return make_model(
        [node("MatMul", ["x", "w"], ["y"])], {"x": X}, ["y"], {"w": weights}, **options
    )


def saved(model, folder):
    onnx.save(model, path := folder / "model.onnx")
    return path


def codes(shape, count, dtype, least=0):
    return np.random.default_rng(0).integers(least, least + count, shape).astype(dtype)


def siblings_and_a_tie():
    nodes = [
        node("Gather", ["table", "ids"], ["x"]),
        *[node("MatMul", ["x", name], [f"x{name}"]) for name in "qk"],
        node("Mul", ["xq", "xk"], ["both"]),
        node("Mul", ["down", "gain"], ["scaled"]),
        node("Gemm", ["both", "scaled"], ["z"], transB=1),
        node("Transpose", ["table"], ["head"]),
        node("MatMul", ["z", "head"], ["y"]),
    ]
    shapes = {"table": (523, 256), "q": (256, 300), "k": (256, 300), "down": (256, 300)}
    weights = {name: random(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    return make_model(nodes, {"ids": np.arange(3)}, ["y"], weights | {"gain": random(300)})


def convolution():
    nodes = [node("Conv", ["x", "w"], ["y"], pads=[1] * 4)]
    return make_model(nodes, {"x": random(1, 64, 40, 40)}, ["y"], {"w": random(200, 64, 3, 3)})


def in_blocks():
    options = {"K": 512, "N": 301, "bits": 4, "block_size": 32, "accuracy_level": 4}
    nodes = [node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **options)]
    scales = random(301 * 16).astype(np.float16).astype(np.float32)
    weights = {"w": codes((301, 16, 16), 256, np.uint8), "s": scales}
    return make_model(nodes, {"x": random(2, 512)}, ["y"], weights)


def four_bits():
    nodes = [
        node("DequantizeLinear", ["w", "s"], ["d"], axis=0, block_size=32),
        node("MatMul", ["x", "d"], ["y"]),
    ]
    weights = {"w": codes((512, 302), 16, ml_dtypes.int4, -8), "s": random(16, 302)}
    return make_model(nodes, {"x": random(2, 512)}, ["y"], weights)


def integers():
    weights = {"w": (random(512, 301) * 30).clip(-127, 127).astype(np.int8)}
    inputs = {"x": codes((40, 512), 256, np.uint8)}
    return make_model([node("MatMulInteger", ["x", "w"], ["y"])], inputs, ["y"], weights)


def constants_of(path, **options):
    recipe = Recipe.of(path, **options)
    graph = optimize(recipe.graph(), recipe.options)
    read = {x: None for node in graph.body.walk() for x in node.inputs()}
    return [x.constant for x in read if x.constant is not None]


@pytest.mark.parametrize(
    ("make", "target", "precision"),
    [
        (siblings_and_a_tie, "x86-64-v4", "f32"),
        (siblings_and_a_tie, "x86-64-v3", "int8"),
        (siblings_and_a_tie, "x86-64-v4-vnni", "int4"),
        (siblings_and_a_tie, "aarch64-bf16", "bf16"),
        (convolution, "x86-64-v3", "f32"),
        (in_blocks, "x86-64-v4-vnni", "f32"),
        (four_bits, "x86-64-v3", "f32"),
        (integers, "x86-64-v3", "f32"),
        (integers, "aarch64-i8mm", "f32"),
    ],
)
def test_small_pieces_give_the_bits_of_whole_arrays(make, target, precision, tmp_path, monkeypatch):
    onnx.save(make(), path := tmp_path / "model.onnx", save_as_external_data=True)
    monkeypatch.setattr(deferred, "_FEWEST_BYTES", 1 << 40)
    whole = constants_of(path, target=target, precision=precision)
    monkeypatch.setattr(deferred, "_FEWEST_BYTES", 1 << 12)
    monkeypatch.setattr(deferred, "_SMALL_PIECE", 1)
    monkeypatch.setattr(deferred, "_PIECES", 16)
    late = constants_of(path, target=target, precision=precision)
    assert isinstance(max(late, key=lambda x: x.nbytes), deferred.Deferred)
    assert [np.asarray(x).tobytes() for x in late] == [x.tobytes() for x in whole]


@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_no_copy_of_the_weights_is_held(precision, tmp_path):
    weights = {f"w{n}": random(1024, 1024) for n in range(16)}
    nodes = [node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(16)]
    path = saved(make_model(nodes, {"x0": random(1, 1024)}, ["x16"], weights), tmp_path)
    onnxite.compile(product(), cache=False)  # the imports
    tracemalloc.start()  # it sees NumPy's arrays, and not the block, which is a mapping
    try:
        onnxite.compile(path, cache=False, precision=precision)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()


def test_a_long_chain_of_folds_is_cut_short(tmp_path):
    nodes = [
        x
        for n in range(60)
        for x in (node("Neg", [f"w{n}"], [f"m{n}"]), node("Max", [f"w{n}", f"m{n}"], [f"w{n + 1}"]))
    ]
    nodes.append(node("Add", ["x", "w60"], ["y"]))
    w = random(200, 100)
    assert_matches(onnxite.compile(make_model(nodes, {"x": w}, ["y"], {"w0": w}))(w), w + abs(w))


def test_large_tensors_stay_in_the_file_wherever_they_are(tmp_path):
    model = parsed("""g (bool c) => (float[1100, 1000] y) {
        k = Constant<value = float {0}>()
        y = If(c) <then_branch = a () => (float[1100, 1000] p) { p = Add(w, k) },
                   else_branch = b () => (float[1100, 1000] q) { f = local.F() q = Sub(inner, f) }>
    }""")
    tensors = [numpy_helper.from_array(LARGE * n, name) for n, name in [(2, "k"), (5, "inner")]]
    model.graph.initializer.append(helper.make_tensor("w", 1, LARGE.shape, LARGE))  # as float_data
    model.graph.node[0].attribute[0].t.CopyFrom(tensors[0])
    model.graph.node[1].attribute[1].g.initializer.append(tensors[1])
    body = [node("Constant", [], ["f"], value=numpy_helper.from_array(LARGE))]
    model.functions.append(helper.make_function("local", "F", [], ["f"], body, model.opset_import))
    model.opset_import.add(domain="local", version=1)
    path = saved(model, tmp_path)
    outlined = read_model(path)
    assert outlined.ByteSize() < 4000
    compiled = onnxite.compile(path)
    assert_matches(compiled(True), LARGE * 3)
    assert_matches(compiled(False), LARGE * 4)
    inline_external_data(outlined)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(LARGE, "w"))
    assert outlined == model


def test_a_model_that_onnx_must_convert_keeps_its_large_tensors(tmp_path):
    nodes = [node("Gemm", ["x", "w", "b"], ["y"], broadcast=1)]
    model = make_model(nodes, {"x": X}, ["y"], {"w": LARGE, "b": LARGE[0]}, opset=6)
    assert_matches(onnxite.compile(saved(model, tmp_path))(X), X @ LARGE + LARGE[0])


def test_a_large_tensor_that_does_not_fit_its_type_is_refused(tmp_path):
    model = product()
    model.graph.initializer[0].raw_data += b"more"
    with pytest.raises(ModelError, match="the data of tensor 'w' do not fit its type"):
        onnxite.compile(saved(model, tmp_path))


def test_a_large_file_that_is_cut_short_is_refused(tmp_path):
    os.truncate(path := saved(product(), tmp_path), 4_300_000)
    with pytest.raises(ModelError, match="truncated or damaged, at 4,300,000 bytes"):
        onnxite.compile(path)


def rewrite_unseen(path):
    before = path.stat()
    onnx.save(product(-LARGE), path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda path: os.truncate(path, 100), "changed while it was being compiled"),
        (rewrite_unseen, "changed while it was being compiled"),
        (os.unlink, "cannot be read"),
    ],
)
def test_a_large_file_that_changes_meanwhile_is_reported(change, cause, tmp_path, monkeypatch):
    path, build = saved(product(), tmp_path), compiler.build
    monkeypatch.setattr(compiler, "build", lambda *args: change(path) or build(*args))
    with pytest.raises(ModelError, match=cause):
        onnxite.compile(path, cache=False)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """An old file whose digest and entry are both made in the background, and an empty cache."""
    monkeypatch.setenv("ONNXITE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache.Shelf, "is_current", lambda _: True)
    monkeypatch.setattr(contents, "_CLOCK_STEP", -(10**12))
    nodes = [node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(5)]
    weights = {f"w{n}": random(1100, 1100, seed=n) / 32 for n in range(5)}
    return saved(make_model(nodes, {"x0": X}, ["x5"], weights), tmp_path)


def entries():
    return [x for x in cache.private_folder().iterdir() if x.suffix in (".oxt", ".partial")]


def test_an_entry_that_is_written_behind_is_the_artifact(cached, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(artifact, "write", None)
        model = onnxite.compile(cached)
    model.save(tmp_path / "model.oxt")
    (entry,) = entries()
    assert entry.read_bytes() == (tmp_path / "model.oxt").read_bytes()
    monkeypatch.setattr(compiler, "build", None)
    copy = tmp_path / "copy.onnx"
    copy.write_bytes(cached.read_bytes())
    for source in (cached, copy, cached.read_bytes()):
        assert_matches(onnxite.compile(source)(X), model(X))


def test_an_entry_with_a_long_header_is_written_afterwards(cached):
    model = onnx.load(cached)
    model.doc_string = "long" * 600_000
    onnx.save(model, cached)
    expected = onnxite.compile(cached)(X)
    (entry,) = entries()
    assert_matches(onnxite.load(entry, verify=True)(X), expected)


def test_a_compile_that_fails_late_leaves_no_entry(cached, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(compiler.Pieces, "finish", fail)
    with pytest.raises(KeyboardInterrupt):
        onnxite.compile(cached)
    assert entries() == []


def test_a_change_that_precedes_the_digest_is_reported(cached, monkeypatch):
    if not contents._make_writes_show(cached):
        pytest.skip("the temporary folder is on no disk")
    read, build, is_changed = contents.Contents._read, compiler.build, threading.Event()

    def read_late(self):
        assert threading.current_thread() is threading.main_thread() or is_changed.wait(60)
        return read(self)

    def change_and_build(*args):
        before = cached.stat()
        cached.write_bytes(cached.read_bytes().replace(b"test", b"best"))
        os.utime(cached, ns=(before.st_atime_ns, before.st_mtime_ns))
        is_changed.set()
        return build(*args)

    monkeypatch.setattr(contents.Contents, "_read", read_late)
    monkeypatch.setattr(compiler, "build", change_and_build)
    with pytest.raises(ModelError, match="changed while it was being compiled"):
        onnxite.compile(cached)
    assert entries() == []
