"""Every kind of schedule, with each target's own tiles."""

import dataclasses
import io
import re
import shutil
import struct
import subprocess
import sys
from itertools import count, takewhile
from string import Template

import llvmlite.binding
import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import onnxite
from benchmarks.c_driver import Driver, DriverError
from onnxite import ops
from onnxite.driver import compiler
from onnxite.driver.options import Options
from onnxite.export import export
from onnxite.export.toolchain import Toolchain
from onnxite.platforms.elf import image as elf
from onnxite.platforms.linux import loader
from onnxite.runtime import abi
from onnxite.runtime.abi import Context
from onnxite.target import TARGETS, host, host_features
from onnxite.target.features import FEATURES
from support import assert_matches, graph_of, random, run_onnxruntime
from support.emulation import needs_to_run

TEXT = """
<ir_version: 10, opset_import: ["" : 21]>
schedules (float[1, 32, h, 24] image, float[n, 40] rows, uint8[n, 40] codes) => (
    float[] pooled, float[] scores, float[] wave, float16[] half, int32[] counts, int64[] best,
    float[] halved
) <int64[1] three = {3}, int64 trips = {3}, float scale = {0.5}> {
    a = Conv<pads = [1, 1, 1, 1]>(image, square)
    b = Conv(a, widen)
    c = Relu(b)
    d = Conv<group = 96, pads = [1, 1, 1, 1], strides = [2, 2]>(c, depthwise)
    e = Conv(d, narrow)
    pooled = MaxPool<kernel_shape = [3, 3]>(e)
    f = MatMul(rows, dense)
    g = LayerNormalization(f, gain)
    h = Gelu(g)
    scores = Softmax(h)
    wave = Sin(rows)
    half = Cast<to = 10>(rows)
    counts = MatMulInteger(codes, integers)
    top, best = TopK(rows, three)
    halved = Loop(trips, "", rows) <body = g (int64 i, bool go, float[] v) => (bool on, float[] u) {
        on = Identity(go)
        u = Mul(v, scale)
    }>
}
"""
SHAPES = {
    "square": (32, 32, 3, 3),
    "widen": (96, 32, 1, 1),
    "depthwise": (96, 1, 3, 3),
    "narrow": (24, 96, 1, 1),
    "dense": (40, 53),
    "gain": (53,),
}
MODEL = onnx.parser.parse_model(TEXT)
MODEL.graph.initializer.extend(
    numpy_helper.from_array(random(*s) / 8, n) for n, s in SHAPES.items()
)
MODEL.graph.initializer.append(
    numpy_helper.from_array((random(40, 19) * 20).astype("i1"), "integers")
)
FEEDS = {
    "image": random(1, 32, 24, 24),
    "rows": random(19, 40),
    "codes": np.random.default_rng(0).integers(0, 128, (19, 40), np.uint8),
}


def assert_right(outputs):
    for got, want in zip(outputs, run_onnxruntime(MODEL, FEEDS), strict=True):
        assert_matches(got, want, atol=1e-4)


def build(graph, target):
    return compiler.build(graph, Options(TARGETS[target]))


@pytest.mark.parametrize("name", [name for name, x in TARGETS.items() if x.is_basic])
def test_each_targets_schedules_are_right_on_this_cpu(name):
    """LLVM splits a vector that is too wide, so 16 lanes run anywhere."""
    here = host()
    features = TARGETS[name].features if TARGETS[name].arch == here.arch else here.features
    cpu = TARGETS[name].cpu if TARGETS[name].features <= here.features else here.cpu
    target = dataclasses.replace(
        TARGETS[name], arch=here.arch, cpu=cpu, features=features & here.features
    )
    assert_right(onnxite.compile(MODEL, target=target, cache=False).run(FEEDS).values())


@pytest.mark.skipif("avx512f" not in host().features, reason="the test above has split them")
def test_sixteen_lanes_are_right_when_split():
    narrow = TARGETS["x86-64-v3"]
    target = dataclasses.replace(TARGETS["x86-64-v4"], cpu=narrow.cpu, features=narrow.features)
    assert_right(onnxite.compile(MODEL, target=target, cache=False).run(FEEDS).values())


@pytest.fixture(scope="module")
def for_arm():
    return build(graph_of(MODEL), "aarch64")


def test_the_model_covers_each_kind_of_schedule(for_arm):
    kinds = {re.match(r"\w+", kernel.schedule)[0] for kernel in for_arm.plan.kernels}
    assert kinds >= {"pointwise", "tiles", "winograd", "chain", "loops"}


def test_an_aarch64_export_is_right(for_arm, tmp_path):
    prefix = needs_to_run("aarch64")
    assert_right(Driver(for_arm, tmp_path).run(FEEDS, prefix).outputs)


def test_aarch64_tiles_use_neon_multiply_adds():
    graph = onnxite.trace(ops.matmul, a="f32[16, 64]", b="f32[64, 64]")
    assembly = compiler.stage_text(graph, Options(TARGETS["aarch64"]), "asm")
    assert re.search(r"fmla\s+v\d+\.4s", assembly)


def test_an_export_refuses_a_cpu_that_is_too_old(tmp_path):
    if (prefix := needs_to_run("x86_64")) == () and not shutil.which("qemu-x86_64"):
        pytest.skip("an older CPU is emulated by qemu-user")
    old = (*(prefix or ["qemu-x86_64"]), "-cpu", "Nehalem")
    double, x = onnxite.trace(lambda x: x * 2, x="f32[n]"), random(50)
    assert_matches(
        Driver(build(double, "x86-64-v2"), tmp_path).run({"x": x}, old).outputs[0], x * 2
    )
    with pytest.raises(DriverError, match="needs avx, which this CPU lacks"):
        Driver(build(double, "x86-64-v3"), tmp_path).run({"x": x}, old)


def test_a_cpu_can_be_asked_for_every_feature_that_a_target_may_have():
    assert set().union(*(target.features for target in TARGETS.values())) == FEATURES.keys()


# Maps an image that the loader laid out, points its stubs at this process, and calls into it.
MAPPER = """
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
typedef int64_t Word;
static char *map(const char *path) {
    int file = open(path, O_RDONLY), all = PROT_READ | PROT_WRITE | PROT_EXEC;
    return mmap(0, lseek(file, 0, SEEK_END), all, MAP_PRIVATE, file, 0);
}
int main(void) {
    void *libc = dlopen("libm.so.6", RTLD_NOW);
    char *runtime = map("runtime"), *code = map("code");
    static Word context[4096], shapes[64];
    $setup
    if (((Word (*)(void *, void *, void *))entry)(context, inputs, shapes)) return 1;
    $write
}
"""


def test_the_loader_relocates_aarch64_code(for_arm, tmp_path, monkeypatch):
    prefix, externals = needs_to_run("aarch64"), []
    monkeypatch.setattr(elf, "_external", lambda name, _: externals.append(name) or len(externals))
    setup, offsets = [], {}
    for name in ("runtime", "code"):
        image = loader.load(getattr(for_arm, name))
        (tmp_path / name).write_bytes(image._memory)
        offsets |= {symbol: at - image._base for symbol, at in image.addresses.items()}
        stubs = (struct.unpack_from("8sq", image._memory, at) for at in count(0, 16))
        for i, (_, to) in enumerate(takewhile(lambda stub: stub[0] == elf._ARM_STUB, stubs)):
            is_external = to <= len(externals)
            address = (
                f'dlsym(libc, "{externals[to - 1]}")'
                if is_external
                else f"{name} + {to - image._base}"
            )
            setup.append(f"((void **){name})[{2 * i + 1}] = {address};")
    for name, x in (FEEDS | {"weights": for_arm.weights}).items():
        x.tofile(tmp_path / name)
        setup.append(f"Word {name}_shape[] = {{{', '.join(map(str, x.shape))}}};")
    arguments = ", ".join(f'map("{name}"), {name}_shape' for name in FEEDS)
    setup += [
        f"void *inputs[] = {{{arguments}}}, *entry = code + {offsets[abi.ENTRY]};",
        f"context[{Context.TABLE}] = ((Word (*)(void))(runtime + {offsets[abi.RUNTIME_TABLE]}))();",
        f'context[{Context.WEIGHTS}] = (Word)map("weights");',
        f"context[{Context.THREADS}] = 2, context[{Context.MAX_MEMORY}] = 1 << 30;",
    ]
    wanted = run_onnxruntime(MODEL, FEEDS)
    write = [
        f"fwrite((void *)context[{Context.SLOTS + i * abi.Slot.WORDS}], 1, {x.nbytes}, stdout);"
        for i, x in enumerate(wanted)
    ]
    source = Template(MAPPER).substitute(setup="\n".join(setup), write="\n".join(write))
    (tmp_path / "mapper.c").write_text(source)
    Toolchain.find("aarch64").cc(tmp_path, "-O1", "mapper.c", "-o", "mapper", "-ldl")
    said = io.BytesIO(subprocess.check_output([*prefix, "./mapper"], cwd=tmp_path))
    assert_right(np.frombuffer(said.read(x.nbytes), x.dtype).reshape(x.shape) for x in wanted)


@pytest.mark.parametrize(
    ("cpu", "level"),
    [("Nehalem", "x86-64-v2"), ("Haswell", "x86-64-v3"), ("Haswell,-xsave", "x86-64-v2")],
)
def test_python_asks_the_cpu_and_not_an_emulators_host(monkeypatch, cpu, level):
    if host().arch != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("another CPU is emulated by qemu-user")
    script = "from onnxite.target import host; print(*host().features)"
    command = "qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # it would name a better CPU
    said = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    assert set(said.split()) == TARGETS[level].features


def test_the_cpu_tells_us_what_it_tells_llvm():
    told = llvmlite.binding.get_host_cpu_features()
    assert host_features() == {name for name in FEATURES if told.get(name)}


def test_the_cpu_is_known_without_proc_or_sys():
    script = """
import sys, numpy
def hide(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError
sys.addaudithook(hide)
import onnxite
print(onnxite.compile(onnxite.trace(lambda x: x + x, x="i32[]"))(2))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "4\n"


# Its argument names the promise to test.
CALLER = """
#include <assert.h>
#include <unistd.h>
#include "model.h"
#ifdef __x86_64__
#include <xmmintrin.h>
static const unsigned long odd = 0xffc0; /* flush, and round toward zero */
static unsigned long mode(void) { return _mm_getcsr() & ~0x3f; }
static void enter(void) { _mm_setcsr(odd); }
#else
static const unsigned long odd = 7 << 22;
static unsigned long mode(void) { long m; __asm__ volatile("mrs %0, fpcr" : "=r"(m)); return m; }
static void enter(void) { __asm__ volatile("msr fpcr, %0" : : "r"(odd)); }
#endif
enum { COUNT = 1 << 18 };
static union { float value; int bits; } x[COUNT];
static model_model *model;
static model_outputs out;

static void run(void) {
    model_inputs in = {{&x->value, {COUNT}}};
    assert(!model_run(model, &in, &out));
}

static void keeps_denormals(void) {
    for (int i = 0; i < COUNT; i++) x[i].bits = 21;
    enter();
    run();
    assert(mode() == odd);
    for (int i = 0; i < COUNT; i++) assert(((int *)out.twice.data)[i] == 42);
}

static void draws_anew_in_a_child(void) {
    int ends[2];
    double childs;
    run();
    assert(!pipe(ends));
    int child = fork();
    run();
    if (!child) _exit(write(ends[1], out.drawn.data, sizeof childs) < 0);
    close(ends[1]);
    assert(read(ends[0], &childs, sizeof childs) == sizeof childs && childs != *out.drawn.data);
}

int main(int argc, char **argv) {
    int forks = *argv[1] == 'd';
    model = model_create("model.weights", forks ? 1 : 3);
    forks ? draws_anew_in_a_child() : keeps_denormals();
}
"""
CALLED = """
<ir_version: 10, opset_import: ["" : 21]>
called (float[n] x) => (float[n] twice, double[1] drawn) {
    twice = Add(x, x)
    drawn = RandomUniform<shape = [1], dtype = 11>()
}
"""


@pytest.mark.parametrize("target", ["x86-64-v2", "aarch64"])
@pytest.mark.parametrize("promise", ["keeps denormals", "draws anew in a child"])
def test_an_export_keeps_nothing_of_its_callers_state(target, promise, tmp_path):
    arch = TARGETS[target].arch
    prefix = needs_to_run(arch)
    export(build(graph_of(onnx.parser.parse_model(CALLED)), target), tmp_path, "model")
    (tmp_path / "caller.c").write_text(CALLER)
    linking = "libmodel.a", "-lm", "-pthread"
    Toolchain.find(arch).cc(tmp_path, "-UNDEBUG", "caller.c", "-o", "caller", *linking)
    subprocess.run([*prefix, "./caller", promise], cwd=tmp_path, check=True)
