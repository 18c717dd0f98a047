import os
import shutil
import subprocess

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper

import onnxite
from benchmarks.c_driver import VALGRIND, Driver, DriverError, baseline_target
from onnxite import cli, ops
from onnxite.driver import compiler
from onnxite.driver.options import Options
from onnxite.export import export
from onnxite.target import resolve
from support import assert_matches, graph_of, make_model, random, run_onnxruntime

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the test programs need cc")

STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")
PICKER = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["" : 21]>
picker (float[n, 2] x, int64 row) => (float[n, 2] y, int64[2, m] found, float[2] picked)
<float[2, 2] w = {1, 2, 3, 4}> {
    y = MatMul(x, w)
    positive = Relu(x)
    found = NonZero(positive)
    picked = Gather(x, row)
}""")


def program(graph):
    return compiler.build(graph, Options(resolve(baseline_target())))


def scaling(factor):
    return program(
        onnxite.trace(lambda x: x * ops.constant(np.float32([factor] * 4)), x="f32[n, 4]")
    )


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        cli.main([str(argument) for argument in arguments])
    return ended.value.code


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(program(graph_of(PICKER)), tmp_path_factory.mktemp("picker"))


@pytest.mark.parametrize("n", [1, 7, 100_000])
def test_symbolic_and_data_dependent_sizes(driver, n):
    feeds = {"x": random(n, 2), "row": np.array(-1)}
    outputs = driver.run(feeds, runs=3).outputs
    for got, want in zip(outputs, run_onnxruntime(PICKER, feeds), strict=True):
        assert_matches(got, want)


@pytest.mark.parametrize("feeds", [{"x": random(2, 3), "row": 0}, {"x": random(2, 2), "row": 5}])
def test_a_failed_check_reads_as_it_does_in_python(driver, feeds):
    with pytest.raises(onnxite.OnnxiteError) as in_python:
        onnxite.compile(PICKER).run(feeds)
    with pytest.raises(DriverError) as in_c:
        driver.run(feeds)
    assert str(in_c.value) == str(in_python.value)


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
def test_valgrind_finds_nothing_after_a_run_or_a_failure(driver):
    driver.run({"x": random(50_000, 2), "row": 0}, VALGRIND, runs=2)
    with pytest.raises(DriverError) as error:
        driver.run({"x": random(5, 2), "row": 9}, VALGRIND)
    assert "==" not in str(error.value)


def test_it_needs_only_system_libraries(driver):
    needed = {line.split()[0] for line in run(driver.folder, "ldd", "libmodel.so").splitlines()}
    system = ("linux-vdso", "libc.", "libm.", "libpthread.", "ld-linux")
    assert all(os.path.basename(name).startswith(system) for name in needed)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights.unlink(), "No such file"),
        (lambda weights: weights.write_bytes(weights.read_bytes()[1:]), "truncated"),
        (lambda weights: weights.write_bytes(weights.read_bytes()[::-1]), "not this library's"),
    ],
)
def test_the_wrong_weights_are_refused(driver, tmp_path, change, cause):
    shutil.copytree(driver.folder, tmp_path, dirs_exist_ok=True)
    change(tmp_path / "model.weights")
    done = subprocess.run(
        ["./driver", "1", "1"], cwd=tmp_path, input=bytes(24), capture_output=True, check=False
    )
    assert (done.returncode, cause.encode() in done.stderr) == (1, True)


TWO_MODELS = """
#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <stdlib.h>
#include "twice.h"
#include "thrice.h"
enum { ROWS = 1 << 17 };
static float x[ROWS * 4];
static twice_model *two;
static thrice_model *three;

static void *work(void *unused) {
    for (int i = 0; i < 20; i++) {
        twice_inputs a = {{x, {ROWS, 4}}};
        twice_outputs b;
        assert(!twice_run(two, &a, &b));
        thrice_inputs c = {{b.output0.data, {ROWS - i, 4}}};
        thrice_outputs d;
        assert(!thrice_run(three, &c, &d) && d.output0.shape[0] == ROWS - i);
        for (int k = 0; k < (ROWS - i) * 4; k += 99) assert(d.output0.data[k] == 6 * x[k]);
        twice_free_outputs(&b);
        thrice_free_outputs(&d);
        twice_free(twice_create("twice.weights", 1));
    }
    return unused;
}

static int threads(void) {
    int entries = 0;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) entries++;
    closedir(tasks);
    return entries - 2;
}

int main(void) {
    for (int k = 0; k < ROWS * 4; k++) x[k] = (float)k;
    two = twice_create("twice.weights", 3);
    three = thrice_create("thrice.weights", 3);
    work(NULL);
    assert(threads() == 3);
    pthread_t callers[3];
    for (int i = 0; i < 3; i++) pthread_create(callers + i, NULL, work, NULL);
    for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);

    twice_inputs nothing = {{NULL, {1, 4}}};
    twice_outputs out;
    assert(twice_run(two, &nothing, &out) && !out.output0.data && *twice_last_error());
    thrice_free(three); /* it stops the pool, which the other model starts again */
    three = thrice_create("thrice.weights", 3);
    work(NULL);
    twice_free(two);
    thrice_free(three);
}
"""


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    export(scaling(2), folder, "twice")
    export(scaling(3), folder, "thrice")
    (folder / "main.c").write_text(TWO_MODELS)
    return folder


@pytest.mark.parametrize(
    "libraries",
    [
        ("libtwice.a", "libthrice.a"),
        ("-Wl,--whole-archive", "libtwice.a", "libthrice.a", "-Wl,--no-whole-archive"),
        ("-ltwice", "-lthrice"),
        ("libtwice.a", "-lthrice"),
    ],
)
def test_two_models_share_one_pool_among_many_callers(two_models, libraries):
    linking = "-L.", "-Wl,-rpath,$ORIGIN", *libraries, "-lm", "-pthread"
    run(two_models, "cc", *STRICT, "main.c", "-o", "main", *linking)
    run(two_models, "./main")


def test_any_names_stay_text_and_the_example_runs(tmp_path):
    names = ["class", "errno", "a/b", "a:b", "0", '*/ "%s" ??/ {0}\\\n#error é', "I", "size_t"]
    feeds = {name: np.zeros((1, 2), np.float16) for name in names}
    nodes = [helper.make_node("Max", names, ["/*"]), helper.make_node("Size", ["/*"], ["int"])]
    export(
        program(graph_of(make_model(nodes, feeds, ["/*", "int"], symbolic=names))), tmp_path, "n"
    )
    run(tmp_path, "cc", *STRICT, "example.c", "libn.a", "-lm", "-pthread", "-o", "example")
    assert run(tmp_path, "./example", "n.weights", "5").splitlines() == [
        "output: [1, 5], starting with 0",
        "int_: [], starting with 5",
    ]
    if shutil.which("c++"):
        run(tmp_path, "c++", *STRICT, "-fsyntax-only", "-x", "c++", "n.h")


def test_a_model_with_no_inputs_and_no_weights(tmp_path):
    model = make_model([helper.make_node("RandomUniform", [], ["y"], shape=[0, 3])], {}, ["y"])
    assert Driver(program(graph_of(model)), tmp_path).run({}).outputs[0].shape == (0, 3)


def test_without_cc_zig_links_and_without_either_the_error_says_so(tmp_path, monkeypatch):
    pytest.importorskip("ziglang")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        export(scaling(2), tmp_path, "twice")
        patch.setattr("onnxite.export.toolchain.find_spec", lambda name: None)
        with pytest.raises(onnxite.UnsupportedError, match="ziglang"):
            export(scaling(2), tmp_path, "twice")
    for library in ("./libtwice.so", "libtwice.a"):
        run(
            tmp_path, "cc", "example.c", library, "-L.", "-Wl,-rpath,.", "-pthread", "-o", "example"
        )
        assert run(tmp_path, "./example").startswith("output0: [1, 4]")


def test_a_failed_link_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    with pytest.raises(onnxite.UnsupportedError, match="failed"):
        export(scaling(2), tmp_path, "twice")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[2] x) => (string[2] y) { y = Cast<to = 8>(x) }", "host.*Cast"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "not the input x"),
        ("(float[2] x) => (seq(float) y) { y = SequenceConstruct(x) }", "not the output y"),
    ],
)
def test_what_c_cannot_hold_is_refused_by_name(tmp_path, text, cause):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}')
    with pytest.raises(onnxite.UnsupportedError, match=cause):
        export(program(graph_of(model)), tmp_path, "name")


def test_the_commands_compile_export_and_manage_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ONNXITE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    onnx.save(PICKER, "3 pickers.onnx")
    assert command("compile", "3 pickers.onnx", "--shape", "x=3,2") == 0
    assert onnxite.load("3 pickers.oxt").inputs[0].shape == (3, 2)
    assert command("export", "3 pickers.oxt", "-o", "out") == 0
    name = "model_3_pickers"
    files = {f"{name}.h", f"lib{name}.so", f"lib{name}.a", f"{name}.weights", "example.c"}
    assert set(os.listdir("out")) == files
    for action, said in [("info", "1 model(s)"), ("clear", "removed 1"), ("info", "0 model(s)")]:
        capsys.readouterr()
        assert command("cache", action) == 0
        assert said in capsys.readouterr().out
    for cause, *arguments in [
        ("the model itself", "compile", "3 pickers.onnx", "-o", "3 pickers.onnx"),
        ("cannot write", "compile", "3 pickers.oxt", "-o", "no/such.oxt"),
        ("unknown target", "compile", "3 pickers.onnx", "--target", "z80"),
        ("C identifier", "export", "3 pickers.oxt", "-o", "out", "--name", "../up"),
        ("system library", "export", "3 pickers.oxt", "-o", "out", "--name", "m"),
        ("cannot write", "export", "3 pickers.oxt", "-o", "3 pickers.onnx"),
    ]:
        assert command(*arguments) == 2
        assert cause in capsys.readouterr().err
