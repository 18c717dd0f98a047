"""Seeded and literal arrays."""

import ml_dtypes
import numpy as np

EDGE_SIZES = (1, 7, 8, 9, 33)
U8, I8 = np.uint8, np.int8


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def codes(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def scales(*shape, seed=0):
    return np.asarray(np.abs(random(*shape, seed=seed)) / 64 + 0.004, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def strings(*values):
    return np.array(values, object)
