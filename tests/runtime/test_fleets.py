"""One model with code for several CPUs. The judge of each choice is that target compiled alone."""

import pickle
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest
from numpy.testing import assert_array_equal
from onnx import numpy_helper

import onnxite
from benchmarks.c_driver import Driver, DriverError
from onnxite import cli
from onnxite.driver import recipe
from onnxite.export import destinations, export
from onnxite.runtime import artifact, fleet
from onnxite.target import LEVELS, TARGETS, host_features, resolve, resolve_all
from support import assert_matches, random

V2, V3, V4 = LEVELS["x86-64"]
NEHALEM = "qemu-x86_64", "-cpu", "Nehalem"
pytestmark = pytest.mark.skipif(
    not TARGETS[V3].features <= host_features(), reason="needs a CPU that runs several levels"
)
RUNNABLE = [name for name in (V2, V3, V4) if TARGETS[name].features <= host_features()]
W, X = random(40, 70), random(9, 40)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["" : 23]> {text}')


LAYER = parsed("g (float[n, 40] x) => (float[n, 70] y) { y = MatMul(x, w) }")
LAYER.graph.initializer.append(numpy_helper.from_array(W, "w"))


@pytest.fixture(scope="module")
def model():
    return onnxite.compile(LAYER, target="x86-64")


@pytest.fixture
def pretend(monkeypatch):
    def to_be(features):
        for module in (fleet, artifact, recipe):
            monkeypatch.setattr(module, "host_features", lambda: features)

    return to_be


def running(model):
    return model._variants.first.program


def test_targets_are_taken_once_each_and_the_best_first():
    found = resolve_all([f"{V3}, x86-64-v4-vnni", "x86-64", resolve("x86-64-v3-vnni")])
    assert [x.name for x in found] == ["x86-64-v4-vnni", V4, "x86-64-v3-vnni", V3, V2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": []}, "empty"),
        ({"target": None}, "a name or a list"),
        ({"target": [V2, 3]}, "a name or a list"),
        ({"target": f"{V2},"}, "unknown target ''"),
        ({"target": ["x86-64", "aarch64"]}, "one architecture"),
        (
            {"target": "x86-64", "precision": "int8", "calibration": [{"x": X}], "max_error": 0.1},
            "one target's code",
        ),
    ],
)
def test_bad_targets_are_refused(options, cause):
    with pytest.raises(onnxite.InputError, match=cause):
        onnxite.compile(LAYER, **options)


@pytest.mark.parametrize("level", RUNNABLE)
def test_an_artifact_and_a_pickle_run_the_best_code_that_the_cpu_can(
    model, level, pretend, tmp_path
):
    alone = onnxite.compile(LAYER, target=level)
    pretend(TARGETS[level].features)
    model.save(tmp_path / "first.oxt")
    onnxite.load(tmp_path / "first.oxt").save(tmp_path / "again.oxt")
    assert (tmp_path / "again.oxt").read_bytes() == (tmp_path / "first.oxt").read_bytes()
    for twin in onnxite.load(tmp_path / "again.oxt"), pickle.loads(pickle.dumps(model)):
        assert running(twin).code == running(alone).code
        assert_array_equal(twin(X), alone(X))
        assert_matches(twin(X), X @ W)


def test_a_cpu_must_suit_one_of_them_but_need_not_suit_the_last(model, pretend, tmp_path):
    artifact.write(replace(model._program, features=("warp",)), tmp_path / "odd.oxt")
    assert_matches(onnxite.load(tmp_path / "odd.oxt")(X), X @ W)
    pretend(TARGETS[V2].features)
    with pytest.raises(onnxite.UnsupportedError, match="needs warp"):
        onnxite.load(tmp_path / "odd.oxt")


def test_weights_that_are_packed_alike_are_kept_once(model):
    alike = onnxite.compile(LAYER, target=[V3, "x86-64-v3-vnni"])._program
    assert [build.weights_start for build in fleet.builds(alike)] == [0, 0]
    assert alike.weights.size == onnxite.compile(LAYER, target=V3)._program.weights.size
    assert len({build.weights_start for build in fleet.builds(model._program)}) > 1


def test_a_variant_is_compiled_for_the_machine_that_unpickled_it(pretend):
    rankless = parsed("g (float[] x) => (float[] y) { y = Neg(x) }")
    content = pickle.dumps(onnxite.compile(rankless, target="x86-64"))
    pretend(TARGETS[V2].features)
    twin = pickle.loads(content)
    assert_array_equal(twin(X), -X)
    (variant,) = twin._variants._others.values()
    assert set(variant.program.features) == TARGETS[V2].features


def test_calibration_serves_every_target(pretend):
    options = {"precision": "int8", "calibration": [{"x": X}]}
    content = pickle.dumps(onnxite.compile(LAYER, target="x86-64", **options))
    alone = {level: onnxite.compile(LAYER, target=level, **options)(X) for level in RUNNABLE}
    for level, expected in alone.items():
        pretend(TARGETS[level].features)
        assert_array_equal(pickle.loads(content)(X), expected)


def test_a_broken_assumption_compiles_again_for_this_cpu():
    both = parsed("g (float[n] a, float[n] b) => (float[] y) { y = Concat<axis = 0>(a, b) }")
    model = onnxite.compile(both, target="x86-64")
    assert_array_equal(model(X[0, :2], X[0, 2:]), X[0])
    (variant,) = model._variants._others.values()
    assert variant.program.features == running(model).features


def test_the_command_line_takes_several(model, tmp_path, capsys):
    def status(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main([str(x) for x in arguments])
        return ended.value.code

    onnx.save(LAYER, source := tmp_path / "layer.onnx")
    assert not status("compile", source, "-o", tmp_path / "two.oxt", "--target", f"{V2},{V3}")
    builds = fleet.builds(artifact.read(tmp_path / "two.oxt"))
    assert [set(x.features) for x in builds] == [TARGETS[V3].features, TARGETS[V2].features]
    assert status("inspect", source, "--stage", "asm", "--target", "x86-64") == 2
    assert "one target" in capsys.readouterr().err


@pytest.mark.skipif(not (shutil.which("cc") and shutil.which(NEHALEM[0])), reason="needs cc, qemu")
def test_a_c_library_chooses_too(model, tmp_path):
    driver = Driver(model._program, tmp_path)
    here, older = (driver.run({"x": X}, under).outputs[0] for under in ((), NEHALEM))
    assert_array_equal(here, model(X))
    assert_array_equal(older, onnxite.compile(LAYER, target=V2)(X))
    assert not np.array_equal(here, older)  # only one of them fuses its multiplications
    with pytest.raises(DriverError, match=r"'x'.*\[1, 3\]"):
        driver.run({"x": random(1, 3)})
    with pytest.raises(DriverError, match="which this CPU lacks"):
        driver.run({"x": X}, ("qemu-x86_64", "-cpu", "core2duo"))
    assert len(destinations(tmp_path, "model")) == 5  # a later export may replace them all


DECODER = parsed("""
g (float[1, 1, s, 8] x, float[1, 1, p, 8] past_k, float[1, 1, p, 8] past_v)
    => (float[] y, float[] present_k, float[] present_v)
{ y, present_k, present_v = Attention(x, x, x, "", past_k, past_v) }""")
# Reads 41 rows, sets the caches to 40 of them and runs the last. Writes the result and the keys.
ONE_STEP = r"""
#include <stdio.h>
#include "model.h"

int main(void) {
    static float x[41 * 8];
    int64_t shape[] = {1, 1, 40, 8};
    model_inputs in = {{x + 40 * 8, {1, 1, 1, 8}}};
    model_outputs out;
    model_stream *stream = model_stream_create(model_create("model.weights", 1));
    if (!fread(x, sizeof x, 1, stdin) || model_stream_set(stream, model_state_past_k, x, shape, 4)
        || model_stream_set(stream, model_state_past_v, x, shape, 4)
        || model_stream_run(stream, &in, &out)) return 1;
    fwrite(out.y.data, sizeof(float), 8, stdout);
    fwrite(model_stream_get(stream, model_state_past_k, shape, 4), sizeof x, 1, stdout);
}
"""


@pytest.mark.skipif(not (shutil.which("cc") and shutil.which(NEHALEM[0])), reason="needs cc, qemu")
def test_a_stream_lays_out_its_states_as_the_chosen_code_does(pretend, tmp_path):
    decoder = onnxite.compile(DECODER, target=[V2, V3], state=True)
    assert len({build.plan.states for build in fleet.builds(decoder._program)}) == 2
    export(decoder._program, tmp_path, "model")
    (tmp_path / "step.c").write_text(ONE_STEP)
    subprocess.run(["cc", "step.c", "libmodel.a", "-lm", "-pthread"], cwd=tmp_path, check=True)
    x = random(1, 1, 41, 8)
    past, last = x[:, :, :40], x[:, :, 40:]
    scores = np.exp(last @ x.swapaxes(2, 3) / np.sqrt(np.float32(8)))
    for level, under in (V3, ()), (V2, NEHALEM):
        pretend(TARGETS[level].features)
        stream = pickle.loads(pickle.dumps(decoder)).stream()
        y = stream.run({"x": last, "past_k": past, "past_v": past})["y"]
        assert_matches(y, scores / scores.sum() @ x)
        assert_array_equal(stream.state["past_k"], x)
        in_c = subprocess.check_output([*under, "./a.out"], input=x.tobytes(), cwd=tmp_path)
        assert in_c == y.tobytes() + x.tobytes()
