"""Variants of convolution and pooling, and other operators over sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxite import symbolic as sym
from onnxite.dtypes import LOWEST_FLOAT32, float32
from onnxite.graph import Tensor, bind, compute, operate, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import integers, normalize_axis, require_all, require_shape
from onnxite.ops.vision.convolution import conv
from onnxite.ops.vision.transposed_convolution import conv_transpose
from onnxite.ops.vision.windows import sliding_windows
from onnxite.symbolic import Expr, as_index


@onnx_op("ConvTransposeWithDynamicPads", domain=DOMAIN)
def conv_transpose_with_dynamic_pads(
    x: Tensor,
    weights: Tensor,
    pads: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Tensor:
    """Open in the spec: `SAME_UPPER` and `SAME_LOWER` replace the pads, and `VALID` does not."""
    if pads is None or auto_pad.startswith("SAME"):
        return conv_transpose(x, weights, bias, auto_pad=auto_pad, **window)
    rank = x.rank - 2
    require_shape(pads, "Pads", 2 * rank)
    widths = integers(view(pads, [2 * rank]))
    if (known := sym.static(widths)) is not None:
        return conv_transpose(x, weights, bias, pads=known, **window)
    full = conv_transpose(x, weights, bias, **window)
    before, after = [bind(n, pads, likely=1) for n in widths[:rank]], widths[rank:]
    left = [
        n - a - bind(b, pads, likely=1)
        for n, a, b in zip(full.shape[2:], before, after, strict=True)
    ]
    require(sym.all_of(n > 0 for n in left), "nothing of the result is left after its padding", x)
    return compute(
        [*full.shape[:2], *[bind(n) for n in left]],
        lambda n, c, *at: full[n, c, *[i + skip for i, skip in zip(at, before, strict=True)]],
    )


@onnx_op("MaxpoolWithMask", domain=DOMAIN)
def masked_max_pool(
    x: Tensor, mask: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **window: Any
) -> Tensor:
    """Open in the spec: each row of a window ends at the mask's first 0, though an image's first
    pixel is never masked. A window with no number gives the lowest float. Plane `p` of X reads the
    flattened mask from `p * pixels` modulo the mask's number of planes.
    """
    fits = mask.rank == x.rank and sym.all_of(map(sym.equal, x.shape[2:], mask.shape[2:]))
    require(fits & (x.dtype is float32), "expected float32, and a mask of its sides", x, mask)
    windows = sliding_windows(x, kernel_shape, may_overhang=True, **window)
    sides, planes, flat = x.shape[2:], sym.product(mask.shape[:2]), view(mask, [mask.size])
    require((planes > 0) | sym.equal(x.size, 0), "the mask is empty", mask)

    def element(n: Expr, c: Expr, *at: Expr) -> Expr:
        offset = (n * x.shape[1] + c) * sym.product(sides) % sym.maximum(planes, 1)
        starts = [w.source(i, 0) - w.before for w, i in zip(windows, at, strict=True)]

        def is_open(*place: Expr) -> Expr:
            pixel = as_index(sym.ravel(place, sides))
            is_masked = sym.equal(flat[offset + pixel], 0) & ((pixel > 0) | (len(sides) == 1))
            return sym.branch(place[-1] >= 0, ~is_masked, True)

        def term(*taps: Expr) -> Expr:
            place = [start + tap for start, tap in zip(starts, taps, strict=True)]
            is_reached = sym.reduce(
                "min", [taps[-1] + 1], lambda k: is_open(*place[:-1], starts[-1] + k)
            )
            value = x[n, c, *place]
            counted = sym.select(is_reached & (value > LOWEST_FLOAT32), value, LOWEST_FLOAT32)
            return sym.branch(sym.all_of(map(sym.within, place, sides)), counted, LOWEST_FLOAT32)

        return sym.reduce("max", kernel_shape, term)

    return compute([*x.shape[:2], *[w.positions for w in windows]], element)


@onnx_op("UnfoldTensor", domain=DOMAIN)
def unfold(x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    axis = normalize_axis(dim, x.rank)
    require(size >= 0 and step > 0, "size must not be negative, and step must be positive")
    require(x.shape[axis] >= size, f"a slice of {size} does not fit", x)
    shape = [*x.shape[:axis], (x.shape[axis] - size) // step + 1, *x.shape[axis + 1 :], size]
    return compute(shape, lambda *at: x[*at[:axis], at[axis] * step + at[-1], *at[axis + 1 : -1]])


@onnx_op("WordConvEmbedding", domain=DOMAIN)
def word_embedding(
    words: Tensor,
    weights: Tensor,
    bias: Tensor,
    table: Tensor,
    *,
    embedding_size: int = -1,
    conv_window_size: int = -1,
    char_embedding_size: int = -1,
) -> Tensor:
    """The largest tanh of each filter, as it slides over the embeddings of a word's characters.

    Open in the spec: a word is as long as it has positive characters, and at least one window.
    One that does not start with a positive character gives zeros.
    """
    fits = (words.rank, weights.rank, table.rank) == (2, 4, 2)
    require(fits, "expected ranks 2, 4 and 2", words, weights, table)
    (count, longest), (filters, _, window, _), depth = words.shape, weights.shape, table.shape[1]
    stated = (embedding_size, filters), (conv_window_size, window), (char_embedding_size, depth)
    fit = sym.all_of(sym.equal(given, size) for given, size in stated if given != -1)
    require(fit, "the attributes do not fit", weights, table)
    require_shape(weights, "W", filters, 1, window, depth)
    require((window > 0) & (window <= longest), "the window does not fit", words, weights)

    def length(n: Expr) -> Expr:
        total = sym.reduce("add", [longest], lambda i: as_index(sym.select(words[n, i] > 0, 1, 0)))
        return sym.select(words[n, 0] > 0, sym.maximum(as_index(total), window), 0)

    lengths = compute([count], length)
    used = compute(words.shape, lambda n, i: sym.select(i < lengths[n], words[n, i], 0))
    known = lambda character: sym.within(as_index(character), table.shape[0])
    require_all(used, known, "a character is out of range", table)
    embedded = compute([count, 1, longest, depth], lambda n, _, i, k: table[used[n, i], k])
    responses = conv(embedded, weights, bias)

    def strongest(n: Expr, f: Expr) -> Expr:
        term = lambda i: sym.select(i + window <= lengths[n], responses[n, f, i, 0], LOWEST_FLOAT32)
        return sym.select(lengths[n] > 0, sym.reduce("max", responses.shape[2:3], term), 0)

    return operate("tanh", compute([count, filters], strongest))
