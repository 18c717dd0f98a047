"""The ONNX Runtime face: the same calls are made on it and on the real one."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as real_state

from onnxite import ort as face
from support import random
from support.texts import parsed


def content(graph, **initializers):
    model = parsed(graph)
    for name, value in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    model.producer_name, model.doc_string, model.model_version = "tests", "about", 3
    return model.SerializeToString()


MODEL = content(
    """g (float[batch, ?] x, float s, float[1] w) => (float[batch, ?] y, int64[2] size) {
        t = Mul(x, s)
        y = Add(t, w)
        size = Shape(x)
    }""",
    w=np.ones(1, np.float32),
)
X, S = np.arange(6, dtype=np.float32).reshape(2, 3), np.array(2, np.float32)
FEEDS = {"x": X, "s": S}


def plain(value):
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tolist()
    return [type(value), *map(plain, value)] if isinstance(value, (list, tuple)) else value


def session(ort, model=MODEL, options=None):
    options = options or ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def assert_same(calls):
    assert plain(calls(face)) == plain(calls(onnxruntime))


def described(args):
    return [(arg.name, arg.type, arg.shape) for arg in args]


@pytest.mark.parametrize(
    ("names", "feeds"),
    [
        (None, FEEDS),
        ([], FEEDS),
        (["size", "y"], FEEDS),
        (("y",), FEEDS | {"w": np.array([5], np.float32)}),
        (None, FEEDS | {"x": [[1, 2], [3, 4.5]]}),
        (None, FEEDS | {"x": X.T}),
        (None, FEEDS | {"x": X[:0]}),
        (None, FEEDS | {"s": S.reshape(1)}),
        (None, FEEDS | {"s": [3]}),
    ],
)
def test_run(names, feeds):
    assert_same(lambda ort: session(ort).run(names, feeds))


def test_a_scalar_fed_as_a_vector_comes_out_as_one():
    model = content("g (float s) => (float y) { y = Neg(s) }")
    assert_same(lambda ort: [session(ort, model).run(None, {"s": s}) for s in (S, S.reshape(1))])


def test_what_a_session_says_of_its_model():
    def calls(ort):
        made = session(ort)
        meta = made.get_modelmeta()
        fields = "producer_name graph_name graph_description domain description version"
        return (
            described([*made.get_inputs(), *made.get_overridable_initializers()]),
            [(arg.name, arg.type, arg.shape[0]) for arg in made.get_outputs()],
            [meta.custom_metadata_map, *[getattr(meta, name) for name in fields.split()]],
            [made.get_providers(), made.get_provider_options(), ort.get_device()],
            made.get_session_options().intra_op_num_threads,
        )

    assert_same(calls)


def test_types_sequences_and_strings():
    model = content("""g (double[1] a, float16[1] b, bool[1] c, string[1] d, seq(uint8[2]) e)
        => (string[1] y, seq(uint8[2]) z) { y = Identity(d)\n z = Identity(e) }""")
    feeds = {"a": [1], "b": np.ones(1, np.float16), "c": [True], "d": np.array(["é"])}
    feeds["e"] = [np.array([1, 2], np.uint8)]
    assert_same(lambda ort: described(session(ort, model).get_inputs()))
    assert_same(lambda ort: session(ort, model).run(None, feeds))


def test_options():
    def calls(ort):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_free_dimension_override_by_name("batch", 2)
        made = session(ort, options=options)
        return (
            options.get_session_config_entry("session.intra_op.allow_spinning"),
            int(options.graph_optimization_level),
            described(made.get_inputs()),
            made.run(None, FEEDS, ort.RunOptions()),
        )

    assert_same(calls)


def test_io_binding_and_values():
    def calls(ort):
        made, into = session(ort), np.zeros_like(X)
        value = ort.OrtValue.ortvalue_from_numpy(X.copy())
        binding = made.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_cpu_input("s", S)
        binding.bind_input("w", "cpu", 0, np.float32, [1], S.ctypes.data)
        binding.bind_output("y", "cpu", 0, np.float32, into.shape, into.ctypes.data)
        binding.bind_output("size")
        value.update_inplace(X + 1)
        made.run_with_iobinding(binding)
        values = {"x": value, "s": ort.OrtValue.ortvalue_from_numpy(S)}
        return (
            [into, *binding.copy_outputs_to_cpu()],
            [(v.shape(), v.data_type(), v.device_name()) for v in binding.get_outputs()],
            [v.numpy() for v in made.run_with_ort_values(["y"], values)],
            made.run(["y"], values),
        )

    assert_same(calls)


def misaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def read_only(x):
    x.flags.writeable = False
    return x


def run_at_address(ort, value):
    made = session(ort)
    binding = made.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, value.shape(), value.data_ptr())
    binding.bind_cpu_input("s", S)
    binding.bind_output("y")
    made.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


@pytest.mark.parametrize(
    "lay_out",
    [
        np.transpose,
        lambda x: x[:, ::2],
        lambda x: np.broadcast_to(x[1], (4, 3)),
        misaligned,
        read_only,
    ],
    ids=["transposed", "stepped", "broadcast", "misaligned", "read-only"],
)
def test_a_value_holds_its_array_densely(lay_out):
    def calls(ort):
        x = lay_out(X.copy())
        value = ort.OrtValue.ortvalue_from_numpy(x)
        arrays = [np.asarray(value), np.asarray(value, np.float64), np.array(value)]
        return run_at_address(ort, value), arrays, [np.shares_memory(a, x) for a in arrays]

    assert_same(calls)


def test_a_value_keeps_its_shape_and_takes_another_as_contents():
    def calls(ort):
        x = X.copy()
        value = ort.OrtValue.ortvalue_from_numpy(x)
        x.shape = value.numpy().shape = (6,)
        value.update_inplace(ort.OrtValue.ortvalue_from_numpy(X + 1))
        return value.shape(), x, np.from_dlpack(value).copy()

    assert_same(calls)


def test_a_strided_input_is_copied_when_it_is_bound():
    def calls(ort):
        made, x = session(ort), X.copy().T
        binding = made.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_cpu_input("s", S)
        binding.bind_output("y")
        x[0, 0] = 9
        made.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    assert_same(calls)


def test_swapped_bytes_are_read_as_numpy_reads_them():
    """ONNX Runtime takes them for its own order."""
    swapped, made = X.astype(X.dtype.newbyteorder()), session(face)
    (want,) = made.run(["y"], FEEDS)
    assert np.array_equal(run_at_address(face, face.OrtValue.ortvalue_from_numpy(swapped)), want)
    binding = made.io_binding()
    binding.bind_input("x", "cpu", 0, swapped.dtype, swapped.shape, swapped.ctypes.data)
    binding.bind_cpu_input("s", S)
    binding.bind_output("y")
    made.run_with_iobinding(binding)
    assert np.array_equal(binding.copy_outputs_to_cpu()[0], want)


def test_a_value_refuses_a_list_and_spares_a_read_only_array():
    with pytest.raises(face.InvalidArgument, match="not a list"):
        face.OrtValue.ortvalue_from_numpy([1.0])
    with pytest.raises(face.InvalidArgument, match="read-only"):
        face.OrtValue.ortvalue_from_numpy(read_only(X.copy())).update_inplace(X + 1)


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    session(ort).run(None, FEEDS, options)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("NoSuchFile", lambda ort: session(ort, "missing.onnx")),
        ("InvalidProtobuf", lambda ort: session(ort, MODEL[:40])),
        ("InvalidArgument", lambda ort: session(ort).run(["z"], FEEDS)),
        ("InvalidArgument", lambda ort: session(ort).run(None, FEEDS | {"z": S})),
        ("InvalidArgument", lambda ort: session(ort).run(None, FEEDS | {"x": X.astype(float)})),
        ("InvalidArgument", lambda ort: session(ort).run(None, FEEDS | {"x": X[0]})),
        ("InvalidArgument", lambda ort: session(ort).run(None, FEEDS | {"w": random(2)})),
        ("Fail", terminated),
        (ValueError, lambda ort: session(ort).run(None, {"x": X})),
        (TypeError, lambda ort: session(ort, 3)),
    ],
)
def test_exceptions(name, call):
    for ort, exceptions in ((onnxruntime, real_state), (face, face)):
        with pytest.raises(getattr(exceptions, name) if isinstance(name, str) else name):
            call(ort)


@pytest.mark.parametrize("ort", [face, onnxruntime])
def test_a_missing_provider_warns(ort):
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        made = ort.InferenceSession(MODEL, providers=providers)
    assert made.get_providers() == ["CPUExecutionProvider"]


def test_terminate_stops_a_loop_from_another_thread():
    made = session(
        face,
        content("""g (bool go) => (bool y) {
        y = Loop("", go, go) <body = b (int64 i, bool c, bool s) => (bool more, bool t) {
            more = Identity(s)
            t = Identity(s)
        }>
    }"""),
    )
    options = face.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(face.Fail, match="stopped"):
        made.run(None, {"go": np.array(True)}, options)
    options.terminate = False
    assert not made.run(None, {"go": np.array(False)}, options)[0]


class Labelled(face.InferenceSession):
    def __init__(self, label):
        super().__init__(MODEL)
        self.label = label


def test_a_subclass_pickles():
    copy = pickle.loads(pickle.dumps(Labelled("mine")))
    assert copy.label == "mine"
    assert plain(copy.run(None, FEEDS)) == plain(session(onnxruntime).run(None, FEEDS))


def test_install_stands_in_for_the_real_package():
    script = """
import sys, onnxite
onnxite.ort.install()
import onnxruntime, onnxruntime.capi._pybind_state as state
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf, NoSuchFile
from onnxruntime.capi import onnxruntime_inference_collection as collection
assert onnxruntime is state is collection is onnxite.ort
assert not any("/onnxruntime/" in (getattr(m, "__file__", "") or "") for m in sys.modules.values())
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)
