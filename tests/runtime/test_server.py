"""A model's share of the machine: threads, idle time and memory."""

import gc
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxite
from onnxite import ops
from support import assert_matches, compiled, random
from support.systems import posix_only


def layers(x):
    return ops.matmul(
        ops.tanh(ops.matmul(x, ops.constant(random(64, 96)))), ops.constant(random(96, 8))
    )


@pytest.fixture(scope="module")
def model():
    return onnxite.compile(onnxite.trace(layers, x="f32[n, 64]"), threads=4)


def test_an_idle_model_uses_no_processor(model):
    model(random(4000, 64))
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03


def test_callers_of_one_model_get_the_same_bits_and_keep_their_outputs(model):
    inputs = [random(rows, 64) for rows in (0, 1, 7, 300, 2000)]
    alone = onnxite.compile(onnxite.trace(layers, x="f32[n, 64]"), threads=1)
    wanted = [alone(x) for x in inputs]
    order = np.random.default_rng(0).integers(len(inputs), size=400)
    with ThreadPoolExecutor(8) as pool:
        kept = list(pool.map(lambda k: model(inputs[k]), order))
    for k, got in zip(order, kept, strict=True):
        assert_matches(got, wanted[k], rtol=0, atol=0)


def test_outputs_alias_no_input_weight_or_other_output_and_outlive_their_model():
    def graph(x):
        y = x + 1.0
        return x, ops.constant(np.ones(99, np.float32)), y, y

    model, x = compiled(graph, x="f32[n]"), np.zeros(99, np.float32)
    for number, output in enumerate(first := model(x)):
        output[:] = 10 + number
    second = model(x)
    del model
    gc.collect()
    assert [set(output) for output in (x, *first)] == [{0}, {10}, {11}, {12}, {13}]
    assert [set(output) for output in second] == [{0}, {1}, {1}, {1}]


def test_dropping_a_compiled_model_frees_its_code_weights_and_arena():
    model = compiled(layers, x="f32[n, 64]")
    model(random(50, 64))
    executable = model._variants.first
    parts = [weakref.ref(part) for part in (executable._image, executable.program.weights)]
    release = executable._idle[0].release
    del model, executable
    assert [part() for part in parts] == [None, None]
    assert not release.alive


@pytest.mark.parametrize("threads", [2**20, 2**62])
def test_more_threads_than_the_pool_has_cost_no_more_memory(threads):
    graph, x = onnxite.trace(layers, x="f32[n, 64]"), random(300, 64)
    got = onnxite.compile(graph, threads=threads, max_memory=1 << 24)(x)
    assert_matches(got, onnxite.compile(graph, threads=1)(x), rtol=0, atol=0)


SERVER = """
import os, threading, time
import onnxite, logging

def logged(x):
    time.sleep(0.05)
    logging.getLogger("tracing")
    return x + 1.0

def compile_and_run():
    for _ in range(3):
        print(onnxite.compile(onnxite.trace(logged, x="f32[]"))(1.0), flush=True)

worker = threading.Thread(target=lambda: (time.sleep(0.1), compile_and_run()))
worker.start()
"""
FORKING = """
while worker.is_alive():
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
"""


@pytest.mark.parametrize(
    "main", ["", pytest.param(FORKING, marks=posix_only)], ids=["ends", "forks"]
)
def test_a_thread_compiles_whatever_the_main_one_does(main):
    """In a new process, since what goes wrong depends on the order of imports."""
    said = subprocess.check_output([sys.executable, "-c", SERVER + main], text=True, timeout=120)
    assert said.split() == ["2.0"] * 3
