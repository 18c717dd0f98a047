"""Programs that were written for ONNX Runtime, each in a process of its own."""

import os
import re
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxite
from onnxite import ort as face
from onnxite.ort.defaults import DEFAULTS
from support.systems import posix_only
from support.texts import parsed

MODEL = "g (float[n] x, float[n] z) => (float[rows] y) { y = Add(x, z) }"
RUN = """
import numpy as np, onnxruntime
def total(size=2):
    session = onnxruntime.InferenceSession("model.onnx")
    (y,) = session.run(None, {"x": np.ones(2, "f"), "z": np.ones(size, "f")})
    return type(session).__module__.split(".")[0], int(y.sum()), session._compiled.threads
"""
WITHOUT = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {} else find(name, *rest)
"""
NO_COMPILER = WITHOUT.format({"onnx", "llvmlite", "ml_dtypes", "google", "re2", "rich", "typer"})


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(MODEL), "model.onnx")


def python(script, *options, arguments=()):
    with open("script.py", "w") as file:
        file.write(script)
    command = [sys.executable, *options, "script.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


def installing(arguments=""):
    return f"import onnxite.ort\nonnxite.ort.install({arguments})\n"


def test_a_script_runs_with_no_edit_and_is_compared():
    script = RUN + "import atexit, pickle, sys; atexit.register(pickle.dumps, total)\n"
    script += "print(total(), total(), sys.argv[1:], __name__)"
    options = "-m", "onnxite.ort", "--compare", "--threads", "3"
    done = python(script, *options, arguments=["--threads", "x"])
    assert done.stdout == "('onnxite', 4, 3) ('onnxite', 4, 3) ['--threads', 'x'] __main__\n"
    assert "Error" not in done.stderr
    assert re.search(r"(?m)^ +2 +0 +0.0e\+00 .*x  'model.onnx'$", done.stderr)


def test_a_comparison_counts_calls_that_differ():
    onnx.save(
        parsed("g (float[n] x, float[n] z) => (float[n] y) { y = RandomNormalLike(x) }"),
        "model.onnx",
    )
    done = python(RUN + "total()", "-m", "onnxite.ort", "--compare")
    assert re.search(r"(?m)^ +1 +1 .*'model.onnx'$", done.stderr)


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=posix_only)])
def test_workers_are_reached(method):
    script = f"""
import multiprocessing
def work():
    scope = {{}}
    exec({RUN!r}, scope)
    return scope["total"]()
if __name__ == "__main__":
    import onnxite.ort
    onnxite.ort.install(threads=3, compare=True)
    with multiprocessing.get_context({method!r}).Pool(1) as pool:
        print(pool.apply(work))
"""
    done = python(script)
    assert done.stdout == "('onnxite', 4, 3)\n"
    assert re.search(r"(?m)^ +1 +0 .*'model.onnx'$", done.stderr)


def test_the_real_tools_stay_in_reach():
    script = """
from onnxruntime.quantization import quantize_dynamic, shape_inference
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
import onnxruntime.tools.onnx_model_utils, onnxruntime.transformers.fusion_options
shape_inference.quant_pre_process("model.onnx", "clean.onnx", skip_symbolic_shape=True)
quantize_dynamic("clean.onnx", "model.onnx")
"""
    assert (
        python(installing("threads=1") + script + RUN + "print(total())").stdout
        == "('onnxite', 4, 1)\n"
    )


def test_without_the_real_package_there_is_a_distribution_and_a_type_helper():
    script = """
import importlib.metadata, importlib.util
found = PathFinder.find_distributions
PathFinder.find_distributions = lambda asked: (x for x in found(asked) if x.name != "onnxruntime")
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert importlib.util.find_spec("onnxruntime")
double = TypeHelper.ort_type_to_numpy_type("tensor(double)")
print(importlib.metadata.version("onnxruntime"), double)
"""
    done = python(WITHOUT.format({"onnxruntime"}) + installing() + script)
    assert done.stdout == f"{face.__version__} <class 'numpy.float64'>\n"


def test_a_folder_that_one_machine_fills_starts_another_with_no_compiler(monkeypatch):
    calls = RUN + "print(total(), total(size=1))"  # the second needs another variant
    filled = python(installing("artifacts='kept', target='x86-64-v2', threads=1") + calls)
    assert len(os.listdir("kept")) == 2
    monkeypatch.setenv("ONNXITE_CACHE_DIR", "elsewhere")
    assert (
        python(NO_COMPILER + installing("artifacts='kept', threads=1") + calls).stdout
        == filled.stdout
    )


def test_a_folder_follows_the_model_and_the_target(monkeypatch, tmp_path):
    def result(target):
        monkeypatch.setattr(DEFAULTS, "target", target)
        session = face.InferenceSession("model.onnx")
        made_for = session._compiled._declared.options["target"]
        return made_for, session.run(None, {"x": [3.0], "z": [2.0]})[0].item()

    monkeypatch.setattr(DEFAULTS, "artifacts", tmp_path / "kept")
    assert [result("host"), result("x86-64-v2"), result("host")] == [
        ("host", 5),
        *[("x86-64-v2", 5)] * 2,
    ]
    onnx.save(parsed(MODEL.replace("Add", "Mul")), "model.onnx")
    assert result("host") == ("host", 6)
    for file in (tmp_path / "kept").iterdir():
        file.write_bytes(b"damaged")
    assert result("host") == ("host", 6)


def test_a_session_opens_an_artifact_with_numpy_alone():
    onnxite.compile("model.onnx").save("model.oxt")
    script = installing("threads=1") + RUN.replace("model.onnx", "model.oxt") + "print(total())"
    assert python(NO_COMPILER + script).stdout == "('onnxite', 4, 1)\n"


def session(ort, graph):
    model = parsed(graph)
    model.opset_import.add(domain="foo", version=1)
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 2
    return ort.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize(
    "body",
    [
        "Gather(x, i)", "GatherElements(x, i)", "Expand(x, i)", "Reshape(x, i)", "foo.Bar(x)",
        "Bar(x)", "Add(x, i)", "Add(x, absent)", "Cast(x)",
    ],
)  # fmt: skip
def test_errors_have_onnx_runtimes_classes(body):
    def raised(ort):
        with pytest.raises(Exception) as caught:
            graph = f"g (float[n] x, int64[1] i) => (float[?] y) {{ y = {body} }}"
            session(ort, graph).run(None, {"x": np.ones(3, "f"), "i": np.array([7])})
        return caught.type.__name__

    assert raised(face) == raised(onnxruntime)


@pytest.mark.parametrize("ort", [face, onnxruntime])
def test_what_clients_touch(ort):
    opened, heard, done = ort.InferenceSession("model.onnx"), [], threading.Event()
    assert (opened._model_path, opened.get_outputs()[0].shape) == ("model.onnx", ["rows"])
    texts = session(ort, "g (string[n] x) => (string[n] y) { y = Identity(x) }")
    assert texts.run(None, {"x": np.array(["a", None, np.nan], object)})[0].tolist() == [
        "a",
        "None",
        "nan",
    ]
    value = ort.OrtValue.from_dlpack(shared := np.ones(2, "f"))
    value.update_inplace(np.float32([3, 4]))
    assert (shared.tolist(), value.tensor_size_in_bytes()) == ([3, 4], 8)
    adding = session(ort, MODEL)
    adding.run_async(
        None, {"x": shared, "z": shared}, lambda *x: (heard.extend(x), done.set()), "mine"
    )
    assert done.wait(60) and (heard[0][0].tolist(), *heard[1:]) == ([6, 8], "mine", "")


def test_a_seed_repeats_a_sessions_draws(monkeypatch):
    def draws(seed):
        face.set_seed(seed)
        opened = session(face, "g () => (float[4] y) { y = RandomUniform<shape = [4]>() }")
        return [tuple(opened.run(None, {})[0]) for _ in range(2)]

    monkeypatch.setattr(DEFAULTS, "seed", None)
    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 4
