"""Nothing of one calling thread stays in the pool, and a caller needs little stack.

Each script has a process of its own, in which it is the pool's first caller.
"""

import os
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest

import onnxite
from onnxite import ops
from support import make_model

PRELUDE = """
import os, signal, threading, time
import numpy as np
import onnxite
from onnxite import ops

def tasks():
    return set(map(int, os.listdir("/proc/self/task")))

def on_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    thread.join()
    while thread.native_id in tasks():
        time.sleep(0.001)
    return results[0]
"""
FIRST_CALL = """
model = onnxite.compile(onnxite.trace(ops.exp, x="f32[n]"), threads=3)
x, cores = np.zeros(1 << 20, np.float32), os.sched_getaffinity(0)

def pin():
    os.sched_setaffinity(0, [min(cores)])

def workers_started_by(call):
    before = tasks()
    call()
    assert len(workers := tasks() - before) == 2
    return workers

def assert_allowed(workers, wanted):
    assert [os.sched_getaffinity(worker) for worker in workers] == [wanted] * 2
"""
AFFINITIES = {
    "a pinned thread": """
assert_allowed(workers_started_by(lambda: on_thread(lambda: (pin(), model(x)))), cores)
""",
    "a pinned process, until it is freed": """
pin()
workers = workers_started_by(lambda: model(x))
assert_allowed(workers, {min(cores)})
os.sched_setaffinity(0, cores)
time.sleep(0.05)
model(x)
assert_allowed(workers, cores)
""",
    "a free thread beside a pinned main one": """
pin()
call = lambda: (os.sched_setaffinity(0, [max(cores)]), model(x))
assert_allowed(workers_started_by(lambda: on_thread(call)), {min(cores), max(cores)})
""",
}
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def run(*scripts):
    command = sys.executable, "-c", "".join([PRELUDE, *scripts])
    alone = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # or NumPy has threads that take signals
    done = subprocess.run(command, env=alone, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


@needs_two_cores
@pytest.mark.parametrize("caller", AFFINITIES)
def test_workers_run_where_the_process_or_their_caller_may(caller):
    run(FIRST_CALL, AFFINITIES[caller])


@needs_two_cores
def test_a_pinned_thread_gives_a_model_the_processs_threads():
    graph, counts = onnxite.trace(ops.exp, x="f32[n]"), []

    def pinned():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        counts.append(onnxite.compile(graph).threads)

    thread = threading.Thread(target=pinned)
    thread.start()
    thread.join()
    assert counts == [onnxite.compile(graph).threads]


SIGWAIT = """
workers_started_by(lambda: model(x))
assert signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) == set()
os.kill(os.getpid(), signal.SIGTERM)
assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM
"""


def test_workers_leave_signals_to_the_program():
    run(FIRST_CALL, SIGWAIT)


GRAPHS = {
    "heavy kernels": """
def function(x):
    weights = ops.constant(np.ones((32, 32, 3, 3), np.float32))
    y = ops.conv(x, weights, pads=[1, 1, 1, 1])
    return ops.softmax(ops.matmul(y, y))
types = {"x": "f32[1, 32, 48, 48]"}
""",
    "a kernel with much to keep": """
def function(**xs):
    return ops.sum(*map(ops.transpose, xs.values()))
types = {f"x{i}": "f64[70, 70]" for i in range(40)}
""",
    "a long entry": """
from onnxite.lowering import outlining
outlining.LONGEST_WHOLE = 100
def function(x):
    for _ in range(100):
        x = ops.softmax(ops.matmul(x, x))
    return x
types = {"x": "f32[16, 16]"}
""",
    "many host calls": """
def function(x):
    for _ in range(80):
        x = ops.cast(ops.cast(x + 1.0, "string"), "f32")
    return x
types = {"x": "f32[3]"}
""",
}
ON_THE_SMALLEST_STACK = """
graph = onnxite.trace(function, **types)
threading.stack_size(32768)
first = on_thread(lambda: onnxite.compile(graph, threads=1))
assert threading.stack_size(32768) == 32768
first.save(path)
rng = np.random.default_rng(0)
inputs = [rng.random(info.shape).astype(info.dtype) for info in first.inputs]
got = [on_thread(lambda: model(*inputs)) for model in (first, onnxite.load(path, threads=2))]
assert all(np.array_equal(y, first(*inputs)) for y in got)
"""
AS_NUMPY_SAYS = "np.testing.assert_allclose(got[1], sum(inputs).T)"


@pytest.mark.parametrize("name", GRAPHS)
def test_the_smallest_stack_will_do(name, tmp_path):
    judge = AS_NUMPY_SAYS if "keep" in name else ""
    run(f"path = {str(tmp_path / 'model.oxt')!r}", GRAPHS[name], ON_THE_SMALLEST_STACK, judge)


@pytest.mark.parametrize("source", ["onnxite.trace(lambda x: x + x, x='f32[]')", "path"])
def test_a_first_compile_imports_the_compiler_on_the_smallest_stack(source, tmp_path):
    doubling = [onnx.helper.make_node("Add", ["x", "x"], ["y"])]
    onnx.save(make_model(doubling, {"x": np.float32(0)}, ["y"]), path := tmp_path / "model.onnx")
    script = f"""
import threading, onnxite
path = {str(path)!r}
threading.stack_size(32768)
threading.Thread(target=lambda: print(onnxite.compile({source}, cache=False)(1.0))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2.0\n"
