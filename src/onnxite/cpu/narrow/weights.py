"""Float weights as codes in blocks. Arrays are [block, position, column]."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxite.cpu.microkernels import LONGEST_WEIGHTS, Blocks
from onnxite.cpu.products.block_packing import joined_codes
from onnxite.dtypes import Array

_AT_ONCE = 1 << 16  # weights, which stay in cache through the search
_TINY = np.finfo(np.float32).tiny
# Where a block's extreme may land, in steps. Past the last code it is clipped, for finer steps.
_EXTREMES = (8.0, 6.9, 7.2, 7.5, 7.75, 8.25, 8.5, 8.8, 9.2)
_SHRINKING = np.float32(1.01)


def _in_steps(weights: Array, scales: Array) -> Array:
    return np.rint(weights / np.where(np.abs(scales) < _TINY, np.inf, scales))


def _plain(weights: Array, largest: int = 127) -> tuple[Array, Array]:
    scales = np.abs(weights).max(1, keepdims=True) / largest
    return _in_steps(weights, scales), scales


def _longer_half(codes: Array) -> Array:
    blocks, _, columns = codes.shape
    halves = np.square(codes).reshape(blocks, -1, 2, 2, columns).sum(1).sum(2)
    return np.asarray(np.sqrt(halves.max(1, keepdims=True)))


def _bounded(weights: Array) -> tuple[Array, Array]:
    """In seven bits, so that no pair saturates, and so short that no 16-bit sum overflows."""
    codes, scales = _plain(weights, 63)
    while (excess := _longer_half(codes) / LONGEST_WEIGHTS).max() > 1:
        scales = np.where(excess > 1, scales * excess * _SHRINKING, scales)
        codes = _in_steps(weights, scales)
    return codes, scales


def _searched(weights: Array) -> tuple[Array, Array]:
    """In four bits, by the scale that errs least. Its sign gives the extreme the spare code."""
    least, greatest = weights.min(1, keepdims=True), weights.max(1, keepdims=True)
    extreme = np.where(greatest > -least, greatest, least)
    unit = weights / np.where(np.abs(extreme) < _TINY, np.inf, -extreme)
    best, reach, step = (np.zeros_like(extreme) for _ in range(3))
    for steps in _EXTREMES:
        codes = np.clip(np.rint(unit * steps), -8, 7)
        along, squares = (np.einsum("bkn,bkn->bn", codes, x)[:, None] for x in (unit, codes))
        fitted = along / np.maximum(squares, 1)
        is_better = fitted * along > best
        best = np.where(is_better, fitted * along, best)
        reach, step = np.where(is_better, steps, reach), np.where(is_better, fitted, step)
    return np.clip(np.rint(unit * reach), -8, 7), step * -extreme


def in_blocks(weights: Array, size: int, bits: int, *, is_short: bool) -> tuple[Array, Blocks]:
    """Packed floats, [..., run, column], as packed blocks. `is_short` is of the sums."""
    *outer, run, columns = weights.shape
    is_bounded = is_short and bits == 8
    blocks = Blocks(size, bits, zero=2 ** (bits - 1 - is_bounded))
    method: Callable[[Array], tuple[Array, Array]] = (
        _searched if bits == 4 else _bounded if is_bounded else _plain
    )
    if run % size:
        weights = np.pad(weights, [*[(0, 0)] * len(outer), (0, -run % size), (0, 0)])
    weights = weights.reshape(-1, size, columns)
    words = np.empty((len(weights), blocks.rows, columns), np.int32)
    each = max(_AT_ONCE // (size * columns), 1)
    for part in (slice(first, first + each) for first in range(0, len(weights), each)):
        codes, scales = method(weights[part].astype(np.float32, copy=False))
        unsigned = (codes + blocks.zero).astype(np.uint8).swapaxes(1, 2)
        words[part, :1] = scales.view(np.int32)
        words[part, 1:] = joined_codes(unsigned, bits).swapaxes(1, 2)
    return words.reshape(*outer, -1, columns), blocks
