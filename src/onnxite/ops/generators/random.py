"""Random operators. An element is a hash of a key and its position, so no order is needed."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from onnxite import symbolic as sym
from onnxite.dtypes import (
    DType,
    as_dtype,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int32,
    int64,
    uint64,
)
from onnxite.graph import Tensor, compute, cond, operate, require
from onnxite.graph.primitives import draw
from onnxite.ops.reductions.reduction import reduce
from onnxite.ops.reductions.scans import cumsum
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import Number, converted, scalar
from onnxite.symbolic import Dim, Expr, apply

_GOLDEN_RATIO = 0x9E37_79B9_7F4A_7C15  # its fraction, times 2^64
_PRECISION = {bfloat16: 8, float16: 11, float32: 24, float64: 53}


def _mix(bits: Expr) -> Expr:
    """The output function of the generator SplitMix64."""
    bits = (bits ^ (bits >> 30)) * 0xBF58_476D_1CE4_E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D0_49BB_1331_11EB
    return bits ^ (bits >> 31)


def _source(seed: float | None) -> Callable[[Dim, DType], Expr]:
    """Independent values in [0, 1), by position. Each is exact in the type that is asked for."""
    count = draw(repeatable=seed is not None)
    start = 0 if seed is None else int.from_bytes(struct.pack("<d", seed), "little")
    key = compute((), lambda: _mix(_mix(sym.cast(count[()], uint64) + _GOLDEN_RATIO) ^ start))

    def unit(position: Dim, dtype: DType) -> Expr:
        bits, kept = _mix(key[()] + sym.cast(position, uint64) * _GOLDEN_RATIO), _PRECISION[dtype]
        whole = sym.cast(bits >> 64 - kept, int64 if dtype is float64 else int32)
        return sym.cast(whole, dtype.wide) * 2.0**-kept

    return unit


def _real_type(spec: Any) -> DType:
    dtype = as_dtype(spec)
    require(dtype in _PRECISION, f"expected a floating-point type, got {dtype}")
    return dtype


@onnx_op("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[Dim],
    dtype: Any = float32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    """Open in the spec: with a `seed`, every run gives the same values, on any number of threads.
    Without one, runs differ. Either way a loop's trips differ. So for all the random operators.
    """
    real, unit = _real_type(dtype), _source(seed)

    def element(*at: Expr) -> Expr:
        fraction = unit(sym.ravel(at, shape), real)
        return sym.cast((fraction * (high / 2 - low / 2) + low / 2) * 2, real)  # cannot overflow

    return compute(shape, element)


@onnx_op("RandomNormal")
def random_normal(
    *,
    shape: Sequence[Dim],
    dtype: Any = float32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    real, unit = _real_type(dtype), _source(seed)

    def element(*at: Expr) -> Expr:  # by the transform of Box and Muller
        first, second = (unit(2 * sym.ravel(at, shape) + i, real.wide) for i in range(2))
        radius = apply("sqrt", apply("log", 1 - first) * -2)
        return sym.cast(radius * apply("cos", second * math.tau) * scale + mean, real)

    return compute(shape, element)


@onnx_op("RandomUniformLike")
def random_uniform_like(
    x: Tensor, *, dtype: Any = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Tensor:
    return random_uniform(shape=x.shape, dtype=dtype or x.dtype, low=low, high=high, seed=seed)


@onnx_op("RandomNormalLike")
def random_normal_like(
    x: Tensor,
    *,
    dtype: Any = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return random_normal(shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@onnx_op("Bernoulli", since=15)
def bernoulli(p: Tensor, *, dtype: Any = None, seed: float | None = None) -> Tensor:
    chance = converted(p, p.dtype.wide)
    succeeds = operate("lt", random_uniform_like(chance, seed=seed), chance)
    return converted(succeeds, as_dtype(dtype or p.dtype))


def classes_at(logits: Tensor, fractions: Tensor) -> Tensor:
    """For each row's fractions in [0, 1), the classes where its distribution passes them."""
    classes = logits.shape[1]
    x = converted(logits, float64)
    below = cumsum(operate("exp", x - reduce(x, "max", [1])), 1)

    def element(row: Expr, sample: Expr) -> Expr:
        level = fractions[row, sample] * below[row, classes - 1]
        return sym.reduce("add", [classes - 1], lambda k: sym.cast(below[row, k] <= level, int64))

    return compute(fractions.shape, element)


@onnx_op("Multinomial", since=7)
def multinomial(
    logits: Tensor, *, dtype: Any = int32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    require(logits.rank == 2, "expected a batch of rows of log-probabilities", logits)
    batch, classes = logits.shape
    require(sym.as_index(classes) > 0, "there are no classes", logits)
    fractions = random_uniform(shape=[batch, sample_size], dtype=float64, seed=seed)
    return converted(classes_at(logits, fractions), as_dtype(dtype))


@onnx_op("Dropout", since=10)
def dropout(
    x: Tensor,
    ratio: Number | None = None,
    training_mode: Number | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the mask. Unless in training, these are `x` and all true."""
    wide = x.dtype.wide

    def training() -> list[Tensor]:
        rate = scalar(0.5 if ratio is None else ratio, wide)
        require((rate >= 0) & (rate < 1), "the ratio must be at least 0 and less than 1")
        kept = operate("le", rate, random_uniform(shape=x.shape, dtype=wide, seed=seed))
        scaled = converted(x, wide) * converted(kept, wide) * (1 / (1 - rate))
        return [converted(scaled, x.dtype), kept]

    is_training = False if training_mode is None else scalar(training_mode, bool_)
    y, mask = cond(is_training, training, lambda: [x, compute(x.shape, lambda *_: True)])
    return y, mask


@onnx_op("Dropout", since=7)
def _dropout_with_numeric_mask(x: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return x, compute(x.shape, lambda *_: sym.const(1, x.dtype))
