"""C libraries for musl. Zig would serve too, but takes long to build its musl the first time."""

import platform
import shutil
import subprocess

import numpy as np
import pytest

import onnxite
from onnxite import cli, ops
from support import assert_matches

COMPILER = f"{platform.machine()}-linux-musl-gcc"
pytestmark = pytest.mark.skipif(not shutil.which(COMPILER), reason="needs musl-tools")

# Two libraries, and enough work for their pool, which a forked child must start afresh.
PROGRAM = r"""
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#include "one.h"
#include "two.h"

enum { N = 1 << 20 };
static float x[N];

int main(void) {
    for (int i = 0; i < N; i++) x[i] = (float)i / N;
    one_model *one = one_create("one.weights", 2);
    two_model *two = two_create("two.weights", 2);
    one_outputs first;
    two_outputs second;
    int status;
    if (one_run(one, &(one_inputs){{x, {N}}}, &first)) return 1;
    if (fork()) return wait(&status) < 0 || status;
    alarm(60);
    if (two_run(two, &(two_inputs){{*(float **)&first, {N}}}, &second)) return 1;
    two_free(two);
    one_free(one);
    return fwrite(*(float **)&second, sizeof x, 1, stdout) != 1;
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("musl")
    onnxite.compile(onnxite.trace(ops.exp, x="f32[n]")).save(saved := folder / "exp.oxt")
    for name in ("one", "two"):
        with pytest.raises(SystemExit) as ended:
            cli.main(["export", str(saved), "-o", str(folder), "--name", name, "--musl"])
        assert not ended.value.code
    (folder / "main.c").write_text(PROGRAM)
    return folder


@pytest.mark.parametrize(
    "linking", [("-static", "libone.a", "libtwo.a"), ("-L.", "-lone", "-ltwo", "-Wl,-rpath,.")]
)
def test_a_program_of_musl_runs_them_and_forks(folder, linking):
    subprocess.run([COMPILER, "main.c", *linking], cwd=folder, check=True)
    y = np.frombuffer(subprocess.check_output(["./a.out"], cwd=folder), np.float32)
    assert_matches(y, np.exp(np.exp(np.arange(1 << 20, dtype=np.float32) / (1 << 20))))
    assert b"GLIBC" not in (folder / "libone.so").read_bytes()
