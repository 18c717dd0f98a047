"""Random operators, judged by their distributions."""

import ctypes
import math
import os

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import onnxite
from onnxite.lowering import entry
from support import make_model, random
from support.nodes import node_model

COUNT = 200_000
SIGMAS = 5


def generator(name, inputs=None, outputs=("y",), opset=22, threads=None, **attributes):
    model = node_model(name, inputs or {}, outputs=outputs, opset=opset, **attributes)
    return onnxite.compile(model, threads=threads)


def assert_frequency(happened, chance):
    assert abs(happened.mean() - chance) <= SIGMAS * math.sqrt(
        chance * (1 - chance) / happened.size
    )


def assert_uncorrelated(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < SIGMAS / math.sqrt(a.size)


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16])
def test_uniform(dtype):
    y = generator("RandomUniform", shape=[500, 400], low=-1.0, high=1.0, dtype=dtype, seed=1.0)()
    assert y.dtype == helper.tensor_dtype_to_np_dtype(dtype)
    assert -1 <= y.min() < y.max() < 1
    for level in -0.875, -0.5, 0, 0.75:
        assert_frequency(y < level, (level + 1) / 2)
    assert_uncorrelated(y[1:], y[:-1])
    assert_uncorrelated(y[:, 1:], y[:, :-1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal(dtype):
    x = np.zeros(COUNT, dtype)
    model = generator("RandomNormalLike", {"x": x}, mean=3.0, scale=2.0, seed=2.0)
    y = model(x)
    for z in -3, -1, 0, 0.5, 2:
        assert_frequency(y < 3 + 2 * z, (1 + math.erf(z / math.sqrt(2))) / 2)
    assert_uncorrelated(y[1:], y[:-1])
    assert model(x[:0]).shape == (0,)


def test_bernoulli():
    chances = [0, 0.1, 0.5, 1]
    x = np.repeat(np.float32(chances)[:, None], COUNT, axis=1)
    y = generator("Bernoulli", {"x": x}, dtype=TensorProto.BOOL, seed=3.0)(x)
    for row, chance in zip(y, chances, strict=True):
        assert_frequency(row, chance)


def test_multinomial():
    chances = np.float32([[0, 0.2, 0, 0.8, 0], [0.1, 0.2, 0.3, 0.15, 0.25]])
    with np.errstate(divide="ignore"):
        x = np.log(chances) + 1000
    y = generator("Multinomial", {"x": x}, sample_size=COUNT, seed=4.0)(x)
    assert (y.dtype, y.shape) == (np.int32, (2, COUNT))
    for (row, label), chance in np.ndenumerate(chances):
        assert_frequency(y[row] == label, chance)


def test_dropout_trains_only_when_told():
    x, ratio = random(COUNT), np.array(0.25, np.float32)
    inputs = {"x": x, "ratio": ratio, "training": np.array(True)}
    model = generator("Dropout", inputs, ["y", "mask"], seed=5)
    y, mask = model(**inputs)
    assert_frequency(mask, 0.75)
    np.testing.assert_allclose(y, x * mask / 0.75, rtol=1e-6)
    y, mask = model(x, ratio, np.array(False))
    assert mask.all()
    np.testing.assert_array_equal(y, x)
    with pytest.raises(onnxite.OnnxiteError, match="less than 1"):
        model(x, np.array(1, np.float32), np.array(True))


def test_dropout_with_the_ratio_omitted():
    node = make_node("Dropout", ["x", "", "training"], ["y"], seed=6)
    x = np.ones(COUNT, np.float32)
    y = onnxite.compile(make_model([node], {"x": x}, ["y"], {"training": True}))(x)
    assert_frequency(y == 2, 0.5)


@pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (10, bool)])
def test_the_mask_of_old_dropouts(opset, dtype):
    _, mask = generator("Dropout", {"x": random(3)}, ["y", "mask"], opset, ratio=0.9)(random(3))
    assert (mask.dtype, mask.tolist()) == (dtype, [1, 1, 1])


def test_a_seed_repeats_on_any_number_of_threads():
    one, two = (generator("RandomNormal", shape=[COUNT], seed=0.0, threads=n) for n in (1, 2))
    first = one()
    np.testing.assert_array_equal(one(), first)
    np.testing.assert_array_equal(two(), first)
    assert_uncorrelated(generator("RandomNormal", shape=[COUNT], seed=0.5)(), first)


def test_without_a_seed_runs_nodes_and_models_differ():
    nodes = [make_node("RandomUniform", [], [name], shape=[64]) for name in "ab"]
    one, other = (onnxite.compile(make_model(nodes, {}, "ab")) for _ in range(2))
    assert len({y.tobytes() for y in (*one(), *one(), *other())}) == 6


@pytest.mark.parametrize("seed", [None, 7.0])
def test_the_trips_of_a_loop_differ(seed):
    info = helper.make_tensor_value_info
    going = info("going", TensorProto.BOOL, [])
    body = helper.make_graph(
        [make_node("RandomUniform", [], ["drawn"], shape=[8], seed=seed)],
        "body",
        [info("trip", TensorProto.INT64, []), going],
        [going, info("drawn", TensorProto.FLOAT, [8])],
    )
    loop = make_node("Loop", ["trips", ""], ["y"], body=body)
    model = onnxite.compile(make_model([loop], {}, ["y"], {"trips": np.int64(5)}))
    y = model()
    assert len(np.unique(y, axis=0)) == 5
    assert np.array_equal(model(), y) == (seed is not None)


def draws_of_forks(model, fork):
    """The next draw in each of three children, and then in the parent."""
    draws = []
    for _ in range(3):
        reading, writing = os.pipe()
        if not (child := fork()):
            try:
                os.write(writing, model().tobytes())
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading, "rb") as pipe:
            draws.append(np.frombuffer(pipe.read(), np.float32))
        os.waitpid(child, 0)
    return [*draws, model()]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("fork", [os.fork, ctypes.PyDLL(None).fork], ids=["Python's", "libc's"])
@pytest.mark.parametrize(("seed", "distinct"), [({}, 4), ({"seed": 1.0}, 1)])
def test_forked_workers_draw_their_own_numbers_unless_seeded(fork, seed, distinct):
    model = generator("RandomUniform", shape=[2], **seed)
    model()
    assert len({draw.tobytes() for draw in draws_of_forks(model, fork)}) == distinct


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_so_do_those_of_an_artifact_whose_code_takes_no_new_seed(monkeypatch):
    call = entry.call_runtime
    without = lambda b, context, name, *rest: name.name == "RESEED" or call(b, context, name, *rest)
    monkeypatch.setattr(entry, "call_runtime", without)
    node = make_node("RandomUniform", [], ["y"], shape=[2])
    model = onnxite.compile(make_model([node], {}, ["y"]), cache=False)
    model()
    assert len({draw.tobytes() for draw in draws_of_forks(model, os.fork)}) == 4
