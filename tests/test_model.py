"""Calling a model: the forms of inputs, the options of a run, and life in a server."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import pty
import signal
import subprocess
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import psutil
import pytest

import onnxite
from onnxite import InputError, RunError, ops
from onnxite import symbolic as sym
from onnxite.api import compile_with
from onnxite.graph import compute, concat
from support import assert_matches, compiled, random
from support.texts import parsed


@pytest.fixture(scope="module")
def double():
    return compiled(lambda x: {"y": x * 2.0}, x="f32[n, m]")


@pytest.fixture(scope="module")
def counter():
    """Counts up to `n`, so that -1 never ends."""
    text = """count (int64 n) => (int64 total) {
        zero = Constant<value = int64 {0}>()
        one = Constant<value = int64 {1}>()
        go = Constant<value = bool {1}>()
        total = Loop("", go, zero) <body = step (int64 i, bool c, int64 s) => (bool more, int64 t) {
            t = Add(s, one)
            same = Equal(t, n)
            more = Not(same)
        }>
    }"""
    return onnxite.compile(parsed(text))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": unaligned,
    "unpickled": lambda x: pickle.loads(pickle.dumps(x)),
    "subclass": lambda x: x.view(np.recarray),
    "lists": lambda x: x.tolist(),
    "rows": list,
    "buffer": memoryview,
    "dlpack": OnlyDLPack,
}


@pytest.mark.parametrize("form", FORMS)
def test_an_input_may_come_in_any_form(double, form):
    x = random(3, 5)
    assert_matches(double(FORMS[form](x)), x * 2)
    assert_matches(double.run({"x": FORMS[form](x)})["y"], x * 2)
    assert_matches(double(x=FORMS[form](x)), x * 2)


@pytest.mark.parametrize("form", ["read-only", "unpickled", "subclass", "dlpack"])
def test_a_dense_input_is_not_copied(double, form):
    x = FORMS[form](np.ones((1000, 1000), np.float32))
    tracemalloc.start()
    double(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_bfloat16_comes_through_dlpack():
    class BFloat:
        def __init__(self, array):
            capsule = array.view(np.uint16).__dlpack__()
            unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_uint8.from_address(tensor + 20).value = 4
            self.__dlpack__ = lambda: capsule

    model, x = compiled(lambda x: -x, x="bf16[n]"), random(5, dtype=ml_dtypes.bfloat16)
    assert_matches(model(BFloat(x)), -x)
    with pytest.raises(InputError, match=r"expected bf16\[n\], got uint16"):
        model(OnlyDLPack(x.view(np.uint16)))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": np.zeros((2, 3))}, r"'x': expected f32\[n, m\], got float64\[2, 3\]"),
        ({"x": random(3)}, r"expected f32\[n, m\], got float32\[3\]"),
        ({"x": None}, "got NoneType"),
        ({"x": [[1], [2, 3]]}, "got a list"),
        ({"x": [["1"]]}, "other than real numbers"),
        ({"z": random(2, 3)}, r"expected the inputs \['x'\], got \['z'\]"),
        ({"x": random(2, 3), "z": 1}, r"got \['x', 'z'\]"),
        ({}, r"got \[\]"),
        ([random(2, 3)], "expected a dict"),
    ],
)
def test_a_wrong_input_is_told_what_was_expected(double, feeds, message):
    double(random(1, 1))
    with pytest.raises(InputError, match=message):
        double.run(feeds)


@pytest.mark.parametrize("values", [[1.5], [256], [-1], [np.int64(300)], [float("nan")]])
def test_a_list_is_never_rounded_or_wrapped_into_integers(values):
    model = compiled(lambda x: x + 1, x="u8[n]")
    assert model([1, 2.0]).tolist() == [2, 3]
    with pytest.raises(InputError, match=r"expected u8\[n\]"):
        model(values)


def test_each_input_is_given_once(double):
    x = random(1, 1)
    for call in (lambda: double(x, x), lambda: double(x, x=x), double):
        with pytest.raises(InputError, match="expected the inputs"):
            call()


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"threads": 1.5},
        {"max_memory": "1G"},
        {"target": "z80"},
        {"shapes": {"x": 3}},
        {"shapes": {"x": (-1,)}},
        {"shapes": {"z": (1,)}},
        {"outputs": "y"},
        {"outputs": ["z"]},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options)).removesuffix("s")):
        onnxite.compile(parsed("g (float[n] x) => (float[n] y) { y = Neg(x) }"), **options)


def test_outputs_exposes_an_intermediate():
    model = parsed("g (float[n] x) => (float[n] y) { t = Neg(x)\n y = Exp(t) }")
    assert onnxite.compile(model, outputs=["t"]).run({"x": [1, 2]})["t"].tolist() == [-1, -2]


def test_out_is_written_and_returned(double):
    x, into = random(3, 5), np.zeros((5, 3), np.float32).T
    assert double.run({"x": x}, out={"y": into})["y"] is into
    assert_matches(into, x * 2)
    for out in ({"y": into[:1]}, {"y": into.astype(float)}, {"y": [0]}, {"z": into}):
        with pytest.raises(InputError, match="out"):
            double.run({"x": x}, out=out)


def test_a_later_run_leaves_earlier_outputs_alone(double):
    first = double(np.ones((2, 2), np.float32))
    double(np.zeros((2, 2), np.float32))
    assert first.tolist() == [[2, 2], [2, 2]]


def test_timeout_stops_an_endless_loop(counter):
    with pytest.raises(RunError, match=r"timeout of 0\.05 s"):
        counter.run({"n": -1}, timeout=0.05)
    assert counter(100_000) == 100_000


def test_ctrl_c_stops_an_endless_loop(counter):
    counter(1)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        counter(np.array(-1))
    signal.signal(signal.SIGINT, previous)
    assert counter(7) == 7


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "in the pool"])
def long_kernel(request):
    """For 2**18 values, one kernel that would take many minutes."""

    def sums(x):
        term = lambda i: lambda j, k: sym.apply("tanh", x[i] * x[j] + x[k])
        return compute(x.shape, lambda i: sym.reduce("add", [x.size, 64], term(i)))

    padded = lambda x: sums(concat([x, compute([64], lambda _: 0.0)], 0))
    return onnxite.compile(onnxite.trace(padded, x="f32[n]"), threads=request.param)


def test_timeout_stops_a_long_kernel(long_kernel):
    few = random(300)
    before = long_kernel(few)
    with pytest.raises(RunError, match=r"timeout of 0\.05 s"):
        long_kernel.run({"x": random(2**18)}, timeout=0.05)
    assert np.array_equal(long_kernel(few), before)


def test_ctrl_c_stops_a_long_kernel(long_kernel):
    x, previous = random(2**18), signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        long_kernel(x)
    signal.signal(signal.SIGINT, previous)


def test_max_memory_bounds_each_run_alone():
    def graph(a, b):
        return ops.matmul(ops.matmul(a, ops.transpose(a)), a), b + 1.0

    model = onnxite.compile(onnxite.trace(graph, a="f32[n, 1]", b="f32[m]"), max_memory=2_000_000)
    with pytest.raises(RunError, match=r"needs 4,000,000 bytes.*max_memory at 2,000,000"):
        model(random(1, 1), random(1_000_000))
    model(random(600, 1), random(1))  # its scratch stays with the model, and must give way
    assert_matches(model(random(1, 1), random(400_000))[1], random(400_000) + 1)


def test_a_model_for_another_cpu_saves_but_does_not_run(tmp_path):
    other = "aarch64" if os.uname().machine == "x86_64" else "x86-64-v3"
    model = onnxite.compile(onnxite.trace(lambda x: x + 1.0, x="f32[2]"), target=other)
    model.save(tmp_path / "other.oxt")
    for use in (lambda: model(random(2)), lambda: onnxite.load(tmp_path / "other.oxt")):
        with pytest.raises(onnxite.UnsupportedError, match="compiled for Linux on"):
            use()


def test_the_unoptimized_build_has_a_kernel_for_each_operator():
    graph = onnxite.trace(lambda x: ops.exp(x) + 1.0, x="f32[n]")
    plain, fused = compile_with(graph, optimize=False), compile_with(graph)
    assert (len(plain._program.plan.kernels), len(fused._program.plan.kernels)) == (2, 1)
    assert_matches(plain(random(9)), fused(random(9)))


def test_threads_compile_and_call_at_once(double):
    def work(n):
        own = compiled(lambda x: x + float(n), x="f32[n, m]")
        for rows in range(1, 40):
            x = random(rows, n + 1)
            assert_matches(own(double(x)), x * 2 + n)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_and_compiles_though_another_thread_was_compiling():
    model = onnxite.compile(onnxite.trace(ops.exp, x="f32[n]"), threads=2)
    x, inside = random(1 << 20), threading.Event()
    model(x)

    def slow(x):
        inside.set()
        threading.Event().wait(0.2)
        return x

    def child():
        assert_matches(compiled(lambda x: -x, x="f32[n]")(model(x)), -np.exp(x))

    other = threading.Thread(target=onnxite.trace, args=(slow,), kwargs={"x": "f32[1]"})
    other.start()
    inside.wait()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    other.join()
    assert process.exitcode == 0


def test_dropping_a_model_frees_it_at_once(tmp_path):
    weights = random(2000, 2000)
    graph = lambda x: ops.matmul(ops.matmul(x, ops.constant(weights)), ops.transpose(x))
    compiled(graph, x="f32[n, 2000]").save(tmp_path / "model.oxt")
    x, process = random(200, 2000), psutil.Process()

    def cycle():
        model = onnxite.load(tmp_path / "model.oxt")
        model(x)
        with pytest.raises(InputError):
            model(x[:, :1])
        return weakref.ref(model._variants.first)

    gc.disable()
    try:
        cycle(), cycle()
        before = process.memory_info().rss, process.num_fds()
        assert not any(cycle()() for _ in range(10))
        assert process.memory_info().rss - before[0] < 8 << 20
        assert process.num_fds() == before[1]
    finally:
        gc.enable()


def test_the_compiler_is_imported_only_when_it_is_needed(double, tmp_path):
    double.save(tmp_path / "double.oxt")
    script = f"""
import sys, onnxite, onnxite.ort
assert onnxite.load({str(tmp_path / "double.oxt")!r})([[1]]) == 2
heavy = {{"onnx", "llvmlite", "rich", "onnxite.driver.compiler", "onnxite.graph"}}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
assert onnxite.ops.size and onnxite.backend.prepare
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_long_compile_shows_progress_on_a_terminal_only(monkeypatch, capfd):
    from onnxite.driver import progress

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress("m.onnx"):
        threading.Event().wait(0.3)
    assert capfd.readouterr().err == ""
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr, open(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr(sys, "stderr", stderr)
        with progress.progress("[m].onnx") as report:
            report("packing")
            seen = b""
            while b"Compiling [m].onnx: packing" not in seen and len(seen) < 2000:
                seen += shown.read(4096)
        monkeypatch.undo()
    assert b"Compiling [m].onnx: packing" in seen
