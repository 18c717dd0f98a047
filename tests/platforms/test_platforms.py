"""What is particular to an operating system stays in its folder, and others are refused clearly."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import onnxite
from onnxite.target import host

PACKAGE = Path(onnxite.__file__).parent
OF_LINUX = re.compile(r"pthread_|posix_|sched_|madvise|cgroup|/proc/|/sys/|-linux-|\.so\b")
OF_WINDOWS = re.compile(r"kernel32|ucrt|-windows-(elf|gnu)|mingw|\.dll\b")


@pytest.mark.parametrize(("name", "words"), [("linux", OF_LINUX), ("windows", OF_WINDOWS)])
def test_only_a_platform_uses_its_systems_interfaces(name, words):
    sources = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.in")]
    users = {file.parent for file in sources if words.search(file.read_text("utf-8"))}
    assert users == {PACKAGE / "platforms" / name}


def test_a_target_of_an_unknown_platform_is_refused():
    target = dataclasses.replace(host(), platform="plan9")
    with pytest.raises(onnxite.UnsupportedError, match="unknown platform 'plan9'"):
        onnxite.compile(onnxite.trace(lambda x: x + x, x="f32[]"), target=target)


ELSEWHERE = """
import ctypes, mmap, os, sys
import llvmlite.binding, ml_dtypes, numpy

sys.platform, sys.modules["fcntl"] = sys.argv[2], None
del ctypes.CDLL, mmap.MADV_HUGEPAGE, mmap.MAP_PRIVATE, os.geteuid, os.sched_getaffinity
import onnxite
from onnxite.driver import compiler
from onnxite.driver.options import Options
from onnxite.target import TARGETS

graph = onnxite.trace(onnxite.ops.relu, x="f32[]")
print(compiler.build(graph, Options(TARGETS["aarch64"])).platform)
for attempt in (lambda: onnxite.compile(graph), lambda: onnxite.load(sys.argv[1])):
    try:
        attempt()
    except onnxite.UnsupportedError as error:
        print(error)
"""


@pytest.mark.parametrize(("system", "name"), [("plan9", "plan9"), ("darwin", "macOS")])
def test_another_system_can_compile_for_linux_but_runs_nothing(system, name):
    artifact = Path(__file__).parents[1] / "artifacts" / "format-1.oxt"
    said = subprocess.check_output([sys.executable, "-c", ELSEWHERE, artifact, system], text=True)
    built, compiling, loading = said.splitlines()
    assert built == "linux"
    assert re.match(f"Onnxite runs on Linux or Windows .*; this is {name} on ", compiling)
    assert loading.endswith(f"was compiled for Linux on x86_64, and this is {name}")
