"""The streams of C libraries, against those of Python."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import onnxite
from benchmarks.c_driver import VALGRIND, baseline_target
from onnxite.export import destinations, export
from support import random

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the test programs need cc")

STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")
DECODER = """
g (float[n, 2, s, 24] x, int64 pick, float[n, 2, p, 24] past_k, float[n, 2, p, 24] past_v)
    => (float[] y, float[] present_k, float[] present_v)
{
    v = Neg(x)  present_k = Concat<axis = 2>(past_k, x)  present_v = Concat<axis = 2>(past_v, v)
    all = Attention(x, present_k, present_v)  y = Gather<axis = 2>(all, pick)
}"""


def compiled(text, **options):
    proto = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["" : 24]> {text}')
    return onnxite.compile(proto, **{"state": True, "target": baseline_target()} | options)


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


class Library:
    """One stream of an export, which takes and gives arrays."""

    def __init__(self, model, folder):
        export(model._program, folder, "net")
        self._model, self._library = model, ctypes.CDLL(str(folder / "libnet.so"))
        self._handle = self.call("create", bytes(folder / "net.weights"), 1)
        self.stream = self.call("stream_create", self._handle)
        self._states = [x for x in (*model.inputs, *model.overridable) if x.name in model.state]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call("stream_free", self.stream)
        self.call("free", self._handle)

    def call(self, name, *arguments):
        function = getattr(self._library, f"net_{name}")
        function.restype = ctypes.c_int64
        words = (x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments)
        return function(*[ctypes.c_int64(x) if isinstance(x, int) else x for x in words])

    def check(self, name, *arguments):
        if ctypes.c_int(self.call(f"stream_{name}", self.stream, *arguments)).value:
            raise onnxite.OnnxiteError(ctypes.string_at(self.call("last_error")).decode())

    def _taken(self, address, shape, dtype):
        data = ctypes.string_at(int(address), int(shape.prod()) * dtype.itemsize)
        ctypes.CDLL(None).free(ctypes.c_int64(address))
        return np.frombuffer(data, dtype).reshape(shape)

    def run(self, feeds):
        """The one output."""
        (info,) = (x for x in self._model.outputs if x.name not in self._model.state.values())
        inputs = np.array([n for x in feeds.values() for n in (x.ctypes.data, *x.shape)])
        outputs = np.zeros(1 + len(info.shape), np.int64)
        self.check("run", inputs, outputs)
        return self._taken(outputs[0], outputs[1:], info.dtype)

    def set(self, number, x):
        self.check("set", number, x, np.array(x.shape, np.int64), x.ndim)

    def state(self):
        found = {}
        for number, info in enumerate(self._states):
            shape = np.zeros(len(info.shape), np.int64)
            if address := self.call("stream_get", self.stream, number, shape, shape.size):
                found[info.name] = self._taken(address, shape, info.dtype)
        return found


def assert_same_state(library, stream):
    np.testing.assert_equal(library.state(), dict(stream.state))
    assert library.call("stream_length", library.stream) == stream.length


def tokens(rows, batch=2, pick=-1):
    return {"x": random(batch, 2, rows, 24), "pick": np.array(pick)}


@pytest.fixture(scope="module")
def decoder():
    model = compiled(DECODER, state_precision="f16")
    assert {(x.element, len(x.layout)) for x in model._program.plan.states} == {("float16", 6)}
    return model


def test_a_cache_in_blocks_gives_the_bits_that_it_does_in_python(decoder, tmp_path):
    stream = decoder.stream()
    with Library(decoder, tmp_path) as library:
        assert_same_state(library, stream)
        for rows, cut in [(3, 3), (600, 520), (1, 0), (2, 2)]:
            feeds = tokens(rows)
            assert_array_equal(library.run(feeds), stream.run(feeds)["y"])
            library.check("truncate", cut)
            stream.truncate(cut)
            assert_same_state(library, stream)
        library.call("stream_reset", library.stream)
        assert library.state() == {}
        given, feeds = {name: random(3, 2, 530, 24) for name in decoder.state}, tokens(1, 3)
        for number, x in enumerate(given.values()):
            library.set(number, x)
        assert_array_equal(library.run(feeds), stream.run(feeds | given)["y"])

        for ours, pythons in [
            (lambda: library.run(tokens(1, 3, 7)), lambda: stream.run(tokens(1, 3, 7))),
            (lambda: library.check("truncate", 532), lambda: stream.truncate(532)),
        ]:
            with pytest.raises(onnxite.OnnxiteError) as in_c:
                ours()
            with pytest.raises(onnxite.OnnxiteError) as in_python:
                pythons()
            assert str(in_c.value) == str(in_python.value)
        for number, x, cause in [
            (0, random(3, 2, 4), "got a rank of 3"),
            (0, random(3, 2, 4, 5), "got 5 on axis 3"),
            (2, random(1), "no state 2"),
        ]:
            with pytest.raises(onnxite.OnnxiteError, match=cause):
                library.set(number, x)
        with pytest.raises(onnxite.OnnxiteError, match="out of memory"):
            library.check("set", 0, random(1), np.array([2**40, 2, 2**40, 24]), 4)
        assert_same_state(library, stream)


@pytest.mark.parametrize(("code", "dtype"), [(10, np.float16), (16, bfloat16)])
def test_a_state_in_sixteen_bits_is_rounded_as_numpy_rounds(code, dtype, tmp_path):
    model = compiled(f"""g (float[1] x, float[p] past) => (float[] present) {{
        a = Cast<to = {code}>(past)  b = Cast<to = {code}>(x)
        both = Concat<axis = 0>(a, b)  present = Cast<to = 1>(both) }}""")
    assert model._program.plan.states[0].element == np.dtype(dtype).name
    # Every exponent, at each tie and on both sides of it.
    bits = (np.arange(2**20, dtype=np.uint32) << 12)[:, None] + np.uint32([0, 1, 2**12 - 1])
    values = bits.ravel().view(np.float32)
    with Library(model, tmp_path) as library, np.errstate(all="ignore"):
        library.set(0, values)
        got, want = library.state()["past"], values.astype(dtype).astype(np.float32)
        assert_array_equal(got, want)
        assert_array_equal(np.signbit(got), np.signbit(want))


def test_states_that_are_replaced_start_as_zeros_or_their_default(tmp_path):
    model = compiled("""
    g (float[n, 3] x, float[p, 3] past, float[n, 3] h, int64 count)
        => (float[] y, float[] present, float[] hn, int64 next_count)
    <int64 count = {34}, int64 one = {1}>
    { present = Concat<axis = 0>(past, x)  hn = Add(h, x)  y = Mul(h, x)
      next_count = Add(count, one) }""")
    stream = model.stream()
    with Library(model, tmp_path) as library:
        with pytest.raises(onnxite.OnnxiteError, match=r"got f32\[5, 2\]"):
            library.run({"x": random(5, 2)})
        for batch in (2, 4):
            for feeds in [{"x": random(batch, 3)}] * 3:
                assert_array_equal(library.run(feeds), stream.run(feeds)["y"])
            assert library.state()["count"] == 37
            with pytest.raises(onnxite.OnnxiteError, match="'h' is not one that only grows"):
                library.check("truncate", 1)
            assert_same_state(library, stream)
            library.check("truncate", 0)
            stream.truncate(0)


AT_ONCE = Path(__file__).with_name("streams_at_once.c")


def test_copies_of_a_stream_run_at_once_and_leak_nothing(decoder, tmp_path):
    export(decoder._program, tmp_path, "net")
    run(tmp_path, "cc", *STRICT, "-I.", AT_ONCE, "libnet.a", "-lm", "-pthread", "-o", "main")
    run(tmp_path, "./main")
    if shutil.which("valgrind"):
        run(tmp_path, *VALGRIND, "./main")


def test_any_names_stay_text_and_exports_with_and_without_state_replace_each_other(tmp_path):
    name = '*/ "%s" ??/ ${name}\n#error é'
    proto = onnx.parser.parse_model("""<ir_version: 11, opset_import: ["" : 24]>
    g (float x, float h) => (float y, float hn) { hn = Add(h, x)  y = Exp(x) }""")
    proto.graph.input[1].name = proto.graph.node[0].input[0] = name
    for state in ({name: "hn"}, None):
        export(onnxite.compile(proto, state=state)._program, tmp_path, "net")
        assert len(destinations(tmp_path, "net")) == 5
        assert ("net_run" in (tmp_path / "net.h").read_text()) == (state is None)
        run(tmp_path, "cc", *STRICT, "example.c", "libnet.a", "-lm", "-pthread", "-o", "example")
        assert run(tmp_path, "./example").startswith(b"y: [], starting with 1\n")
        if shutil.which("c++"):
            run(tmp_path, "c++", *STRICT, "-fsyntax-only", "-x", "c++", "net.h")
