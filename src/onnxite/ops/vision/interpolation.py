"""What Resize and GridSample share: filters, and the type to interpolate in."""

from __future__ import annotations

import numpy as np

from onnxite import symbolic as sym
from onnxite.dtypes import DType, float32, float64
from onnxite.graph import Tensor, elementwise
from onnxite.ops.support.operands import converted
from onnxite.symbolic import Expr


def linear(distance: Expr) -> Expr:
    """The weight of a sample at this distance."""
    return sym.maximum(1 - abs(distance), 0)


def cubic(distance: Expr, a: float = -0.75) -> Expr:
    """The weight of a sample at this distance, by Keys' cubic convolution."""
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2)
    return sym.select(d <= 1, near, sym.select(d < 2, far, 0))


def interpolation_type(dtype: DType) -> DType:
    """The narrowest float type that holds the values."""
    return float32 if dtype.bits < 32 or dtype is float32 else float64


def as_float(x: Tensor) -> Tensor:
    return converted(x, interpolation_type(x.dtype))


def from_float(y: Tensor, dtype: DType) -> Tensor:
    """Interpolated values in their own type. Integers round to nearest and saturate."""
    if dtype.is_float:
        return converted(y, dtype)
    highest = dtype.highest if dtype.bits < 64 else float(np.nextafter(float(dtype.highest), 0))

    def nearest(v: Expr) -> Expr:
        return sym.clamp(sym.apply("round", v), dtype.lowest, highest)

    return elementwise(lambda v: sym.cast(nearest(v), dtype), y)
