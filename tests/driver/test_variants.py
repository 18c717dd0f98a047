"""Inputs for which a model is compiled again."""

import os
import pickle

import numpy as np
import onnx
import pytest

import onnxite
from onnxite import InputError, ops, ort
from onnxite import symbolic as sym
from onnxite.driver import compiler, variants
from onnxite.graph import assume
from support import assert_agrees, assert_matches, compiled, random
from support.texts import parsed

ONE_NAME = "g (float[n] a, float[n] b) => (float[n] y) { y = Concat<axis = 0>(a, b) }"
NO_RANK = "g (float[] x) => (float[] y) { y = Softmax(x) }"


@pytest.fixture
def builds(monkeypatch):
    """The graphs that have been compiled."""
    seen, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *args: (seen.append(args[0]), build(*args))[1])
    return seen


def with_default(size):
    model = parsed(f"g (float[{size}] x, float[{size}] w) => (float[{size}] y) {{ y = Mul(x, w) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(size, seed=1), "w"))
    return model


def test_a_name_may_stand_for_unequal_sizes(builds):
    model = onnxite.compile(parsed(ONE_NAME), cache=False)
    for m, n in [(2, 2), (2, 3), (5, 1), (4, 4)]:
        assert_matches(model(random(m), random(n)), np.concatenate([random(m), random(n)]))
    assert len(builds) == 2


def test_sizes_that_really_must_agree_get_both_reasons():
    model = onnxite.compile(parsed("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"))
    assert model([1, 2], [1]).tolist() == [2, 3]
    with pytest.raises(InputError, match=r"(?s)expected f32\[n\], got f32\[3\], where n is 2.*Add"):
        model(random(2), random(3))


def test_the_users_own_names_are_strict(builds):
    named = onnxite.compile(parsed(ONE_NAME), shapes={"a": ["k"], "b": ["k"]}, cache=False)
    traced = compiled(lambda a, b: (a, b), a="f32[k]", b="f32[k]")
    for model in (named, traced):
        with pytest.raises(InputError, match=r"'b': expected f32\[k\], got f32\[3\], where k is 2"):
            model(random(2), random(3))
    assert len(builds) == 2


def test_a_broken_assumption_gets_exact_shapes_and_only_a_few_are_kept(builds, monkeypatch):
    def graph(x):
        if isinstance(x.shape[0], int):
            return -x
        assume(sym.equal(x.shape[0], 1), "one element")
        return x + 0.0

    monkeypatch.setattr(variants, "_KEPT", 2)
    model = compiled(graph, x="f32[n]")
    assert_matches(model(random(1)), random(1))
    for n, count in [(2, 2), (3, 3), (2, 3), (4, 4), (2, 4), (3, 5)]:
        assert_matches(model(random(n)), -random(n))
        assert len(builds) == count


def test_an_input_with_no_rank_compiles_once_for_each(builds):
    model = onnxite.compile(parsed(NO_RANK), cache=False)
    assert (model.inputs[0].shape, builds) == (None, [])
    for shape in [(3,), (2, 5), (7,), (4, 1)]:
        x = np.exp(random(*shape))
        assert_matches(model(np.log(x)), x / x.sum(-1, keepdims=True))
    assert len(builds) == 2
    assert pickle.loads(pickle.dumps(model))([[0, 0]]).tolist() == [[0.5, 0.5]]


def test_a_model_with_no_rank_is_saved_only_with_shapes(tmp_path):
    with pytest.raises(InputError, match="'x' declares no rank"):
        onnxite.compile(parsed(NO_RANK)).save(tmp_path / "model.oxt")


@pytest.mark.parametrize("size", [3, 5000])
def test_an_initializer_that_is_an_input_can_be_overridden(size):
    x = {"x": random(size)}
    assert_agrees(with_default(size), x, x | {"w": random(size, seed=2)}, x)
    model = onnxite.compile(with_default(size))
    assert [[info.name for info in infos] for infos in (model.inputs, model.overridable)] == [
        ["x"],
        ["w"],
    ]


@pytest.mark.parametrize(("size", "shapes"), [(3, None), (5000, {"w": (5000,)})])
def test_an_artifact_keeps_a_default_that_is_small_or_asked_for(size, shapes, tmp_path):
    onnxite.compile(with_default(size), shapes=shapes).save(tmp_path / "model.oxt")
    model, x = onnxite.load(tmp_path / "model.oxt"), random(size)
    assert_matches(model(x), x * random(size, seed=1))
    assert_matches(model(x, w=x), x * x)


def test_an_artifact_says_that_it_cannot_be_compiled_again(tmp_path):
    onnxite.compile(with_default(5000)).save(tmp_path / "weights.oxt")
    with pytest.raises(InputError, match=r"cannot be compiled again.*shapes={'w': \(5000,\)}"):
        onnxite.load(tmp_path / "weights.oxt")(random(5000), w=random(5000))
    onnxite.compile(parsed(ONE_NAME)).save(tmp_path / "names.oxt")
    with pytest.raises(InputError, match=r"(?s)where n is 1.*cannot be compiled again"):
        onnxite.load(tmp_path / "names.oxt")([1], [2, 3])


def test_a_variant_is_of_the_model_as_it_was_compiled(tmp_path, monkeypatch):
    proto = parsed(ONE_NAME)
    monkeypatch.chdir(tmp_path)
    onnx.save(proto, "model.onnx")
    from_proto, moved, changed = map(onnxite.compile, (proto, "model.onnx", "model.onnx"))
    monkeypatch.chdir("/")
    proto.graph.node[0].input.reverse()
    for model in (from_proto, moved, pickle.loads(pickle.dumps(from_proto))):
        assert model([1], [2, 3]).tolist() == [1, 2, 3]
    proto.doc_string = "edited"
    onnx.save(proto, tmp_path / "model.onnx")
    with pytest.raises(onnxite.ModelError, match="has changed or gone"):
        changed([1], [2, 3])


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("travel", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_variant_is_of_the_same_external_data(tmp_path, cache, travel):
    proto = parsed("g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis = 0>(a, b, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, np.float32), "w"))
    path = tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="data", size_threshold=0)
    model = travel(onnxite.compile(path, cache=cache))
    weights = np.memmap(tmp_path / "data", np.float32, "r+")
    weights[0] = 7
    with pytest.raises(onnxite.ModelError, match="external data has changed"):
        model([1], [2, 3])
    weights[0] = 1
    os.utime(path, (0, 0))  # it is the content that counts
    assert model([1], [2, 3]).tolist() == [1, 2, 3, 1]


def test_a_variant_is_of_what_a_traced_function_captured():
    scale = np.full(40, 2, np.float32)

    def graph(x):
        if not isinstance(x.shape[0], int):
            assume(sym.equal(x.shape[0], 1), "one row")
        return x * ops.constant(scale)

    model = compiled(graph, x="f32[n, 40]")
    assert_matches(model(random(2, 40)), random(2, 40) * 2)
    scale[-1] = 3
    with pytest.raises(onnxite.ModelError, match=r"traced function.* has changed"):
        model(random(3, 40))


SCALAR = "g (float x, float[n] v) => (float y) { y = Neg(x) }"
VECTOR = {"x": np.ones(1, np.float32), "v": np.ones(2, np.float32)}


def test_a_session_says_that_its_file_has_changed(tmp_path):
    onnx.save(parsed(SCALAR), tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx")
    onnx.save(parsed(SCALAR.replace("Neg", "Abs")), tmp_path / "model.onnx")
    assert session.run(None, VECTOR | {"x": np.array(1, np.float32)}) == [-1]
    with pytest.raises(ort.InvalidGraph, match="has changed"):
        session.run(None, VECTOR)


def test_a_session_keeps_the_options_that_it_was_made_with():
    options = ort.SessionOptions()
    session = ort.InferenceSession(parsed(SCALAR).SerializeToString(), options)
    options.add_free_dimension_override_by_name("n", 5)
    assert session.run(None, VECTOR)[0].tolist() == [-1]


@pytest.mark.parametrize("entry", ["0", "1"])
def test_a_session_may_flush_denormals_in_each_of_its_forms(entry):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", entry)
    model = parsed("""g (float k, float[n] a, float[n] b) => (float[m] y, float z) {
        both = Concat<axis = 0>(a, b)
        y = Mul(both, k)
        z = Neg(k)
    }""")
    session, tiny = ort.InferenceSession(model.SerializeToString(), options), np.float32(2**-126)
    for form in (session, pickle.loads(pickle.dumps(session))):
        for k, b in [(0.5, [tiny]), ([0.5], [tiny]), (0.5, [tiny, tiny])]:
            y, _ = form.run(None, {"k": np.float32(k)[...], "a": [tiny], "b": b})
            assert set(y.tolist()) == {0.0 if entry == "1" else 2.0**-127}
