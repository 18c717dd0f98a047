"""The discrete Fourier transform, in double precision.

A signal here is a tensor [..., samples, parts], whose parts are real, or real and imaginary.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxite import symbolic as sym
from onnxite.dtypes import float64
from onnxite.graph import Tensor, bind, compute, require, same
from onnxite.ops.movement.reshaping import transpose, unsqueeze
from onnxite.ops.registry import onnx_op
from onnxite.ops.signal.butterflies import fast_transform
from onnxite.ops.support.operands import Number, converted, scalar, with_axes
from onnxite.symbolic import Dim, Expr

_LONGEST_MATRIX = 64  # a transform this short is one matrix product
_LARGEST_PRIME = 127
_LONGEST_BY_MATRICES = 20_000


def _roots_of_unity(n: Dim, sign: int) -> Tensor:
    def element(k: Expr, part: Expr) -> Expr:
        angle = sym.cast(k, float64) / sym.cast(n, float64) * (sign * math.tau)
        return sym.select(part < 1, sym.apply("cos", angle), sym.apply("sin", angle))

    return compute([n, 2], element)


def _rotation(roots: Tensor, power: Expr, source: Dim, part: Expr) -> Expr:
    """What part `source` of a number adds to `part` of its product with a root of unity."""
    value = roots[power, (source + part) % 2]
    return sym.select(part < source, -value, value)


def _rotated(x: Tensor, at: Sequence[Expr], roots: Tensor, power: Expr, part: Expr) -> Expr:
    return x[*at, 0] * _rotation(roots, power, 0, part) + x[*at, 1] * _rotation(
        roots, power, 1, part
    )


def _by_definition(x: Tensor, sign: int) -> Tensor:
    n = x.shape[-2]
    roots = _roots_of_unity(n, sign)
    matrix = compute([n, 2, n, 2], lambda j, c, k, part: _rotation(roots, j * k % n, c, part))
    return compute(
        x.shape,
        lambda *at: sym.reduce(
            "add", [n, 2], lambda j, c: x[*at[:-2], j, c] * matrix[j, c, *at[-2:]]
        ),
    )


def _by_factors(x: Tensor, sign: int, rows: Dim, columns: Dim) -> Tensor:
    """A step of Cooley and Tukey: see the samples as a matrix, and transform along each axis."""
    *outer, n, _ = x.shape
    roots = _roots_of_unity(n, sign)
    grid = compute(
        [*outer, columns, rows, 2], lambda *at: x[*at[:-3], at[-2] * columns + at[-3], at[-1]]
    )
    first = _transform(grid, sign)

    def twiddled(*at: Expr) -> Expr:
        *others, row, column, part = at
        return _rotated(first, [*others, column, row], roots, row * column, part)

    second = _transform(compute([*outer, rows, columns, 2], twiddled), sign)
    return compute(x.shape, lambda *at: second[*at[:-2], at[-2] % rows, at[-2] // rows, at[-1]])


def _transform(x: Tensor, sign: int) -> Tensor:
    """Of a complex signal, with no scaling."""
    n = x.shape[-2]
    if not isinstance(n, int) or not _is_smooth(n):
        return fast_transform(x, sign)
    rows = max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
    if n <= _LONGEST_MATRIX or rows == 1:
        return _by_definition(x, sign)
    return _by_factors(x, sign, rows, n // rows)


def _is_smooth(n: int) -> bool:
    """Whether a few products with small matrices make the transform."""
    if n > _LONGEST_BY_MATRICES:
        return False
    for factor in range(2, _LARGEST_PRIME + 1):
        while n % factor == 0:
            n //= factor
    return n == 1


def _length(value: Number, what: str) -> Dim:
    length = bind(scalar(value))
    require(sym.as_index(length) > 0, f"the {what} must be positive", length)
    return length


def _require_signal(x: Tensor) -> None:
    require(x.rank >= 2, "a signal needs an axis of samples, and a last one of parts", x)
    parts = x.shape[-1]
    require(sym.equal(parts, 1) | sym.equal(parts, 2), "the last dimension must be 1 or 2", x)


def _spectrum(x: Tensor, n: Dim, *, inverse: bool, onesided: bool) -> Tensor:
    """The transform of `x` cut or padded to `n` samples, in double precision."""
    *outer, given, parts = x.shape
    is_half = inverse and onesided

    def sample(*at: Expr) -> Expr:
        *others, j, part = at
        source = sym.minimum(j, n - j) if is_half else j
        value = sym.branch((source < given) & (part < parts), x[*others, source, part], 0)
        value = sym.cast(value, float64)
        return sym.select((source < j) & (part > 0), -value, value)  # a mirror image is conjugate

    y = _transform(compute([*outer, n, 2], sample), 1 if inverse else -1)
    shape = [*outer, n // 2 + 1 if onesided and not inverse else n, 1 if is_half else 2]
    return compute(shape, lambda *at: y[at] / sym.cast(n if inverse else 1, float64))


@onnx_op("DFT", since=20)
def dft(
    x: Tensor,
    dft_length: Number | None = None,
    axis: Number | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    _require_signal(x)

    def along(axes: list[int]) -> Tensor:
        (chosen,), last = axes, x.rank - 1
        require(chosen != last, "the last axis holds the parts of a number, not samples", x)
        given = x.shape[chosen]
        default = 2 * (given - 1) if inverse and onesided else given
        n = _length(default if dft_length is None else dft_length, "length of the transform")
        swap = [{chosen: last - 1, last - 1: chosen}.get(i, i) for i in range(x.rank)]
        y = _spectrum(transpose(x, perm=swap), n, inverse=inverse, onesided=onesided)
        return converted(transpose(y, perm=swap), x.dtype)

    return with_axes([scalar(-2 if axis is None else axis)], x.rank, along)


@onnx_op("DFT", since=17)
def _dft_with_axis_attribute(
    x: Tensor,
    dft_length: Number | None = None,
    *,
    axis: int = 1,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


@onnx_op("STFT", since=17)
def stft(
    x: Tensor,
    frame_step: Number,
    window: Tensor | None = None,
    frame_length: Number | None = None,
    *,
    onesided: bool = True,
) -> Tensor:
    """Open in the spec: a signal of rank 2 is a batch of real signals."""
    if x.rank == 2:
        x = unsqueeze(x, [2])
    require(x.rank == 3, "expected a signal of shape [batch, samples, parts]", x)
    _require_signal(x)
    require(window is None or window.rank == 1, "the window must be a vector")
    batch, samples, parts = x.shape
    default = samples if window is None else window.shape[0]
    n = _length(default if frame_length is None else frame_length, "frame length")
    if window is not None:
        n = same(window.shape[0], n, "the window's length is not the frame length", window, n)
    step = _length(frame_step, "frame step")
    require(sym.as_index(n) <= samples, "a frame is longer than the signal", x, n)

    def sample(b: Expr, frame: Expr, j: Expr, part: Expr) -> Expr:
        value = sym.cast(x[b, frame * step + j, part], float64)
        return value if window is None else value * sym.cast(window[j], float64)

    frames = compute([batch, (samples - n) // step + 1, n, parts], sample)
    return converted(_spectrum(frames, n, inverse=False, onesided=onesided), x.dtype)
