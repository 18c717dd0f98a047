"""Constant weights of a float product stay quantized in memory, as `Blocks` describes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxite.cpu.microkernels import Blocks
from onnxite.dtypes import Array, float32, uint8
from onnxite.graph import Tensor
from onnxite.graph.evaluator import evaluate_compute
from onnxite.graph.primitives import is_constant, tabulate
from onnxite.graph.tensor import stored
from onnxite.passes.quantized_forms import dequantized, with_uniform_zero
from onnxite.symbolic import Const, Expr, Var, as_index, cast, substitute

_BLOCK_SIZES = (256, 128, 64, 32, 16)


def joined_codes(codes: Array, bits: int) -> Array:
    """Along the last axis, lowest bits first."""
    each = 8 // bits
    packed = codes[..., ::each].copy()
    for place in range(1, each):
        packed |= codes[..., place::each] << place * bits
    return packed.view(np.int32)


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
    codes = tabulate(unsigned, [*axes, step])
    if not all(map(is_constant, [codes, *tables])):
        return None
    heads = [evaluate_compute(table, {})[..., None].view(np.int32) for table in tables]
    words = np.concatenate([*heads, joined_codes(evaluate_compute(codes, {}), bits)], -1)
    matrices, columns = words.shape[: len(batch)], words.shape[len(batch)]
    words = words.reshape(*matrices, columns, -1)
    words = np.pad(words, [*[(0, 0)] * len(batch), (0, -columns % panel), (0, 0)])
    panels = words.reshape(*matrices, -1, panel, words.shape[-1]).swapaxes(-1, -2)
    return stored(panels), Blocks(size, bits, shared)
