"""Products in bfloat16, 8 and 4 bits, with no calibration."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxite
from onnxite.api import compile_with, recipe_of
from onnxite.cpu.description import Cpu
from onnxite.cpu.narrow import weights as rounding
from onnxite.driver.compiler import stage_text
from onnxite.target import TARGETS, host
from support import make_model, random, run_onnxruntime
from support.arrays import U8, codes, scales
from support.emulation import runner
from support.layers import apart, perceptron, weights, with_any_batch

ERRORS = {"bf16": 0.004, "int8": 0.02, "int4": 0.11}  # of one layer, on normal values
HAS_BYTES = "blocks" in Cpu(host()).microkernels


def assorted():
    """Products of each form, each followed by a layer so that none is the last."""
    constants = {
        "odd": weights(100, 83, depth=100),
        "deep": weights(40, 4100, depth=4100),
        "window": weights(40, 64, 3, 3, depth=576),
        "groups": weights(96, 32, 1, 3, depth=96),
        "patches": weights(48, 64, 2, 2, depth=256),
        "stack": weights(2, 64, 48, depth=64),
    }
    example = feeds(1)
    nodes = [
        make_node("MatMul", ["a", "odd"], ["y0"]),
        make_node("Gemm", ["long", "deep"], ["y1"], transB=1),
        make_node("Conv", ["image", "window"], ["y2"], pads=[1] * 4, strides=[2, 2]),
        make_node("Conv", ["image", "groups"], ["y3"], pads=[0, 1, 0, 1], group=2),
        make_node("Conv", ["image", "patches"], ["y4"], strides=[2, 2]),
        make_node("Tanh", ["heads"], ["squashed"]),
        make_node("MatMul", ["squashed", "stack"], ["y5"]),
    ]
    names = [f"y{i}" for i in range(6)]
    nodes += [make_node("Flatten", [name], [f"flat_{name}"]) for name in names]
    nodes += [
        make_node("Concat", [f"flat_{name}" for name in names], ["all"], axis=1),
        make_node("MatMul", ["all", "last"], ["z"]),
    ]
    constants["last"] = random(83 + 40 + 40 * 6 + 96 * 24 + 48 * 6 + 2 * 3 * 48, 8)
    return with_any_batch(make_model(nodes, example, [*names, "z"], constants))


def feeds(rows):
    shapes = {"a": [100], "long": [4100], "image": [64, 4, 6], "heads": [2, 3, 64]}
    return {name: random(rows, *shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("target", TARGETS)
def test_each_form_of_product_on_each_cpu(target, precision, tmp_path):
    model = assorted()
    run = runner(target, model, tmp_path, precision=precision)
    kernels = Cpu(TARGETS[target]).microkernels
    narrows = ("bfloat16" if precision == "bf16" else "blocks") in kernels
    for feed in map(feeds, (1, 3, 37)):
        errors = [*map(apart, run(feed), run_onnxruntime(model, feed))][:-1]
        assert max(errors) < ERRORS[precision]
        assert not narrows or min(errors) > ERRORS[precision] / 10


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        ("x86-64-v3", "int8", "vpmaddubsw"),
        ("x86-64-v3-vnni", "int4", "vpdpbusd"),
        ("x86-64-v4-vnni", "int8", "vpdpbusd"),
        ("x86-64-v4-bf16", "bf16", "vdpbf16ps"),
        ("x86-64-v4-amx", "bf16", "tdpbf16ps"),
        ("aarch64-dotprod", "int8", "sdot"),
        ("aarch64-bf16", "bf16", "bfmmla"),
    ],
)
def test_a_target_uses_its_instruction(target, precision, instruction):
    recipe = recipe_of(perceptron(64, 64, 64), target=target, precision=precision)
    assert instruction in stage_text(recipe.graph(), recipe.options, "asm")


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_largest_sums_do_not_overflow(precision):
    signs = np.sign(random(128, 48))
    model = perceptron(128, 48, 48, w0=signs, w1=np.eye(48, dtype=np.float32))
    x = np.concatenate([signs.T, -signs.T, np.ones((1, 128), np.float32)])
    got = onnxite.compile(model, precision=precision, outputs=["p0", "y"])(x)[0]
    assert apart(got, x @ signs) < ERRORS[precision]
    assert (np.diag(got) > 100).all() and (np.diag(got[48:]) < -100).all()


@pytest.mark.parametrize("size", [1e-30, 1e-18, 1e18, 1e35])
def test_rows_of_any_size_keep_their_accuracy(size):
    w, x = weights(128, 48, depth=128), random(3, 128)
    x[1] *= np.float32(size)
    x[2] = 0
    got = onnxite.compile(perceptron(128, 48), precision="int8")(x)
    assert all(apart(got[i], np.float64(x[i]) @ w) < 0.03 for i in (0, 1))
    assert not got[2].any()


def test_an_outlier_spoils_only_its_own_block():
    w, x = weights(1024, 48, depth=1024), random(4, 1024)
    w[5, 24:], x[:, 5] = 0, 1e4
    got = onnxite.compile(perceptron(1024, 48, w0=w), precision="int8")(x)
    assert apart(got[:, 24:], (x @ w)[:, 24:]) < 0.35  # with one scale for the row, it is 1


def test_an_outlier_that_the_weights_expect_spoils_nothing():
    w, x = weights(128, 48, depth=128), random(4, 128)
    w[::16] /= 1000
    x[:, ::16] *= 1000
    got = onnxite.compile(perceptron(128, 48, w0=w), precision="int8")(x)
    assert apart(got, x @ w) < ERRORS["int8"]


@pytest.mark.parametrize("precision", ERRORS)
def test_nan_and_infinity_come_out_in_their_own_rows(precision):
    x = random(5, 512)
    x[0, 3], x[1, 200], x[2, 511] = np.nan, np.inf, -np.inf
    got = onnxite.compile(perceptron(512, 512, 32), precision=precision)(x)
    assert not np.isfinite(got[:3]).any() and np.isfinite(got[3:]).all()


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e38])
def test_weights_that_no_code_could_hold_stay_floats(odd):
    w, x = weights(64, 48, depth=64), random(2, 64) / 100
    w[3, 4] = odd
    model = perceptron(64, 48, w0=w)
    got, want = (onnxite.compile(model, precision=p)(x) for p in ("int8", "f32"))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("precision", ERRORS)
def test_any_number_of_threads_gives_the_same_bits(precision):
    model = assorted()
    one, three = (onnxite.compile(model, precision=precision, threads=n) for n in (1, 3))
    for a, b in zip(one.run(feeds(40)).values(), three.run(feeds(40)).values(), strict=True):
        np.testing.assert_array_equal(a, b)
    assert one.run(feeds(0))["z"].shape == (0, 8)


def test_weights_shrink_but_the_last_layer_and_embeddings_keep_8_bits():
    table, ids = random(512, 256), np.arange(0, 512, 7)
    model = perceptron(256, 1024, 1024, 256, table=table)
    model.graph.input[0].CopyFrom(make_model([], {"ids": ids}, []).graph.input[0])
    model.graph.node.insert(0, make_node("Gather", ["table", "ids"], ["x"]))
    inner, outer = 256 * 1024 + 1024 * 1024, 1024 * 256 + table.size

    def size(precision):
        return onnxite.compile(model, precision=precision)._program.weights.size

    assert inner / 2 + outer < size("int4") < 0.7 * inner + 1.2 * outer
    assert size("int8") < 1.1 * (inner + 1024 * 256) + table.nbytes + 20_000
    assert size("bf16") < 0.75 * size("f32")
    looked_up = onnxite.compile(model, precision="int4", outputs=["x", "y"])(ids)[0]
    assert 0 < apart(looked_up, table[ids]) < 0.007


def test_the_search_for_scales_beats_plain_rounding():
    w = random(64, 32, 16)
    found, scale = rounding._searched(w)
    extreme = np.take_along_axis(w, np.abs(w).argmax(1)[:, None], 1)
    plain = np.clip(np.rint(w / extreme * -8), -8, 7) * extreme / -8
    assert apart(found * scale, w) < 0.98 * apart(plain, w)


def test_half_precision_models_keep_their_types():
    w, x = weights(128, 64, depth=128).astype(np.float16), random(3, 128, dtype=np.float16)
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, ["y"], {"w": w})
    got = onnxite.compile(model, precision="int8")(x)
    assert got.dtype == np.float16 and 1e-3 < apart(got, np.float64(x) @ w) < ERRORS["int8"]


def test_layers_in_a_loop_are_narrowed():
    x = random(6, 2, 64)
    constants = {"w": weights(1, 256, 64, depth=64), "r": weights(1, 256, 64, depth=64, seed=1)}
    node = make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=64)
    model = make_model([node], {"x": x}, ["y"], constants)
    got = compile_with(model, precision="int8", checked=True)(x)
    assert 1e-4 < apart(got, run_onnxruntime(model, {"x": x})[0]) < 0.03


def n_bits(cases, level):
    """A MatMulNBits for each (bits, block, whether it has zero points)."""
    nodes, constants = [], {}
    for i, (bits, block, has_zeros) in enumerate(cases):
        blocks = 512 // block
        constants |= {
            f"b{i}": codes(U8, 83, blocks, block * bits // 8),
            f"s{i}": scales(83, blocks),
        }
        if has_zeros:
            constants[f"z{i}"] = codes(U8, 83, -(-blocks * bits // 8), seed=1)
        inputs = ["a", f"b{i}", f"s{i}", *[f"z{i}"] * has_zeros]
        sizes = {"K": 512, "N": 83, "bits": bits, "block_size": block, "accuracy_level": level}
        nodes.append(make_node("MatMulNBits", inputs, [f"y{i}"], domain="com.microsoft", **sizes))
    outputs = [node.output[0] for node in nodes]
    return with_any_batch(make_model(nodes, {"a": random(1, 512)}, outputs, constants))


@pytest.mark.parametrize("target", TARGETS)
def test_accuracy_level_4_rounds_activations_and_nothing_else(target, tmp_path):
    cases = [
        (4, 32, False),
        (4, 16, True),
        (4, 128, True),
        (2, 64, False),
        (8, 32, True),
        (8, 64, False),
    ]
    run, exact = runner(target, n_bits(cases, 4), tmp_path), onnxite.compile(n_bits(cases, 0))
    # These survive the rounding, so the results must be equal.
    whole = {"a": np.rint(random(9, 512) * 20).clip(-127, 127)}
    whole["a"][:, ::16] = 127
    assert max(map(apart, run(whole), exact.run(whole).values())) < 1e-5
    extreme = {"a": np.ones((1, 512), np.float32)}
    assert max(map(apart, run(extreme), exact.run(extreme).values())) < 1e-5
    usual = {"a": random(9, 512)}
    errors = [*map(apart, run(usual), exact.run(usual).values())]
    assert max(errors) < 0.01
    assert (min(errors[:4]) > 1e-3) == ("blocks" in Cpu(TARGETS[target]).microkernels)


def test_lower_accuracy_levels_round_only_on_request():
    model, feed = n_bits([(4, 32, False)], 0), {"a": random(3, 512)}
    (want,) = run_onnxruntime(model, feed)
    assert apart(onnxite.compile(model).run(feed)["y0"], want) < 1e-5
    assert (
        apart(onnxite.compile(model, precision="int8").run(feed)["y0"], want) > 1e-3
    ) == HAS_BYTES
