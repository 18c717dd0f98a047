"""Elementwise operators at their numeric corners, folded and run."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import onnxite
from support import assert_agrees, make_model, run_onnxruntime, run_reference
from support.nodes import assert_folded_and_run, node_model, run

CORNERS = np.float32([0, 1e-30, 1e-4, 0.5, 1, 1.5, 2.5, 20, 100, 8388609, 3e38, np.inf])
CORNERS = np.concatenate([CORNERS, -CORNERS, np.float32([np.nan])])


def softplus(x):
    return np.logaddexp(x, 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FORMULAS = {
    "Sign": np.sign,
    "Round": np.rint,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Reciprocal": np.reciprocal,
    "Expm1": np.expm1,
    "Log1p": np.log1p,
    "Tan": np.tan,
    "Asinh": np.arcsinh,
    "Atanh": np.arctanh,
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x: np.where(x < 0, 0.01 * x, x),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Sigmoid": sigmoid,
    "Swish": lambda x: x * sigmoid(x),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Softplus": softplus,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
}


def pairs(a, b, dtype=None):
    return [np.ascontiguousarray(grid, dtype) for grid in np.meshgrid(a, b)]


@pytest.mark.parametrize("name", FORMULAS)
def test_function_at_its_corners(name):
    with np.errstate(all="ignore"):
        want = FORMULAS[name](CORNERS.astype(np.float64)).astype(np.float32)
    assert_folded_and_run(name, [CORNERS], want, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_an_activation_rounds_once(dtype):
    x = np.linspace(-8, 8, 65).astype(dtype)
    want = FORMULAS["Mish"](x.astype(np.float64)).astype(dtype)
    assert_folded_and_run("Mish", [x], want, rtol=1e-14, atol=0)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint8, np.uint64])
@pytest.mark.parametrize("fmod", [0, 1])
def test_integer_mod_never_traps(dtype, fmod):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, *np.array([-7, -1, 0, 1, 3]).astype(dtype)], dtype)
    a, b = pairs(values, values)
    with np.errstate(all="ignore"):
        assert_folded_and_run("Mod", [a, b], (np.fmod if fmod else np.mod)(a, b), fmod=fmod)


def test_float_mod_takes_the_sign_of_the_divisor():
    a, b = pairs(CORNERS, CORNERS)
    with np.errstate(all="ignore"):
        want = np.mod(a, b)
    number = ~np.isnan(want)
    for got in assert_folded_and_run("Mod", [a, b], want, rtol=0, atol=0):
        np.testing.assert_array_equal(np.signbit(got[number]), np.signbit(want[number]))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_a_shift_out_of_range_leaves_only_the_sign(dtype):
    x, amount = np.array([[5], [-5]], dtype), np.array([1, -1, 8 * dtype().itemsize, 100], dtype)
    left, right = [[10, 0, 0, 0], [-10, 0, 0, 0]], [[2, 0, 0, 0], [-3, -1, -1, -1]]
    assert_folded_and_run("BitShift", [x, amount], np.array(left, dtype), direction="LEFT")
    assert_folded_and_run("BitShift", [x, amount], np.array(right, dtype), direction="RIGHT")


@pytest.mark.parametrize("exponent_type", [np.int64, np.int8, np.float32])
def test_integer_powers_are_exact(exponent_type):
    x = np.int64([3, -3, 7, 2**62 + 1, 0, -1, -1, 1, 2, 3])
    y = np.array([39, 39, 22, 1, 0, -3, -4, -5, -1, 100], exponent_type)
    wrapped = (3**100 + 2**63) % 2**64 - 2**63
    want = np.int64([3**39, -(3**39), 7**22, 2**62 + 1, 1, -1, 1, 1, 0, wrapped])
    assert_folded_and_run("Pow", [x, y], want)


def test_a_fractional_power_of_an_integer_is_truncated():
    assert_folded_and_run(
        "Pow", [np.int32([9, 10, 2]), np.float32([0.5, 1.5, -0.5])], np.int32([3, 31, 0])
    )


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.7])
def test_a_constant_exponent_keeps_the_corners_of_pow(exponent):
    y = np.float32(exponent)
    model = make_model([make_node("Pow", ["x", "y"], ["z"])], {"x": CORNERS}, ["z"], {"y": y})
    with np.errstate(all="ignore"):
        want = np.power(CORNERS, np.full_like(CORNERS, y))
    np.testing.assert_allclose(onnxite.compile(model)(CORNERS), want, rtol=1e-6)


def test_a_large_odd_integer_exponent_keeps_its_parity():
    assert_folded_and_run("Pow", [np.float32([-1]), np.int64([2**24 + 1])], np.float32([-1]))


def test_is_inf_where_the_type_has_no_infinity():
    x = np.float32([np.nan, 448, -448]).astype(ml_dtypes.float8_e4m3fn)
    assert_folded_and_run("IsInf", [x], np.zeros(3, bool))
    assert_folded_and_run("IsNaN", [x], np.array([True, False, False]))


def test_shrink_of_integers_is_exact():
    x = np.int64([2**60 + 3, -(2**60) - 3, 1, 2, -2])
    assert_folded_and_run("Shrink", [x], np.int64([2**60, -(2**60), 0, 0, 0]), lambd=1.5, bias=2.5)


def test_clip_with_only_an_upper_bound():
    node = make_node("Clip", ["x", "", "high"], ["y"])
    feed = {"x": np.int64([-(2**63), 2**62 + 1, 2**62 + 3]), "high": np.array(2**62 + 2)}
    assert_agrees(make_model([node], feed, ["y"]), feed, judge=run_reference)


def test_empty_tensors():
    nodes = [
        make_node("Gelu", ["x"], ["a"]),
        make_node("PRelu", ["a", "slope"], ["b"]),
        make_node("Pow", ["b", "slope"], ["c"]),
        make_node("IsNaN", ["c"], ["y"]),
    ]
    feeds = [{"x": np.ones((n, 3), np.float32)} for n in (2, 0)]
    model = make_model(nodes, feeds[0], ["y"], {"slope": np.float32([1, 2, 3])}, symbolic=["x"])
    assert_agrees(model, *feeds)


@pytest.mark.parametrize("saturate", [0, 1])
def test_cast_to_float8_beyond_its_range(saturate):
    x = np.float32([464, 465, -1e9, np.inf, np.nan])
    want = [448, 448, -448, 448, np.nan] if saturate else [448, *[np.nan] * 4]
    want = np.float32(want).astype(ml_dtypes.float8_e4m3fn)
    assert_folded_and_run("Cast", [x], want, to=TensorProto.FLOAT8E4M3FN, saturate=saturate)


@pytest.mark.parametrize(
    ("round_mode", "saturate", "exponents"),
    [
        ("up", 1, [-127, -127, 0, 1, 1, 127, 127]),
        ("down", 1, [-127, -127, 0, 0, 0, 127, 127]),
        ("nearest", 0, [np.nan, np.nan, 0, 0, 1, np.nan, np.nan]),
    ],
)
def test_cast_to_a_power_of_two(round_mode, saturate, exponents):
    x = np.float32([0, 1e-44, 1, 1.49, 1.5, 3e38, np.inf, np.nan])
    want = (2.0 ** np.array([*exponents, np.nan])).astype(ml_dtypes.float8_e8m0fnu)
    attributes = {"to": TensorProto.FLOAT8E8M0, "round_mode": round_mode, "saturate": saturate}
    assert_folded_and_run("Cast", [x], want, atol=0, **attributes)


def test_bit_cast_keeps_the_payload_of_a_nan():
    bits = np.uint32([0x7FC0_1234, 0xFFA0_0001, 1])
    nodes = [
        make_node("BitCast", ["x"], ["real"], to=TensorProto.FLOAT),
        make_node("BitCast", ["real"], ["y"], to=TensorProto.UINT32),
    ]
    run = onnxite.compile(make_model(nodes, {"x": bits}, ["y"], opset=26))(bits)
    folded = onnxite.compile(make_model(nodes, {}, ["y"], {"x": bits}, opset=26))()
    assert run.tolist() == folded.tolist() == bits.tolist()


@pytest.mark.parametrize(
    ("x", "to"),
    [
        (CORNERS, TensorProto.STRING),
        (np.int64([[2**62 + 1], [-3]]), TensorProto.STRING),
        (np.array([True, False]), TensorProto.STRING),
        (np.array(["1e-5", "+INF", "-inf", "nAn", "3.25"], object), TensorProto.FLOAT),
        (np.array(["4611686018427387905", "-7", "100.5"], object), TensorProto.INT64),
    ],
)
def test_casts_of_strings(x, to):
    model = node_model("Cast", {"x": x}, symbolic=(), to=to)
    np.testing.assert_array_equal(onnxite.compile(model)(x), run_onnxruntime(model, {"x": x})[0])


def test_a_string_that_is_no_number():
    x = np.array(["1", "one"], object)
    with pytest.raises(onnxite.OnnxiteError, match=r"(?s)Cast.*'one' is not a number"):
        run("Cast", x, to=TensorProto.FLOAT)
