"""Casts of the narrow types give, bit for bit, what folding gives with ml_dtypes."""

import numpy as np
import pytest

from onnxite import dtypes
from onnxite.graph import elementwise
from onnxite.symbolic import convert
from onnxite.symbolic.numeric import calculate
from onnxite.target import TARGETS, host
from support import compiled_for

NARROW = [t for t in dtypes.ALL if t.is_narrow]
CASES = [(t, host()) for t in NARROW]
if host().arch == "x86_64":  # this one has no instruction for float16
    CASES.append((dtypes.float16, TARGETS["x86-64-v2"]))

each_type = pytest.mark.parametrize(("dtype", "target"), CASES, ids=lambda x: x.name)


def converted(x, dtype):
    return elementwise(lambda value: convert(value, dtype), x)


def every_value(dtype):
    return np.arange(2**dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


def assert_same(got, want):
    """NaN may have any payload."""
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(want.astype(np.float64))
        np.testing.assert_array_equal(np.isnan(got.astype(np.float64)), is_nan)
    assert got.dtype == want.dtype
    raw = f"u{want.itemsize}"
    np.testing.assert_array_equal(got.view(raw)[~is_nan], want.view(raw)[~is_nan])


def around(x):
    with np.errstate(all="ignore"):
        return np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])


def sources(dtype):
    """Each value, each tie between two, and their neighbours, in the wide types."""
    values = calculate("cast", dtypes.float64, every_value(dtype))
    values = np.unique(values[np.isfinite(values)])
    near = np.concatenate([values, (values[1:] + values[:-1]) / 2, [-0.0]])
    integers = np.arange(-300, 300)
    if dtype.is_float:
        beyond = values[-1] + (values[-1] - values[-2]) * np.array([0.5, 1, 2])
        near = np.concatenate([near, beyond, -beyond, [np.inf, -np.inf, np.nan, 1e300, 1e-300]])
        ties = near[abs(near) < 2.0**63].astype(np.int64)
        integers = np.concatenate([integers, ties - 1, ties, ties + 1])
    return {
        "f32": around(calculate("cast", dtypes.float32, near)),
        "f64": around(near),
        "i64": integers,
        "u64": integers.astype(np.uint64),
        "i32": integers.astype(np.int32),
        "i8": integers.astype(np.int8),
        "bool": integers > 0,
        "f16": every_value(dtypes.float16) if dtype.is_float else np.float16([-2.5, 1, 7]),
        "i4": every_value(dtypes.int4),
    }


@each_type
def test_from_every_narrow_value(dtype, target):
    wide = [dtypes.float32, dtypes.float64, dtypes.bool_, dtypes.bfloat16]
    wide += [dtypes.int64, dtypes.uint8] if dtype.is_integer else []
    model = compiled_for(target, lambda x: [converted(x, t) for t in wide], x=f"{dtype}[n]")
    x = every_value(dtype)
    for got, to in zip(model(x), wide, strict=True):
        assert_same(got, calculate("cast", to, x))


@each_type
def test_to_narrow_rounds_once(dtype, target):
    inputs = sources(dtype)
    types = {name: f"{name}[n{name}]" for name in inputs}
    model = compiled_for(target, lambda **xs: [converted(x, dtype) for x in xs.values()], **types)
    for got, x in zip(model(**inputs), inputs.values(), strict=True):
        assert_same(got, calculate("cast", dtype, x))
