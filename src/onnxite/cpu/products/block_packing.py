"""Constant weights of a float product stay quantized in memory, as `Blocks` describes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from onnxite.cpu.microkernels import Blocks
from onnxite.dtypes import Array, float32, uint8
from onnxite.graph import Tensor
from onnxite.graph.deferred import Box, Contents, Deferred, sizes_of, unless_small
from onnxite.graph.evaluator import deferred
from onnxite.graph.primitives import is_constant, tabulate
from onnxite.graph.tensor import stored
from onnxite.passes.quantized_forms import dequantized, with_uniform_zero
from onnxite.symbolic import Const, Expr, Var, as_index, cast, substitute

_BLOCK_SIZES = (256, 128, 64, 32, 16)


def pack_blocks(
    right: Expr, batch: Sequence[Var], column: Var, summed: Sequence[Var], panel: int
) -> tuple[Tensor, Blocks] | None:
    """None unless `right` is dequantized, with scales that hold for whole blocks of the run."""
    found, (*taps, run) = dequantized(right), summed
    if found is None or right.dtype is not float32 or not isinstance(run.extent, Const):
        return None
    code, zero, scale = with_uniform_zero(found)
    for size in (size for size in _BLOCK_SIZES if run.extent.value % size == 0):
        block, step = Var("block", extent=run.extent // size), Var("step", extent=as_index(size))
        parts = [substitute(e, {run: block * size + step}) for e in (code, zero, scale)]
        if not any(step in e.free for e in parts[1:]):
            break
    else:
        return None
    code, zero, scale = parts
    bits, least = code.dtype.bits, int(code.dtype.lowest)
    zero -= least  # codes are stored without a sign
    is_code = isinstance(zero, Const) and zero.value in range(2**bits)
    shared = int(zero.value) if isinstance(zero, Const) and is_code else None
    axes = [*batch, column, *taps, block]
    tables = [tabulate(cast(e, float32), axes) for e in [scale, zero][: 1 + (shared is None)]]
    unsigned = cast(cast(code, code.dtype.wide), uint8) - least % 256
    # Taken a byte at a time, codes that the model has in bytes are read with a constant stride.
    each = 8 // bits
    byte = Var("byte", extent=as_index(size // each))
    placed = (substitute(unsigned, {step: byte * each + i}) << i * bits for i in range(each))
    codes = tabulate(functools.reduce(Expr.__or__, placed), [*axes, byte])
    if not all(map(is_constant, [codes, *tables])):
        return None
    words = _in_panels(deferred(codes), [*map(deferred, tables)], len(batch), panel)
    return stored(words), Blocks(size, bits, shared)


def _in_panels(codes: Contents, heads: list[Contents], axis: int, panel: int) -> Contents:
    """[..., panel, row, column], of arrays whose columns lie along `axis`. `codes` are bytes."""
    columns, *blocks, size = codes.shape[axis:]
    rows = math.prod(blocks) * (len(heads) + size // 4)

    def make(box: Box) -> Array:
        at = (*box[:axis], slice(box[axis].start * panel, min(box[axis].stop * panel, columns)))
        parts = [head[at][..., None].view(np.int32) for head in heads]
        words = np.concatenate([*parts, np.ascontiguousarray(codes[at]).view(np.int32)], -1)
        words = words.reshape(*sizes_of(at), rows)
        if missing := -words.shape[axis] % panel:
            words = np.pad(words, [*[(0, 0)] * axis, (0, missing), (0, 0)])
        return words.reshape(*words.shape[:axis], -1, panel, rows).swapaxes(-1, -2)

    shape = (*codes.shape[:axis], -(-columns // panel), rows, panel)
    return unless_small(Deferred(shape, np.int32, make, [codes], whole=2))
