"""Windows and filter banks for spectrograms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnxite import symbolic as sym
from onnxite.dtypes import as_dtype, float32, float64
from onnxite.graph import Tensor, bind, compute, require
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import Number, scalar
from onnxite.symbolic import Expr, apply


def _cosine_sum(size: Number, weights: Sequence[float], periodic: bool, dtype: Any) -> Tensor:
    n = bind(scalar(size))

    def element(i: Expr) -> Expr:
        angle = sym.cast(i, float64) * math.tau / sym.cast(n if periodic else n - 1, float64)
        total = sym.as_expr(weights[0], float64)
        for harmonic, weight in enumerate(weights[1:], 1):
            total += apply("cos", angle * harmonic) * weight
        return sym.cast(total, as_dtype(dtype))

    return compute([n], element)


@onnx_op("HannWindow", since=17)
def hann_window(size: Number, *, periodic: bool = True, output_datatype: Any = float32) -> Tensor:
    return _cosine_sum(size, [0.5, -0.5], periodic, output_datatype)


@onnx_op("HammingWindow", since=29)
def hamming_window(
    size: Number,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: bool = True,
    output_datatype: Any = float32,
) -> Tensor:
    return _cosine_sum(size, [alpha, -beta], periodic, output_datatype)


@onnx_op("HammingWindow", since=17)
def _fixed_hamming_window(
    size: Number, *, periodic: bool = True, output_datatype: Any = float32
) -> Tensor:
    return _cosine_sum(size, [25 / 46, -21 / 46], periodic, output_datatype)


@onnx_op("BlackmanWindow", since=17)
def blackman_window(
    size: Number, *, periodic: bool = True, output_datatype: Any = float32
) -> Tensor:
    return _cosine_sum(size, [0.42, -0.5, 0.08], periodic, output_datatype)


@onnx_op("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Number,
    dft_length: Number,
    sample_rate: Number,
    lower_edge_hertz: Number,
    upper_edge_hertz: Number,
    *,
    output_datatype: Any = float32,
) -> Tensor:
    """Open in the spec: each triangle's corners are rounded down to whole bins of the spectrum."""
    filters, n = bind(scalar(num_mel_bins)), bind(scalar(dft_length))
    rate = scalar(sample_rate, float64)
    require(rate > 0, "the sample rate must be positive")
    # The mel scale is this, times a factor that cancels.
    low, high = (
        apply("log1p", scalar(f, float64) / 700) for f in (lower_edge_hertz, upper_edge_hertz)
    )

    def corner(i: Expr) -> Expr:
        mel = low + sym.cast(i, float64) * ((high - low) / sym.cast(filters + 2, float64))
        return apply("floor", apply("expm1", mel) * 700 * sym.cast(n + 1, float64) / rate)

    corners = compute([filters + 2], corner)

    def weight(frequency: Expr, band: Expr) -> Expr:
        at, (left, peak, right) = (
            sym.cast(frequency, float64),
            (corners[band + i] for i in range(3)),
        )
        slope = sym.select(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        value = sym.select(sym.equal(at, peak), 1, sym.select((left < at) & (at < right), slope, 0))
        return sym.cast(value, as_dtype(output_datatype))

    return compute([n // 2 + 1, filters], weight)
