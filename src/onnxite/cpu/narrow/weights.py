"""Float weights as codes in blocks. Arrays are [block, position, column]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxite.cpu.microkernels import LONGEST_WEIGHTS, Blocks
from onnxite.cpu.products.block_packing import joined_codes
from onnxite.dtypes import Array, bfloat16, float16

_AT_ONCE = 1 << 16  # weights, which stay in cache through the search
_TINY = np.finfo(np.float32).tiny
# Where a block's extreme may land, in steps. Past the last code it is clipped, for finer steps.
_EXTREMES = np.array([8.0, 7.2, 7.6, 8.4, 8.9], np.float32)
_LEAST_IMPORTANCE = 2.0**-20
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
    """In four bits, by the codes that lie most nearly along the weights. The scale's sign gives the
    extreme the spare code, and its size is such that sums neither shrink nor grow on the whole.
    """
    least, greatest = weights.min(1, keepdims=True), weights.max(1, keepdims=True)
    extreme = np.where(greatest > -least, greatest, least)
    unit = weights / np.where(np.abs(extreme) < _TINY, np.inf, -extreme)

    def dot(a: Array, b: Array) -> Array:
        return np.asarray(np.einsum("bkn,bkn->bn", a, b))[:, None]

    def in_steps(steps: Array) -> Array:
        return np.asarray(np.clip(np.rint(unit * steps), -8, 7))

    merits = []
    for codes in map(in_steps, _EXTREMES):
        merits.append(dot(codes, unit) ** 2 / np.maximum(dot(codes, codes), 1))
    codes = in_steps(_EXTREMES[np.argmax(merits, 0)])
    scales = dot(unit, unit) / np.maximum(dot(codes, unit), 1) * -extreme
    return codes, scales.astype(bfloat16.numpy).astype(np.float32)  # for `with_short_scales`


def importance(weights: Array) -> Array:
    """How much each position of [..., position, column] matters, every column having an equal say.

    Activations are multiplied by it and weights divided, so that a block of either is rounded by
    what it adds to the sums. Large activations often meet small weights, which would lose bits.
    """
    energy = np.zeros(weights.shape[-2])
    for part in weights.reshape(-1, *weights.shape[-2:]):
        squares = np.square(part, dtype=np.float64)
        energy += (squares / np.maximum(squares.sum(0), np.finfo(np.float64).tiny)).sum(1)
    shares = energy / energy.max() if energy.any() else energy + 1
    return np.maximum(np.sqrt(shares), _LEAST_IMPORTANCE).astype(np.float32)


def in_blocks(
    weights: Array, divisors: Array, size: int, bits: int, *, is_short: bool
) -> tuple[Array, Blocks]:
    """Packed floats, [part, position, column], over the `divisors` of their positions, as packed
    blocks. `is_short` is of the sums that they go into.
    """
    parts, run, columns = weights.shape
    is_bounded = is_short and bits == 8
    blocks = Blocks(size, bits, zero=2 ** (bits - 1 - is_bounded))
    method: Callable[[Array], tuple[Array, Array]] = (
        _searched if bits == 4 else _bounded if is_bounded else _plain
    )
    words = np.empty((parts, -(-run // size), blocks.rows, columns), np.int32)
    each = max(_AT_ONCE // (run * columns), 1)
    for first in range(0, parts, each):
        floats = np.pad(
            weights[first : first + each] / divisors[:, None], [(0, 0), (0, -run % size), (0, 0)]
        )
        codes, scales = method(floats.reshape(-1, size, columns))
        unsigned = (codes + blocks.zero).astype(np.uint8).swapaxes(1, 2)
        rows = words[first : first + each].reshape(-1, blocks.rows, columns)
        rows[:, :1], rows[:, 1:] = (
            scales.view(np.int32),
            joined_codes(unsigned, bits).swapaxes(1, 2),
        )
    return words, blocks


def with_short_scales(words: Array, blocks: Blocks) -> tuple[Array, Blocks]:
    """Packed blocks in pairs that share a row of scales, if 16 bits hold every scale exactly.

    They do wherever the weights had 16 bits, and they save a tenth of what a step reads.
    """
    if blocks.zero is None:
        return words, blocks
    pairs = words.reshape(-1, 2, blocks.rows, words.shape[-1])
    scales = pairs[:, :, 0].view(np.float32)
    for dtype in (bfloat16, float16):
        with np.errstate(over="ignore"):
            short = scales.astype(dtype.numpy, order="C")
        if np.array_equal(short.astype(np.float32), scales):
            head = short.reshape(len(pairs), 1, -1).view(np.int32)
            joined = np.concatenate([head, pairs[:, 0, 1:], pairs[:, 1, 1:]], 1)
            return joined.reshape(*words.shape[:-2], -1, words.shape[-1]), replace(
                blocks, scale=dtype
            )
    return words, blocks


def in_panels(packed: Array, columns: int, width: int) -> Array:
    """[panel, row, column], for matrices of so many `columns`, in panels of another `width`."""
    _, rows, old = packed.shape
    if old == width:
        return packed
    whole = packed.reshape(-1, -(-columns // old), rows, old).swapaxes(1, 2)
    whole = whole.reshape(len(whole), rows, -1)[..., :columns]
    whole = np.pad(whole, [(0, 0), (0, 0), (0, -columns % width)])
    return whole.reshape(len(whole), rows, -1, width).swapaxes(1, 2)
