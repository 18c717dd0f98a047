"""A model's threads and memory follow the process's control groups and affinity."""

import os
import shutil
import subprocess

import pytest

import onnxite
from onnxite import ops
from onnxite.platforms.linux import linking, resources
from support import compiled, random


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """Puts the process in mock control groups, on a machine of 64 cores."""
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace("$HERE", str(tmp_path)))

    return write


PROBE = """
#define CGROUPS "."
#define MEMBERSHIP "membership"
#define MOUNTS "mounts"
%s
static int fail(const char *format, ...) { return -1; }
int main(void) { printf("%%d %%ld", (int)lesserOf(64, groupCores()), (long)usableMemory()); }
"""


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    """The threads and the memory that a C library finds among the mocks in a folder."""
    if not shutil.which("cc"):
        pytest.skip("needs cc")
    probe = tmp_path_factory.mktemp("probe") / "probe"
    source = PROBE % linking.system_glue()
    subprocess.run(["cc", "-xc", "-", "-o", probe], input=source, text=True, check=True)
    return lambda folder: tuple(map(int, subprocess.check_output([probe], cwd=folder).split()))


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
def test_threads_follow_the_tightest_quota(groups, files, threads, in_c, tmp_path):
    groups(files)
    assert resources.default_threads() == threads
    assert in_c(tmp_path) == (threads, resources.default_memory())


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
def test_a_run_s_memory_follows_the_tightest_limit(groups, files, in_c, tmp_path):
    groups(files)
    assert in_c(tmp_path)[1] == 1_000_000
    with pytest.raises(onnxite.RunError, match="max_memory at 1,000,000"):
        compiled(ops.exp, x="f32[n]")(random(300_000))


def test_threads_follow_the_affinity_mask():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert compiled(ops.exp, x="f32[n]").threads == 1
    finally:
        os.sched_setaffinity(0, cores)
