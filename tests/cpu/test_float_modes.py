"""A run and a compile each use one floating-point mode, whatever their caller's is."""

import ctypes
import platform
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import onnxite
from onnxite import ops
from onnxite.driver import compiler
from onnxite.driver.options import Options
from onnxite.runtime.executable import Executable
from onnxite.target import TARGETS, host
from support import compiled, make_model, random

LIBM = ctypes.CDLL("libm.so.6")
# Where a fenv_t holds MXCSR or FPCR, the bits of it that are no flags, and some values for them.
OFFSET, CONTROLS, MODES = {
    "x86_64": (28, ~0x3F, {"default": 0x1F80, "flush": 0x9FC0, "up": 0x5F80, "traps": 0x1900}),
    "aarch64": (0, ~0, {"default": 0, "flush": 1 << 24, "up": 1 << 22}),
}[platform.machine()]
TINY = np.full(1 << 21, 1e-39, np.float32)
HALF_TINY = TINY * np.float32(0.5)


def environment():
    LIBM.fegetenv(found := ctypes.create_string_buffer(32))
    return found


def current():
    return struct.unpack_from("I", environment(), OFFSET)[0] & CONTROLS


def switch(name):
    struct.pack_into("I", changed := environment(), OFFSET, MODES[name])
    LIBM.fesetenv(changed)


@contextmanager
def mode(name):
    """The block must leave the thread in this mode."""
    before = environment()
    switch(name)
    try:
        yield
        assert current() == MODES[name]
    finally:
        LIBM.fesetenv(before)


def build(function, target=None, **types):
    return compiler.build(onnxite.trace(function, **types), Options(target or host()))


@pytest.mark.parametrize("name", MODES)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_run_ignores_its_callers_mode(name, threads):
    a, b = random(1 << 20), random(1 << 20, seed=1)
    a[::3], b[::5], a[::7] = 1e-39, 0, 0
    with np.errstate(all="ignore"):
        want = a / b
    model = onnxite.compile(onnxite.trace(ops.div, a="f32[n]", b="f32[n]"), threads=threads)
    with mode(name):
        got = model(a, b)
    assert_array_equal(got, want)


def test_models_of_both_modes_share_the_pool():
    program = build(lambda x: x * 0.5, x="f32[n]")

    def work(flush):
        executable = Executable(program, 3, 1 << 32, flush_denormals=flush)
        for _ in range(10):
            with mode("default"):
                (got,) = executable.call([TINY])
            assert not got.any() if flush else np.array_equal(got, HALF_TINY)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [True, False]))


@pytest.mark.parametrize("target", [host(), TARGETS["x86-64-v2"]], ids=["host", "no f16c"])
def test_flushing_spares_float16_whose_denormals_are_normal_in_float32(target):
    if target.arch != host().arch:
        pytest.skip("another architecture")
    x = np.arange(1 << 11, dtype=np.uint16).view(np.float16)
    program = build(lambda x: x + x, target, x="f16[n]")
    assert_array_equal(Executable(program, 1, 1 << 32, True).call([x])[0], x + x)


@pytest.mark.parametrize("name", MODES)
def test_python_numbers_are_rounded_in_the_default_mode(name):
    model, numbers = compiled(ops.neg, x="f32[n]"), [1e-39, 0.7]
    with mode(name):
        got = model(numbers)
    assert_array_equal(got, -np.float32(numbers))


def test_a_failed_run_restores_the_callers_mode():
    model = compiled(ops.gather, x="f32[n]", indices="i64[1]")
    x = random(3)
    with mode("flush"), pytest.raises(onnxite.RunError):
        model(x, [7])


@pytest.mark.parametrize("fails", [False, True])
def test_a_host_operator_sees_the_runs_mode_and_cannot_change_it(fails):
    seen = []

    @onnxite.numpy_op("test", "Meddle")
    def meddle(x):
        seen.append(current())
        switch("flush")
        return None if fails else x

    nodes = [
        helper.make_node("Meddle", ["x"], ["y"], domain="test"),
        helper.make_node("Add", ["y", "y"], ["z"]),
    ]
    x = TINY[:9]
    model = onnxite.compile(make_model(nodes, {"x": x}, ["z"]), cache=False)
    with mode("up"):
        try:
            got = model(x)
        except onnxite.RunError:
            got = None
    assert seen == [MODES["default"]]
    assert_array_equal(got, None if fails else x + x)


FOLDED = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["" : 21]>
folded () => (float[3] y) <float[3] a = {1e-30, 25, 1}, float[3] b = {1e9, 3, 0}> { y = Div(a, b) }
""")


@pytest.mark.parametrize("name", MODES)
def test_a_compile_folds_in_the_default_mode(name):
    with np.errstate(all="ignore"):
        want = np.float32([1e-30, 25, 1]) / np.float32([1e9, 3, 0])
    with mode(name):
        model = onnxite.compile(FOLDED, cache=False)
    assert_array_equal(model(), want)


def test_a_failed_compile_restores_the_callers_mode():
    def fails(x):
        switch("up")
        return 1

    with mode("flush"), pytest.raises(onnxite.InputError):
        onnxite.trace(fails, x="f32[1]")


def test_the_compilers_constants_do_not_depend_on_the_mode_that_imports_it(tmp_path):
    script = """
import ctypes, numpy
libm = ctypes.CDLL("libm.so.6")
libm.fesetround({})
from onnxite import ops
from onnxite.driver import compiler
from onnxite.lowering.vector_math import elementary
print(elementary._LOG, ops.layer_norm.__kwdefaults__)
"""
    toward_zero = 0xC00 if host().arch == "x86_64" else 0xC00000
    unsaved = sys.executable, "-B", "-X", f"pycache_prefix={tmp_path}"  # so literals are parsed
    said = {subprocess.check_output([*unsaved, "-c", script.format(n)]) for n in (0, toward_zero)}
    assert len(said) == 1
