"""A model's share of the machine: threads, control groups, idle time and memory."""

import gc
import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxite
from onnxite import ops
from onnxite.runtime import resources
from support import assert_matches, compiled, random


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Puts the process in mock control groups, on a machine of 64 cores."""
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_MOUNTS", tmp_path / "mounts", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace("$HERE", str(tmp_path)))

    return write


NESTED = {"membership": "0::/a/b\n", "cpu.max": "max 100000", "other/cpu.max": "1 100000"}
LEGACY = {"membership": "5:memory:/m\n4:cpu,cpuacct:/a\n", "cpu/a/cpu.cfs_period_us": "100000"}
# A container's own group is the root of each mount, and the process is in a group below it.
CONTAINED = {
    "membership": "5:memory:/pod/box/job\n4:cpu,cpuacct:/pod/box/job\n0::/pod/box/job\n",
    "mounts": (
        "21 20 0:19 / /proc rw,nosuid shared:5 - proc proc rw\n"
        "31 30 0:26 /pod/box $HERE/memory ro master:9 - cgroup cgroup rw,memory\n"
        "32 30 0:27 /pod/box $HERE/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "33 30 0:28 /pod/box $HERE/version\\0402 ro - cgroup2 cgroup2 rw\n"
        "34 30 0:28 /pod/other $HERE/other ro - cgroup2 cgroup2 rw\n"
    ),
    "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    "other/cpu.max": "1 100000",
    "memory/pod/memory.limit_in_bytes": "5",  # a group of the container's, not the pod
}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "99900000 100000\n"}, 64),
        ({"membership": "0::/outside/the/container\n", "cpu.max": "5000 100000"}, 1),
        (NESTED, 64),
        (NESTED | {"a/b/cpu.max": "400000 100000"}, 4),
        (NESTED | {"a/b/cpu.max": "400000 100000", "a/cpu.max": "200000 100000"}, 2),
        (LEGACY | {"cpu/a/cpu.cfs_quota_us": "300000"}, 3),
        (LEGACY | {"cpu/a/cpu.cfs_quota_us": "-1"}, 64),
        (CONTAINED, 64),
        (CONTAINED | {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000"}, 3),
        (CONTAINED | {"version 2/job/cpu.max": "500000 100000"}, 5),
    ],
)
def test_threads_follow_the_tightest_quota(groups, files, threads):
    groups(files)
    assert resources.default_threads() == threads


@pytest.mark.parametrize(
    "files",
    [
        NESTED | {"a/memory.max": "1000000", "a/b/memory.max": "max"},
        LEGACY | {"memory/m/memory.limit_in_bytes": "1000000"},
        LEGACY | {"memory/memory.stat": "cache 7\nhierarchical_memory_limit 1000000\nrss 9\n"},
        CONTAINED | {"memory/job/memory.limit_in_bytes": "1000000"},
        CONTAINED | {"version 2/job/memory.max": "1000000"},
    ],
)
def test_a_run_s_memory_follows_the_tightest_limit(groups, files):
    groups(files)
    with pytest.raises(onnxite.RunError, match="max_memory at 1,000,000"):
        compiled(ops.exp, x="f32[n]")(random(300_000))


def test_threads_follow_the_affinity_mask():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert compiled(ops.exp, x="f32[n]").threads == 1
    finally:
        os.sched_setaffinity(0, cores)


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


@pytest.mark.parametrize("main", ["", FORKING], ids=["ends", "forks"])
def test_a_thread_compiles_whatever_the_main_one_does(main):
    """In a new process, since what goes wrong depends on the order of imports."""
    said = subprocess.check_output([sys.executable, "-c", SERVER + main], text=True, timeout=120)
    assert said.split() == ["2.0"] * 3
