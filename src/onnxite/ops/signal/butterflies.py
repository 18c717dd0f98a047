"""The Fourier transform of any length in n log n steps, the length perhaps unknown until the run.

Signals here are [signal, part, sample] in float64, the parts being real and imaginary.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from onnxite import symbolic as sym
from onnxite.dtypes import float64, int64, uint64
from onnxite.graph import Tensor, bind, compute, concat, cond, loop
from onnxite.ops.movement.reshaping import view
from onnxite.symbolic import Dim, Expr, as_index

_Complex = tuple[Expr, Expr]
_FINE_ROOTS = 256


def _times(a: _Complex, b: _Complex) -> _Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _signals(count: Dim, length: Dim, sample: Callable[[Expr, Expr], _Complex]) -> Tensor:
    return compute([count, 2, length], lambda s, part, i: sym.pick(part, sample(s, i)))


def _at(x: Tensor, signal: Dim, i: Dim) -> _Complex:
    return x[signal, 0, i], x[signal, 1, i]


def _roots(n: Dim, sign: int, count: Dim, power: Callable[[Expr], Expr]) -> Tensor:
    """Powers below n of an n-th root of unity, each the product of two from short tables."""

    def table(length: Dim, step: int) -> Tensor:
        def root(_: Expr, k: Expr) -> _Complex:
            angle = sym.cast(k * step, float64) / sym.cast(n, float64) * (sign * math.tau)
            return sym.apply("cos", angle), sym.apply("sin", angle)

        return _signals(1, length, root)

    coarse, fine = table(sym.ceil_div(n, _FINE_ROOTS), _FINE_ROOTS), table(_FINE_ROOTS, 1)
    powers = compute([count], power)

    def root(_: Expr, i: Expr) -> _Complex:
        k = as_index(powers[i])
        return _times(_at(coarse, 0, k // _FINE_ROOTS), _at(fine, 0, k % _FINE_ROOTS))

    return _signals(1, count, root)


def _reversed_bits(i: Expr, bits: Dim) -> Expr:
    word = sym.cast(i, uint64)
    for width in (1, 2, 4, 8, 16, 32):
        mask = (2**64 - 1) // (2**width + 1)
        word = (word & mask) << width | (word >> width) & mask
    return as_index(sym.cast(word >> sym.cast(64 - bits, uint64), int64))


def _power_of_two(x: Tensor, bits: Dim, roots: Tensor) -> Tensor:
    """Pease's form, in which each round reads and writes in the same order."""
    count, _, n = x.shape
    half = roots.shape[2]

    def butterflies(number: Expr, states: list[Tensor]) -> tuple[bool, list[Tensor], list[Tensor]]:
        (y,) = states

        def pair(s: Expr, part: Expr, j: Expr, which: Expr) -> Expr:
            own, other = (y[s, p, j] - y[s, p, j + half] for p in (part, 1 - part))
            cos, sin = _at(roots, 0, as_index(sym.cast(j, int64) >> number << number))
            turned = own * cos + other * sin * sym.cast(2 * part - 1, float64)
            return sym.pick(which, [y[s, part, j] + y[s, part, j + half], turned])

        return True, [view(compute([count, 2, half, 2], pair), x.shape)], []

    (scrambled,), _ = loop(butterflies, [x], limit=bits)
    places = compute([n], lambda i: _reversed_bits(i, bits))
    return compute(x.shape, lambda s, part, i: scrambled[s, part, places[i]])


def _by_chirps(x: Tensor, sign: int, bits: Dim, roots: Tensor) -> Tensor:
    """Bluestein's method: as a convolution, which transforms of a longer length take."""
    (count, _, n), size = x.shape, 2 * roots.shape[2]
    chirp, zero = _roots(2 * n, sign, n, lambda k: k * k % (2 * n)), sym.const(0, float64)

    def within(k: Expr, value: _Complex) -> _Complex:
        return sym.branch(k < n, value[0], zero), sym.branch(k < n, value[1], zero)

    def conjugate(value: _Complex) -> _Complex:
        return value[0], -value[1]

    def tap(_: Expr, i: Expr) -> _Complex:
        k = sym.minimum(i, size - i)
        return within(k, conjugate(_at(chirp, 0, k)))

    padded = _signals(count, size, lambda s, i: within(i, _times(_at(x, s, i), _at(chirp, 0, i))))
    both = _power_of_two(concat([padded, _signals(1, size, tap)], 0), bits, roots)
    # Between two conjugations, the same transform is its own inverse.
    spectra = _signals(
        count, size, lambda s, i: conjugate(_times(_at(both, s, i), _at(both, count, i)))
    )
    sums = _power_of_two(spectra, bits, roots)
    y = _signals(count, n, lambda s, k: _times(conjugate(_at(sums, s, k)), _at(chirp, 0, k)))
    return y * compute((), lambda: 1 / sym.cast(size, float64))


def _bits_for(n: Dim) -> Dim:
    """The least number above 0 whose power of two reaches n."""
    powers = range(1, sym.MAX_SIZE.bit_length() + 1)
    if isinstance(n, int):
        return next(bits for bits in powers if 2**bits >= n)
    falls_short = lambda k: sym.cast(sym.const(2, int64) << k < n, int64)
    return bind(1 + sym.reduce("add", [len(powers)], falls_short), likely=8)


def fast_transform(x: Tensor, sign: int) -> Tensor:
    """Of [..., sample, part], with no scaling."""
    n, count = x.shape[-2], sym.product(x.shape[:-2])
    flat = view(x, [count, n, 2])
    signals = compute([count, 2, n], lambda s, part, i: flat[s, i, part])
    is_power = (sym.as_expr(n) > 1) & sym.equal(sym.cast(n, int64) & sym.cast(n - 1, int64), 0)
    bits = _bits_for(sym.as_dim(sym.select(is_power, n, 2 * n - 1)))
    half = bind(sym.const(1, int64) << bits - 1)
    roots = _roots(2 * half, sign, half, lambda k: k)

    def directly() -> list[Tensor]:
        y = _power_of_two(compute([count, 2, 2 * half], lambda *at: signals[at]), bits, roots)
        return [compute(signals.shape, lambda *at: y[at])]

    (y,) = cond(is_power, directly, lambda: [_by_chirps(signals, sign, bits, roots)])
    return view(compute([count, n, 2], lambda s, i, part: y[s, part, i]), x.shape)
