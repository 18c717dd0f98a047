"""Precision as users ask for it: calibration, `max_error`, and what carries them."""

import pickle

import numpy as np
import pytest
from onnx.helper import make_node, make_tensor_value_info

import onnxite
import onnxite.ort
from onnxite.api import recipe_of
from onnxite.driver import compiler
from onnxite.target import host
from support import make_model, random, run_onnxruntime
from support.emulation import runner
from support.layers import apart, perceptron, pictures, residual_network, weights

PICTURES = [{"x": pictures(4, seed)} for seed in range(1, 5)]
FOREIGN = "aarch64" if host().arch == "x86_64" else "x86-64-v2"
ROWS = [{"x": random(32, 64, seed=seed)} for seed in range(1, 4)]


def kernels(model):
    return model._program.plan.kernels


@pytest.mark.parametrize(
    "target", ["x86-64-v2", "x86-64-v3", "x86-64-v4-amx", "aarch64", "aarch64-i8mm"]
)
def test_a_calibrated_network_is_close_on_other_data(target, tmp_path):
    model, feed = residual_network(), {"x": pictures(3)}
    (got,) = runner(target, model, tmp_path, precision="int8", calibration=iter(PICTURES))(feed)
    assert 1e-3 < apart(got, run_onnxruntime(model, feed)[0]) < 0.05


def test_a_convolutional_network_stays_8_bit_from_layer_to_layer():
    model = onnxite.compile(residual_network(), precision="int8", calibration=PICTURES)
    stored = [kernel.result for kernel in kernels(model) if kernel.result.startswith("f32")]
    assert {result.split("[")[1] for result in stored} == {"n, 40, 5, 6]"}


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_fixed_scales_refuse_what_they_cannot_carry(odd):
    model = onnxite.compile(perceptron(64, 64, 16), precision="int8", calibration=ROWS)
    x = random(2, 64)
    before = model(x)
    with pytest.raises(onnxite.InputError, match="input 'x' holds NaN or infinity"):
        model(np.where(x == x[1, 5], np.float32(odd), x))
    np.testing.assert_array_equal(model(x), before)


def test_a_nan_that_arises_on_the_way_is_refused_too():
    nodes = [
        make_node("Sqrt", ["x"], ["root"]),
        make_node("MatMul", ["root", "w"], ["y"], name="fc"),
    ]
    x = np.abs(random(8, 64))
    model = make_model(nodes, {"x": x}, ["y"], {"w": random(64, 32)})
    with pytest.raises(onnxite.RunError, match=r"MatMul 'fc'.*NaN or infinity"):
        onnxite.compile(model, precision="int8", calibration=[{"x": x}])(-x)


@pytest.mark.parametrize(
    "filling",
    [
        [make_node("IsNaN", ["x"], ["gap"]), make_node("Where", ["gap", "zero", "x"], ["full"])],
        [
            make_node(
                "Imputer",
                ["x"],
                ["full"],
                domain="ai.onnx.ml",
                imputed_value_floats=[0.0],
                replaced_value_float=np.nan,
            )
        ],
    ],
    ids=["Where", "Imputer"],
)
def test_a_nan_that_the_model_replaces_is_no_error(filling):
    x, w = random(32, 64), weights(64, 32, depth=64)
    x[::3, 5] = np.nan
    nodes = [*filling, make_node("MatMul", ["full", "w"], ["y"])]
    model = make_model(nodes, {"x": x}, ["y"], {"w": w, "zero": np.float32(0)})
    got = onnxite.compile(model, precision="int8", calibration=[{"x": x}])(x)
    assert 1e-3 < apart(got, np.nan_to_num(x) @ w) < 0.04


def test_a_shortcut_from_an_input_is_not_rounded():
    x, w = random(2, 32, 8, 8), weights(32, 32, 3, 3, depth=288) / 100
    nodes = [
        make_node("Conv", ["x", "w"], ["detail"], pads=[1] * 4),
        make_node("Add", ["detail", "x"], ["y"]),
    ]
    model = make_model(nodes, {"x": x}, ["y"], {"w": w})
    got = onnxite.compile(model, precision="int8", calibration=[{"x": x}])(x)
    assert 1e-5 < apart(got, run_onnxruntime(model, {"x": x})[0]) < 1e-3


def test_a_tensor_with_outliers_keeps_scales_of_the_run():
    x = random(256, 1024)
    x[0] *= 300
    w = weights(1024, 32, depth=1024)
    model = onnxite.compile(perceptron(1024, 32), precision="int8", calibration=[{"x": x}])
    assert apart(model(x)[1:], x[1:] @ w) < 0.03


def test_a_few_rows_clip_no_channel_by_chance():
    w, x = weights(256, 32, depth=256), random(64, 256)
    model = onnxite.compile(perceptron(256, 32), precision="int8", calibration=[{"x": x[:3]}])
    assert apart(model(x), x @ w) < 0.05


def test_a_narrow_channel_gets_finer_steps():
    sizes = np.float32([1, 1 / 30] * 32)
    w, x = weights(64, 32, depth=64) / sizes[:, None], random(512, 64) * sizes
    model = onnxite.compile(perceptron(64, 32, w0=w), precision="int8", calibration=[{"x": x}])
    assert apart(model(x), x @ w) < 0.08  # with one step for all, 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int3"}, "unknown precision 'int3'; choose from f32, bf16, int8, int4"),
        ({"precision": None}, "unknown precision None"),
        ({"precision": "f32", "calibration": ROWS}, "needs a precision other than f32"),
        ({"calibration": []}, "is empty"),
        ({"calibration": iter(()), "precision": "int4"}, "is empty"),
        ({"calibration": [{"x": random(0, 64)}]}, "is empty"),
        ({"calibration": "folder"}, "must be dicts of inputs"),
        ({"calibration": [ROWS[0]["x"]]}, "feed 0 does not fit.*expected a dict"),
        ({"calibration": [ROWS[0], {"z": 1}]}, r"feed 1 does not fit.*\['x'\]"),
        ({"calibration": [{"x": random(2, 63)}]}, "feed 0 does not fit.*'x'"),
        ({"calibration": [{"x": random(2, 64) * np.nan}]}, "feed 0 brings NaN.*'layer0'"),
        ({"max_error": 0.1, "calibration": ROWS, "target": FOREIGN}, "this CPU cannot run"),
        ({"max_error": 0.1}, "needs calibration data"),
        ({"max_error": -1, "calibration": ROWS}, "must be a number from 0 up"),
        ({"max_error": np.nan, "calibration": ROWS}, "must be a number from 0 up"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(onnxite.InputError, match=message):
        onnxite.compile(perceptron(64, 64, 16), **{"precision": "int8"} | options)


def error_on_rows(compiled, model):
    x = np.concatenate([feed["x"] for feed in ROWS])
    return apart(compiled(x), run_onnxruntime(model, {"x": x})[0])


def test_max_error_widens_the_layer_that_loses_most():
    """Its weights have a large part that cancels."""
    half = weights(64, 32, depth=64)
    large = 20 * weights(32, 64, depth=64, seed=5)
    twice = np.concatenate([half, half], 1)
    cancelling = np.concatenate([large, weights(32, 64, depth=32) - large])
    model = perceptron(64, 64, 64, 64, w0=twice, w1=cancelling)
    options = {"precision": "int8", "calibration": ROWS}
    assert error_on_rows(onnxite.compile(model, **options), model) > 0.07
    within = onnxite.compile(model, **options, max_error=0.06)
    assert within.widened == {"MatMul 'layer1' (opset 21)": "f32"}
    assert 1e-3 < error_on_rows(within, model) <= 0.06


@pytest.mark.parametrize(("limit", "kept"), [(1, set()), (0.05, {"int8"}), (0, {"f32"})])
def test_four_bits_widen_to_eight_first(limit, kept):
    model = perceptron(64, 64, 64, 64)
    within = onnxite.compile(model, precision="int4", calibration=iter(ROWS), max_error=limit)
    assert set(within.widened.values()) == kept
    assert error_on_rows(within, model) <= limit + 1e-6


@pytest.mark.parametrize("change", ["rank", "weight"])
def test_max_error_takes_feeds_for_several_variants(change):
    model, x = perceptron(64, 64, 64), ROWS[0]["x"]
    if change == "rank":
        model.graph.input[0].type.tensor_type.ClearField("shape")
        other = {"x": x[None]}
    else:
        model.graph.input.append(make_tensor_value_info("w1", 1, [64, 64]))
        other = {"x": x, "w1": weights(64, 64, depth=64, seed=7)}
    within = onnxite.compile(model, precision="int4", calibration=[ROWS[0], other], max_error=0.03)
    assert within.widened
    assert apart(within.run(other)["y"], onnxite.compile(model).run(other)["y"]) < 0.05


def test_an_artifact_and_a_pickle_carry_it(tmp_path):
    model = onnxite.compile(
        perceptron(64, 64, 64), precision="int4", calibration=ROWS, max_error=0.05
    )
    model.save(tmp_path / "model.oxt")
    for copy in (onnxite.load(tmp_path / "model.oxt"), pickle.loads(pickle.dumps(model))):
        assert (copy.precision, copy.widened) == ("int4", model.widened) != ("int4", {})
        np.testing.assert_array_equal(copy.run(ROWS[0])["y"], model.run(ROWS[0])["y"])


def test_a_later_variant_has_the_same_scales():
    proto = perceptron(64, 64, 16)
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    model = onnxite.compile(proto, precision="int8", calibration=ROWS, max_error=0.02)
    x = ROWS[0]["x"]
    copy = pickle.loads(pickle.dumps(model))
    assert copy.precision == "int8"
    np.testing.assert_array_equal(copy(x), model(x))
    assert apart(copy(x[None]), run_onnxruntime(proto, {"x": x})[0]) < 0.05


def test_the_cache_tells_precisions_and_calibrations_apart(monkeypatch):
    model, x = perceptron(64, 72, 40), random(2, 64)
    ways = [{}, {"precision": "int8"}, {"precision": "int4"}]
    ways += [{"precision": "int8", "calibration": rows} for rows in (ROWS[:1], ROWS)]
    first = [onnxite.compile(model, **way)(x).tobytes() for way in ways]
    assert len(set(first)) == len(ways)
    monkeypatch.setattr(compiler, "build", None)
    assert [onnxite.compile(model, **way)(x).tobytes() for way in ways] == first


def test_a_session_takes_it_from_its_configuration():
    model, options = perceptron(64, 64, 64), onnxite.ort.SessionOptions()
    options.add_session_config_entry("onnxite.precision", "int8")
    (got,) = onnxite.ort.InferenceSession(model.SerializeToString(), options).run(None, ROWS[0])
    np.testing.assert_array_equal(got, onnxite.compile(model, precision="int8").run(ROWS[0])["y"])


def test_a_traced_function_is_narrowed_too():
    w, x = weights(64, 64, depth=64), ROWS[0]["x"]
    graph = onnxite.trace(lambda x: onnxite.ops.matmul(x, onnxite.ops.constant(w)), x="f32[n,64]")
    for options in ({}, {"calibration": ROWS}):
        assert 1e-3 < apart(onnxite.compile(graph, precision="int8", **options)(x), x @ w) < 0.04


def test_a_model_with_no_layers_is_as_it_was():
    model = make_model([make_node("Tanh", ["x"], ["y"])], ROWS[0], ["y"])
    narrow = recipe_of(model, precision="int8", calibration=ROWS, max_error=0).build()
    assert narrow.code == recipe_of(model).build().code
