"""The stated error bounds of the vector functions, judged in double precision."""

import math

import numpy as np
import pytest

import onnxite
from onnxite.driver.compiler import stage_text
from onnxite.driver.options import Options
from onnxite.graph import operate
from onnxite.target import TARGETS, host
from support import compiled_for

WITH_AND_WITHOUT_FMA = [host(), *([TARGETS["x86-64-v2"]] if host().arch == "x86_64" else [])]
BOUNDS = {
    "exp": 6, "expm1": 6, "log": 2, "log1p": 2, "tanh": 7, "erf": 7, "sin": 3, "cos": 3, "tan": 3,
}  # fmt: skip
CORNERS = np.float32(
    [0, 1e-45, 1e-39, 0.5, 1, 2, 3, 88.72283, 88.72284, 103.9, 104, 2**24 - 1, 3.4028235e38, np.inf]
)
CORNERS = np.concatenate([CORNERS, -CORNERS, np.float32([np.nan])])
# The float32 numbers that come nearest to a multiple of pi / 2.
NEAR_ZEROS = np.float32([16367173 * 2.0**72, 16367173 * 2.0**73, 252.89821, 505.79642, np.pi])
EVERYWHERE = np.concatenate(
    [
        np.arange(0, 2**32, 20011).astype(np.uint32).view(np.float32),
        np.linspace(-10, 10, 100_001, dtype=np.float32),
        np.linspace(-110, 90, 50_001, dtype=np.float32),
        CORNERS,
        NEAR_ZEROS,
    ]
)

each_target = pytest.mark.parametrize("target", WITH_AND_WITHOUT_FMA, ids=lambda t: t.name)


def function(kind, target):
    return compiled_for(target, lambda x: operate(kind, x), x="f32[n]")


def assert_within(got, exact_function, args, ulp):
    with np.errstate(all="ignore"):
        exact = exact_function(*[x.astype(np.float64) for x in args])
        rounded = exact.astype(np.float32)
    finite, number = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[number]), np.signbit(rounded[number]))
    unit = np.ldexp(1.0, np.frexp(np.maximum(abs(exact[finite]), 2.0**-126))[1] - 24)
    assert np.max(abs(got[finite] - exact[finite]) / unit) <= ulp


@each_target
@pytest.mark.parametrize("kind", BOUNDS)
def test_error_bound(kind, target):
    exact = np.vectorize(math.erf) if kind == "erf" else getattr(np, kind)
    assert_within(function(kind, target)(EVERYWHERE), exact, [EVERYWHERE], BOUNDS[kind])


@each_target
def test_exp_is_closer_on_ordinary_arguments(target):
    x = np.linspace(-10, 10, 200_001, dtype=np.float32)
    assert_within(function("exp", target)(x), np.exp, [x], 2.5)


@each_target
def test_erf_is_closer_in_its_tails(target):
    x = np.linspace(2.8, 5, 50_001, dtype=np.float32)
    assert_within(function("erf", target)(x), np.vectorize(math.erf), [x], 1.5)


@each_target
def test_pow(target):
    rng = np.random.default_rng(0)
    bases = np.exp(rng.standard_normal(100_000) * 10.0 ** rng.uniform(-5, 1.2, 100_000))
    exponents = rng.uniform(-104, 88, bases.size) / np.log(bases)
    corners = [grid.ravel() for grid in np.meshgrid(CORNERS, CORNERS)]
    args = [np.float32([*a, *b]) for a, b in zip((bases, exponents), corners, strict=True)]
    power = compiled_for(target, lambda x, y: operate("pow", x, y), x="f32[n]", y="f32[n]")
    assert_within(power(*args), np.power, args, 2.5)


@each_target
@pytest.mark.parametrize("kind", ["tanh", "erf"])
def test_saturation_is_exact(kind, target):
    y = function(kind, target)(EVERYWHERE)
    assert np.nanmax(abs(y)) == 1
    assert np.all(abs(y[abs(EVERYWHERE) > 9.1]) == 1)


def test_masked_logits_give_exactly_zero():
    assert not function("exp", host())(np.float32([-1e4, -3.4e38, -np.inf])).any()


@pytest.mark.parametrize("kind", BOUNDS)
def test_no_call_to_the_math_library(kind):
    graph = onnxite.trace(lambda x: operate(kind, x), x="f32[n]")
    assert f"@{kind}f" not in stage_text(graph, Options(host()), "llvm")


@pytest.mark.parametrize("divisor", [3, 0.1, 2**0.5, 255, 1.9999999, 1e-7])
def test_division_by_a_constant_is_rounded_as_division_is(divisor):
    quotient = compiled_for(host(), lambda x: x / divisor, x="f32[n]")
    assert_within(quotient(EVERYWHERE), lambda x: x / np.float32(divisor), [EVERYWHERE], 1)
    every_fraction = np.arange(0x3F80_0000, 0x4000_0000, dtype=np.uint32).view(np.float32)
    assert np.array_equal(quotient(every_fraction), every_fraction / np.float32(divisor))
