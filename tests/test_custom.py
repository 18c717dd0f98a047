"""Users' own operators, and their fingerprints."""

import functools
import os

import numpy as np
import pytest

import onnxite
from onnxite import compiler, host, ops
from onnxite.fingerprint import fingerprint
from onnxite.ops import scalar
from support import assert_matches, compiled, random
from texts import parsed

CALL = parsed("""g (float[n] x) => (float[m] y) {
    t = Neg(x)
    u = example.Mine<k = 3.0>(t)
    y = Abs(u)
}""")
SCALE = 2.0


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


def scaled(x, k):
    return x * SCALE


def test_the_cache_follows_a_global_that_an_operator_reads(monkeypatch):
    monkeypatch.setattr("onnxite.cache._IMPORTED", 1 << 62)  # however new the sources are
    onnxite.custom_op("example", "Mine")(lambda x, k: scaled(x, k=0))
    assert onnxite.compile(CALL)([1]) == 2
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "build", None)
        assert onnxite.compile(CALL)([1]) == 2
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert onnxite.compile(CALL)([1]) == 5


def test_fingerprints_tell_meanings_apart():
    def closing(value):
        return lambda x: ops.exp(x) * value

    def recursive(x):
        return recursive(x)

    functions = [
        *map(closing, (1, 1.0, 2, [1], np.ones(2), np.zeros(2), np.ones((1, 2)), np.float32)),
        *map(closing, (ops.exp, ops.log, scalar.exp, scalar.log, np.add, np.subtract)),
        lambda x: -ops.exp(x),
        lambda x: -ops.log(x),
        lambda x, k=1: x * k,
        lambda x, k=2: x * k,
        functools.partial(scaled, k=1),
        functools.partial(scaled, k=2),
        recursive,
    ]
    prints = [fingerprint(function) for function in functions]
    assert None not in prints
    assert len(set(prints)) == len(prints)
    assert fingerprint(closing(np.ones(2))) == fingerprint(closing(np.ones(2)))


def test_what_could_change_unseen_has_no_fingerprint():
    generator, read = np.random.default_rng(), np.load

    def imports(x):
        import time

        return x * time.time()

    for function in (
        lambda x: x * float(os.environ["SCALE"]),
        lambda x: x * np.load("scale.npy"),
        lambda x: x * read("scale.npy"),
        lambda x: x * np.random.rand(),
        lambda x: x * generator.normal(),
        generator.normal,
        imports,
    ):
        assert fingerprint(function) is None
