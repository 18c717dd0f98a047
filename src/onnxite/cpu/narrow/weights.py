"""Float weights as codes in blocks. Arrays are [block, position, column]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from onnxite.cpu.microkernels import LONGEST_WEIGHTS, Blocks
from onnxite.dtypes import Array, DType, bfloat16, float16
from onnxite.graph.deferred import Box, Contents, Deferred, mapped, pieces, unless_small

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
    return codes, scales.astype(bfloat16.numpy).astype(np.float32)  # so that they can be short


def _joined_codes(codes: Array, bits: int) -> Array:
    """Along the last axis, lowest bits first."""
    each = 8 // bits
    packed = codes[..., ::each].copy()
    for place in range(1, each):
        packed |= codes[..., place::each] << place * bits
    return packed.view(np.int32)


def importance(weights: Contents) -> Array:
    """How much each position of [part, position, column] matters, every column having an equal say.

    Activations are multiplied by it and weights divided, so that a block of either is rounded by
    what it adds to the sums. Large activations often meet small weights, which would lose bits.
    """
    energy = np.zeros(weights.shape[-2])
    for part in chain.from_iterable(pieces(weights, 2)):
        squares = np.square(part, dtype=np.float64)
        energy += (squares / np.maximum(squares.sum(0), np.finfo(np.float64).tiny)).sum(1)
    shares = energy / energy.max() if energy.any() else energy + 1
    return np.maximum(np.sqrt(shares), _LEAST_IMPORTANCE).astype(np.float32)


def in_blocks(
    weights: Contents, divisors: Array, size: int, bits: int, *, is_short: bool
) -> tuple[Contents, Blocks]:
    """Packed floats, [part, position, column], over the `divisors` of their positions, as packed
    blocks. `is_short` is of the sums that they go into.
    """
    _, run, columns = weights.shape
    is_bounded = is_short and bits == 8
    blocks = Blocks(size, bits, zero=2 ** (bits - 1 - is_bounded))
    method: Callable[[Array], tuple[Array, Array]] = (
        _searched if bits == 4 else _bounded if is_bounded else _plain
    )
    shape, each = (-(-run // size), blocks.rows, columns), max(_AT_ONCE // (run * columns), 1)

    def rounded(parts: Array) -> Array:
        words = np.empty((len(parts), *shape), np.int32)
        for first in range(0, len(parts), each):
            floats = np.pad(
                parts[first : first + each] / divisors[:, None], [(0, 0), (0, -run % size), (0, 0)]
            )
            codes, scales = method(floats.reshape(-1, size, columns))
            unsigned = (codes + blocks.zero).astype(np.uint8).swapaxes(1, 2)
            rows = words[first : first + each].reshape(-1, blocks.rows, columns)
            rows[:, :1], rows[:, 1:] = (
                scales.view(np.int32),
                _joined_codes(unsigned, bits).swapaxes(1, 2),
            )
        return words

    return mapped(weights, 2, shape, np.int32, rounded), blocks


def _scales(words: Array, blocks: Blocks) -> Array:
    return words.reshape(-1, 2, blocks.rows, words.shape[-1])[:, :, 0].view(np.float32)


def short_type(words: Contents, blocks: Blocks) -> DType | None:
    """A type of 16 bits that holds every scale of packed blocks exactly.

    There is one wherever the weights had 16 bits.
    """
    types = [bfloat16, float16]
    first = (slice(0, 1),) * (len(words.shape) - 2)  # where most that have none show it
    for piece in chain([words[first]], pieces(words, 2)):
        scales = _scales(piece, blocks)
        with np.errstate(over="ignore"):
            types = [
                t for t in types if (scales.astype(t.numpy).astype(np.float32) == scales).all()
            ]
        if not types:
            return None
    return types[0]


def with_short_scales(words: Contents, blocks: Blocks, dtype: DType) -> tuple[Contents, Blocks]:
    """Packed blocks in pairs that share a row of scales: a step then reads a tenth less."""
    rows, columns = words.shape[-2:]

    def paired(panels: Array) -> Array:
        pairs = panels.reshape(-1, 2, blocks.rows, columns)
        short = _scales(pairs, blocks).astype(dtype.numpy, order="C")
        head = short.reshape(len(pairs), 1, -1).view(np.int32)
        return np.concatenate([head, pairs[:, 0, 1:], pairs[:, 1, 1:]], 1)

    shape = rows - rows // (2 * blocks.rows), columns
    return mapped(words, 2, shape, np.int32, paired), replace(blocks, scale=dtype)


def in_panels(packed: Contents, columns: int, width: int) -> Contents:
    """[panel, row, column], for matrices of so many `columns`, in panels of another `width`."""
    _, rows, old = packed.shape
    if old == width:
        return packed
    matrices = packed.reshape((-1, -(-columns // old), rows, old))

    def make(box: Box) -> Array:
        first, stop = box[1].start * width, min(box[1].stop * width, columns)
        part = matrices[box[0], first // old : -(-stop // old)].swapaxes(1, 2)
        part = part.reshape(len(part), rows, -1)[..., first % old :][..., : stop - first]
        part = np.pad(part, [(0, 0), (0, 0), (0, -stop % width)])
        return np.asarray(part.reshape(len(part), rows, -1, width).swapaxes(1, 2))

    shape = matrices.shape[0], -(-columns // width), rows, width
    return unless_small(Deferred(shape, packed.dtype, make, [packed], whole=2))
