"""Linear quantization, and the products of quantized tensors.

Products are written on `centered` operands, in int32. A back end finds that form, and the same in
float products of dequantized tensors, and may multiply the codes themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from onnxite import symbolic as sym
from onnxite.dtypes import ROUNDERS, DType, as_dtype, float32, float64, int32, int64, uint8
from onnxite.graph import (
    Tensor,
    broadcast_index,
    broadcast_read,
    compute,
    require,
    require_broadcasts,
)
from onnxite.graph.nodes import Compute
from onnxite.graph.primitives import TRACKED_SIZE, add_unrounded, define
from onnxite.graph.tracer import current
from onnxite.ops.elementwise.casting import explicit_cast, saturated
from onnxite.ops.products.matrices import matmul
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import normalize_axis, scalar
from onnxite.ops.vision.convolution import add_bias, conv
from onnxite.symbolic import Expr

# A scale or a zero point, as it applies to the element at a position.
Parameter: TypeAlias = Callable[[Sequence[Expr]], Expr]


def spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Parameter:
    """One value for all of `x`, one for each position along `axis`, or one for each block."""
    require(block_size >= 0, "block_size is negative")
    if values.size == 1 and (values.rank <= 1 or not block_size):
        return lambda _: scalar(values)
    axis = normalize_axis(axis, x.rank) if x.rank > 1 else 0
    if not block_size:
        require(values.rank == 1 and x.rank > 0, "expected a scalar or a vector", values)
        size = values.shape[0]
        fits = sym.equal(size, x.shape[axis]) | sym.equal(size, 1)
        require(fits, f"expected one value, or one for each position on axis {axis}", values, x)
        return lambda at: broadcast_read(values, [x.shape[axis]], [at[axis]])
    blocks = [sym.ceil_div(n, block_size) if d == axis else n for d, n in enumerate(x.shape)]
    fits = sym.all_of([values.rank == x.rank, *map(sym.equal, values.shape, blocks)])
    require(fits, f"expected one value for each block of {block_size} on axis {axis}", values, x)
    return lambda at: values[[i // block_size if d == axis else i for d, i in enumerate(at)]]


def _zero_point(zero: Tensor | None, x: Tensor, axis: int, block_size: int = 0) -> Parameter:
    return (lambda _: sym.const(0, int32)) if zero is None else spread(zero, x, axis, block_size)


def _require_same_type(x: Tensor, zero: Tensor | None) -> None:
    if zero is not None:
        require(zero.dtype is x.dtype, "a zero point differs in type from its tensor", x, zero)


def compute_unfolded(shape: Sequence[sym.Dim], element: Callable[..., Expr]) -> Tensor:
    """As `compute`, but weights stay quantized however small, for a product to take as they are."""
    size = sym.product(shape)
    if len(shape) < 2 or not isinstance(size, int) or size <= TRACKED_SIZE:
        return compute(shape, element)

    def add(node: Compute) -> Tensor:
        current().add(replace(node, origins=current().origins))
        return node.output

    return add_unrounded(define(shape, element), add)


def dequantized(code: Expr, zero: Expr, scale: Expr) -> Expr:
    """The float32 that a code stands for."""
    exact = float32 if code.dtype.is_float or zero.dtype.is_float else int32
    if code.dtype is int32 and zero is not sym.const(0, int32):
        exact = int64
    offset = sym.cast(code, exact) - sym.cast(zero, exact)
    return sym.cast(offset, float32) * sym.cast(scale, float32)


def floored(rounded: Expr) -> Expr:
    """A positive float, whose bits are in the order of its value. NaN becomes the lowest."""
    return sym.select(rounded > 1, rounded, 1)


def to_code(steps: Expr, zero: Expr, dtype: DType) -> Expr:
    """The integer code of a value that has been divided by its scale."""
    whole, rounder = (
        int32 if steps.dtype is float32 else int64,
        sym.const(ROUNDERS[steps.dtype], steps.dtype),
    )
    surplus = sym.bitcast(rounder, whole) - sym.cast(zero, whole)
    code = sym.bitcast(floored(steps + rounder), whole) - surplus
    return sym.cast(sym.minimum(sym.maximum(code, int(dtype.lowest)), int(dtype.highest)), dtype)


@onnx_op("QuantizeLinear", since=10)
@onnx_op("QuantizeLinear", domain="com.microsoft")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: bool = True,
    precision: int = 0,
) -> Tensor:
    """Open in the spec: NaN becomes the lowest integer."""
    dtype = as_dtype(output_dtype) if output_dtype else uint8 if zero is None else zero.dtype
    require(zero is None or zero.dtype is dtype, "output_dtype is not the zero point's type")
    require(dtype.bits <= 16 and dtype.kind != "bool", f"cannot quantize to {dtype}")
    scales, zeros = spread(scale, x, axis, block_size), _zero_point(zero, x, axis, block_size)
    if precision:
        division = as_dtype(precision)
    elif scale.dtype is int32:
        division = float64  # which holds every int32
    else:
        division = scale.dtype if scale.dtype.bits >= 16 else float32
    require(division.is_float, f"precision is {division}, not a floating-point type")

    def element(*at: Expr) -> Expr:
        quotient = explicit_cast(x[at], division) / explicit_cast(scales(at), division)
        steps = sym.cast(sym.convert(quotient, division), division.wide)
        if dtype.is_integer:
            return to_code(steps, zeros(at), dtype)
        offset = sym.cast(zeros(at), steps.dtype)
        value = sym.select(sym.equal(offset, 0), steps, steps + offset)  # -0 stays so
        return saturated(value, dtype) if saturate and dtype.bits == 8 else sym.cast(value, dtype)

    return compute(x.shape, element)


@onnx_op("DequantizeLinear", since=10)
@onnx_op("DequantizeLinear", domain="com.microsoft")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    _require_same_type(x, zero)
    dtype = as_dtype(output_dtype) if output_dtype else scale.dtype
    require(dtype.is_float, f"cannot dequantize to {dtype}")
    scales, zeros = spread(scale, x, axis, block_size), _zero_point(zero, x, axis, block_size)
    return compute_unfolded(
        x.shape, lambda *at: sym.cast(dequantized(x[at], zeros(at), scales(at)), dtype)
    )


@onnx_op("DynamicQuantizeLinear", since=11)
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Open in the spec: a tensor that is empty or all zeros has the scale 1."""
    rows = x.shape[: min(max(x.rank - 1, 0), 2)]

    def row_extreme(*at: Expr) -> Expr:
        """Both in one pass, and by rows so that threads can share it."""
        least, greatest = (
            sym.reduce(combiner, x.shape[len(rows) :], lambda *k: x[*at[:-1], *k])
            for combiner in ("min", "max")
        )
        return sym.pick(at[-1], [-least, greatest])

    extremes = compute((*rows, 2), row_extreme)
    reach = compute(
        [2], lambda side: sym.maximum(sym.reduce("max", rows, lambda *k: extremes[*k, side]), 0)
    )
    span = reach[0] + reach[1]
    scale = compute((), lambda: sym.select(sym.equal(span, 0), 1, span / 255))
    zero = compute((), lambda: to_code(reach[0] / scale[()], sym.const(0, uint8), uint8))
    return quantize(x, scale, zero), scale, zero


def _centered(x: Tensor, zeros: Parameter) -> Tensor:
    exact = float32 if x.dtype.is_float else int32
    return compute_unfolded(
        x.shape, lambda *at: sym.cast(x[at], exact) - sym.cast(zeros(at), exact)
    )


def per_line(values: Tensor, x: Tensor, axis: int) -> Parameter:
    """A parameter of a matrix, or a stack of them: for each row (axis -2) or column (-1)."""
    if values.rank <= 1 or values.size == 1:
        require(x.rank > 1 or sym.equal(values.size, 1), "expected a single value", values)
        return spread(values, x, axis)
    require_broadcasts(values, x.shape)
    summed = values.shape[-3 - axis]
    require(sym.equal(summed, 1), "the parameter varies along the inner dimension", values, x)
    return lambda at: broadcast_read(values, x.shape, [*at[: x.rank - 2], *_line(at, axis)])


def _line(at: Sequence[Expr], axis: int) -> list[Expr]:
    """The start of the row or the column."""
    return [at[-2], sym.as_index(0)] if axis == -2 else [sym.as_index(0), at[-1]]


@onnx_op("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    def centered(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
        _require_same_type(x, zero)
        return _centered(x, _zero_point(None, x, 0) if zero is None else per_line(zero, x, axis))

    return matmul(centered(a, a_zero, -2), centered(b, b_zero, -1))


def product_scale(y: Tensor, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Parameter:
    """The scale of `y`, the integer matrix product of `a` and `b`."""
    left, right = per_line(a_scale, a, -2), per_line(b_scale, b, -1)
    batch = y.shape[: y.rank - (a.rank > 1) - (b.rank > 1)]

    def scale(at: Sequence[Expr]) -> Expr:
        first, line = sym.as_index(0), at[len(batch) :]
        stack = [broadcast_index(x.shape[:-2], batch, at[: len(batch)]) for x in (a, b)]
        of_a = left([*stack[0], line[0], first] if a.rank > 1 else [first])
        of_b = right([*stack[1], first, line[-1]] if b.rank > 1 else [first])
        return sym.cast(of_a, float32) * sym.cast(of_b, float32)

    return scale


def requantized(total: Tensor, scale: Parameter, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """Integer sums of one scale, as codes of another. The ratio is rounded first."""
    step, zero, dtype = scalar(y_scale, float32), scalar(y_zero), y_zero.dtype

    def element(*at: Expr) -> Expr:
        steps = sym.cast(total[at], float32) * (scale(at) / step)
        if dtype.is_integer:
            return to_code(steps, zero, dtype)
        return saturated(steps + sym.cast(zero, float32), dtype)

    return compute(total.shape, element)


@onnx_op("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    total = matmul_integer(a, b, a_zero, b_zero)
    return requantized(total, product_scale(total, a, a_scale, b, b_scale), y_scale, y_zero)


@onnx_op("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    _require_same_type(x, x_zero)
    _require_same_type(weights, w_zero)
    zero = sym.const(0, int32) if x_zero is None else scalar(x_zero)
    filters = _centered(weights, _zero_point(w_zero, weights, 0))
    return conv(_centered(x, lambda _: zero), filters, **window)


@onnx_op("QLinearConv", since=10)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    total = add_bias(conv_integer(x, weights, x_zero, w_zero, **window), bias)
    left, right = scalar(x_scale), spread(w_scale, total, 1)
    return requantized(total, lambda at: left * right(at), y_scale, y_zero)
