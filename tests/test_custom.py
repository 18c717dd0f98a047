"""Users' own operators."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import onnxite
from onnxite import custom, host, ops
from onnxite.driver import compiler
from onnxite.ops import scalar
from support import assert_matches, compiled, random
from support.texts import parsed

CALL = parsed("""g (float[n] x) => (float[m] y) {
    t = Neg(x)
    u = example.Mine<k = 3.0>(t)
    y = Abs(u)
}""")
TWO_SIZES = parsed("""g (float[n] a, float[n] b) => (float[m] y) {
    both = Concat<axis = 0>(a, b)
    y = example.Mine(both)
}""")


def test_an_operator_of_expressions_fuses_with_its_neighbours():
    @onnxite.custom_op("example", "Mine")
    def shifted(x, *, k):
        return ops.compute(x.shape, lambda i: scalar.branch(i > 0, x[i - 1] * k, 0.0))

    model, x = onnxite.compile(CALL), random(19)
    assert_matches(model(x), np.abs(np.append(np.float32(0), x[:-1] * 3)))
    assert len(model._program.plan.kernels) == 1


@pytest.mark.parametrize("name", ["abs", "floor", "sqrt", "exp", "log", "sin", "cos", "tanh"])
def test_scalar_functions(name):
    x, function = np.abs(random(9)) + 0.5, getattr(scalar, name)
    model = compiled(lambda x: ops.compute(x.shape, lambda i: function(x[i])), x="f32[n]")
    assert_matches(model(x), getattr(np, name)(x))


def test_a_custom_operator_hides_the_built_in_one():
    onnxite.custom_op("", "Neg")(lambda x: x + 1.0)
    assert onnxite.compile(parsed("g (float[1] x) => (float[1] y) { y = Neg(x) }"))([1]) == 2


def test_a_custom_operator_must_return_tensors():
    onnxite.custom_op("example", "Mine")(lambda x, k: k)
    with pytest.raises(onnxite.InputError, match=r"Mine.*must return tensors, not 3\.0"):
        onnxite.compile(CALL)


def test_a_numpy_operator_with_an_omitted_input_and_a_learnt_size():
    types = lambda x, absent, y, label: [(x.dtype, [None]), (np.int64, [])]

    @onnxite.numpy_op("example", "Union", types=types)
    def union(x, absent, y, *, label):
        assert absent is None
        return np.union1d(x, y), len(label)

    model = parsed("""g (float[n] a, float[m] b) => (float[k] y, int64 size) {
        y, size = example.Union<label = "four">(a, "", b)
    }""")
    y, size = onnxite.compile(model)([3, 1], [1, 2])
    assert (y.tolist(), size) == ([1, 2, 3], 4)


def test_an_artifact_calls_a_numpy_operator_by_name(tmp_path):
    onnxite.numpy_op("example", "Mine")(lambda x, k: np.sort(x))
    onnxite.compile(CALL).save(tmp_path / "model.oxt")
    del host._OPERATORS["user:example.Mine"]
    with pytest.raises(onnxite.UnsupportedError, match=r"'example\.Mine': register it"):
        onnxite.load(tmp_path / "model.oxt")
    onnxite.numpy_op("example", "Mine")(lambda x, k: x * k)
    assert onnxite.load(tmp_path / "model.oxt")([1, 2]).tolist() == [3, 6]


def test_an_exception_in_a_numpy_operator_names_the_node():
    onnxite.numpy_op("example", "Mine")(lambda x, k: {}[k])
    with pytest.raises(onnxite.RunError, match=r"Mine 'u'.*KeyError") as caught:
        onnxite.compile(CALL)([1])
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.fixture
def _caching(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXITE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("onnxite.driver.IMPORTED", 1 << 62)  # however new the sources are


@pytest.mark.usefixtures("_caching")
@pytest.mark.parametrize("wrap", [np.vectorize, lambda f: np.frompyfunc(f, 1, 1)])
def test_the_cache_does_not_hide_an_edit_to_a_helper(wrap):
    def register(helper):
        onnxite.custom_op("example", "Mine")(lambda x, k: x * float(helper(k)))

    for edited, want in [(lambda k: k + 1, 4), (lambda k: k + 2, 5)]:
        register(wrap(edited))
        assert onnxite.compile(CALL)([1]) == want


@pytest.mark.usefixtures("_caching")
def test_the_cache_does_not_hide_an_edit_to_a_file_that_an_operator_reads(tmp_path):
    path = str(tmp_path / "scale")
    onnxite.custom_op("example", "Mine")(
        lambda x, k: x * np.fromregex(path, r"\d", "f4,").item()[0]
    )
    for scale in (2, 5):
        (tmp_path / "scale").write_text(str(scale))
        assert onnxite.compile(CALL)([1]) == scale


@pytest.mark.usefixtures("_caching")
def test_a_model_is_cached_unless_it_meets_a_custom_operator(monkeypatch):
    model = parsed("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    assert onnxite.compile(model)([1]) == -1
    onnxite.custom_op("example", "Other")(np.random.default_rng().normal)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "build", None)
        assert onnxite.compile(model)([1]) == -1
    onnxite.custom_op("", "Neg")(lambda x: x + 1.0)
    assert onnxite.compile(model)([1]) == 2
    del custom.CUSTOM["", "Neg"]
    assert onnxite.compile(model)([1]) == -1


@pytest.mark.usefixtures("_caching")
def test_a_custom_operator_hides_the_function_of_a_cached_model():
    model = parsed("""g (float[1] x) => (float[1] y) { y = example.Mine(x) }
        <domain: "example", opset_import: ["": 21]> Mine (x) => (y) { y = Neg(x) }""")
    assert onnxite.compile(model)([1]) == -1
    onnxite.custom_op("example", "Mine")(lambda x: x + 1.0)
    assert onnxite.compile(model)([1]) == 2


@pytest.mark.parametrize("register", [onnxite.custom_op, onnxite.numpy_op])
def test_a_model_keeps_the_operators_that_it_was_made_with(register):
    register("example", "Mine")(lambda x: x * 2.0)
    model = onnxite.compile(TWO_SIZES)
    register("example", "Mine")(lambda x: x * 3.0)
    onnxite.custom_op("", "Concat")(lambda a, b, axis: a)
    assert (model([1], [2]).tolist(), model([1], [2, 3]).tolist()) == ([2, 4], [2, 4, 6])


def test_a_loaded_model_keeps_its_numpy_operator(tmp_path):
    onnxite.numpy_op("example", "Mine")(lambda x, k: x * k)
    onnxite.compile(CALL).save(tmp_path / "model.oxt")
    model = onnxite.load(tmp_path / "model.oxt")
    onnxite.numpy_op("example", "Mine")(lambda x, k: x)
    assert model([1]) == 3


def test_a_model_says_that_what_its_operator_reads_has_changed():
    scale = np.array([2], np.float32)
    onnxite.custom_op("example", "Mine")(lambda x: x * ops.constant(scale))
    model = onnxite.compile(TWO_SIZES)
    scale[0] = np.nextafter(scale[0], 3)
    with pytest.raises(onnxite.ModelError, match=r"a custom operator.* has changed"):
        model([1], [2, 3])
    scale[0] = 2
    assert model([1], [2, 3]).tolist() == [2, 4, 6]


def test_in_another_process_a_pickle_compiles_again_only_with_the_same_operator():
    onnxite.custom_op("example", "Mine")(lambda x: ops.slice(x, [0], [5]) * 2.0)
    script = """import pickle, sys, onnxite
model = pickle.load(sys.stdin.buffer)
for scale in (None, 3.0, 2.0):
    if scale:
        onnxite.custom_op("example", "Mine")(lambda x: onnxite.ops.slice(x, [0], [5]) * scale)
    try:
        print(model([1], [2, 3]))
    except onnxite.OnnxiteError as error:
        print(error)"""
    sent = pickle.dumps(onnxite.compile(TWO_SIZES))
    said = subprocess.check_output([sys.executable, "-c", script], input=sent).decode().splitlines()
    assert "'example.Mine': register it" in said[0] and "has changed" in said[1]
    assert said[2] == "[2. 4. 6.]"
