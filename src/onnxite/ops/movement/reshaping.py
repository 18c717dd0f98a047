"""Operators that measure a tensor or rearrange its elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxite import graph
from onnxite import symbolic as sym
from onnxite.dtypes import Array
from onnxite.graph import Tensor, assume, bind, compute, require
from onnxite.graph.tensor import stored
from onnxite.graph.tracer import current
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import Integers, integers, normalize_axis, vector, with_axes
from onnxite.symbolic import Dim, Expr, as_dim, as_index, product, ravel, static, unravel


@onnx_op("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@onnx_op("Constant")
def _constant(**attribute: Any) -> Tensor:
    require(len(attribute) == 1, "expected exactly one attribute")
    ((name, value),) = attribute.items()
    return graph.constant(
        value, np.float32 if "float" in name else np.int64 if "int" in name else None
    )


@onnx_op("ConstantOfShape", since=9)
def full(shape: Integers, value: Array | None = None) -> Tensor:
    fill = graph.constant(np.float32(0) if value is None else np.reshape(value, ()))
    return compute([bind(dim) for dim in integers(shape)], lambda *_: fill[()])


@onnx_op("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return vector(x.shape[start:end])


@onnx_op("Size")
def size(x: Tensor) -> Tensor:
    """The number of elements, as an int64 scalar."""
    return compute((), lambda: x.size)


def _matching_runs(old: Sequence[Dim], new: Sequence[Dim]) -> list[tuple[slice, slice]]:
    """Split both shapes into the shortest runs of axes that provably hold the same elements."""
    runs, i, j = [], 0, 0
    while i < len(old) and j < len(new):
        ends = ((a, b) for a in range(i + 1, len(old) + 1) for b in range(j + 1, len(new) + 1))
        found = next(((a, b) for a, b in ends if product(old[i:a]) == product(new[j:b])), None)
        if found is None:
            break
        runs.append((slice(i, found[0]), slice(j, found[1])))
        i, j = found
    return [*runs, (slice(i, None), slice(j, None))]


def view(x: Tensor, dims: Sequence[Dim]) -> Tensor:
    """The same elements in another shape, which must have the same size."""
    dims = [as_dim(dim) for dim in dims]
    if x.constant is not None and (known := sym.static(dims)) is not None:
        return stored(x.constant.reshape(known), x.dtype)
    if (original := viewed(x)).shape == tuple(dims):
        return original

    def element(*at: Expr) -> Expr:
        runs = _matching_runs(x.shape, dims)
        return x[[i for old, new in runs for i in unravel(ravel(at[new], dims[new]), x.shape[old])]]

    result = compute(dims, element)
    current().remember(("view", result), original)
    return result


def viewed(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or else itself."""
    original: Tensor | None = current().recall(("view", x))
    return x if original is None else original


def as_vector(x: Tensor, name: str, length: Dim) -> Tensor:
    """An operand of any shape that has this many elements."""
    require(sym.equal(x.size, length), f"{name} has the wrong size", x, "instead of", length)
    return view(x, [length])


def around_axis(x: Tensor, axis: int) -> Tensor:
    """x as [all axes before, the axis, all axes after]."""
    return view(x, [product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])])


@onnx_op("Reshape")
def reshape(x: Tensor, shape: Integers, *, allowzero: bool = False) -> Tensor:
    """A -1 stands for whatever is left; unless `allowzero`, a 0 keeps the input's dimension."""
    wanted = integers(shape)
    about = (x, "to", *wanted)
    dims: list[Expr] = []
    open_: list[Expr] = []
    for i, dim in enumerate(map(as_index, wanted)):
        old = None if allowzero or i >= x.rank else as_index(x.shape[i])
        # A dimension computed from others is almost never meant as a 0 or a -1. One that data
        # decides cannot be assumed so, unless a 0 could only be a mistake.
        is_plain = sym.follows_from_shapes(dim) or (dim.lo >= 0 and -1 not in wanted)
        if dim in x.shape[i : i + 1]:
            open_.append(sym.FALSE)
        elif dim.reads or isinstance(dim, sym.Const) or not is_plain:
            open_.append(sym.equal(dim, -1))
            dim = dim if old is None else as_index(sym.select(sym.equal(dim, 0), old, dim))
        else:
            open_.append(sym.FALSE)
            kept = False if old is None else sym.equal(dim, 0) & (old > 0)
            assume(~((dim < 0) | kept), "a computed dimension is 0 or -1", *about)
        dims.append(dim)
    count = sum(as_index(sym.select(flag, 1, 0)) for flag in open_)
    require(count <= 1, "more than one dimension is -1", *about)
    fixed = [bind(sym.select(flag, 1, dim), *about) for flag, dim in zip(open_, dims, strict=True)]
    if any(dim.reads for dim in dims):  # the product must not wrap around to the right size
        require_countable(fixed, x)
    rest = as_index(x.size) // product(fixed)
    result = [bind(sym.select(flag, rest, dim)) for flag, dim in zip(open_, fixed, strict=True)]
    require(sym.equal(product(result), x.size), "the sizes differ", *about)
    return view(x, result)


@onnx_op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range", x)
    return view(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@onnx_op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    rank = x.rank + len(integers(axes))

    def build(added: list[int]) -> Tensor:
        old = iter(x.shape)
        return view(x, [1 if i in added else next(old) for i in range(rank)])

    return with_axes(axes, rank, build)


@onnx_op("Squeeze")
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    """Open in the spec: the axes may repeat."""
    if axes is not None and (known := static(integers(axes))) is not None:
        axes = sorted({normalize_axis(axis, x.rank) for axis in known})
    if axes is None or not integers(axes):
        axes = [i for i, dim in enumerate(x.shape) if dim == 1]
        for dim in x.shape:
            if isinstance(dim, Expr):
                assume(~sym.equal(dim, 1), "a symbolic dimension is 1, so the rank changes", x)

    def build(dropped: list[int]) -> Tensor:
        for i in dropped:
            require(sym.equal(x.shape[i], 1), f"axis {i} is not of size 1", x)
        kept = [i for i in range(x.rank) if i not in dropped]

        def element(*at: Expr) -> Expr:
            return x[[at[kept.index(i)] if i in kept else 0 for i in range(x.rank)]]

        return compute([x.shape[i] for i in kept], element)

    return with_axes(axes, x.rank, build)


@onnx_op("Transpose")
def transpose(x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    """Axis i of the result is axis `perm[i]` of x. By default the axes are reversed."""
    order = list(reversed(range(x.rank)) if perm is None else perm)
    require(sorted(order) == list(range(x.rank)), f"{order} is no permutation of the axes", x)
    shape = [x.shape[axis] for axis in order]
    return compute(shape, lambda *at: x[[at[order.index(axis)] for axis in range(x.rank)]])


@onnx_op("Expand", since=8)
def expand(x: Tensor, shape: Integers) -> Tensor:
    dims = graph.broadcast_shapes([x.shape, [bind(dim, x) for dim in integers(shape)]], x)
    return compute(dims, lambda *at: graph.broadcast_read(x, dims, at))


@onnx_op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    """Open in the spec: an input of length 0 along the axis may have any other dimensions."""
    require(len(parts) > 0, "expected at least one input")
    return graph.concat(parts, normalize_axis(axis, parts[0].rank))


@onnx_op("Tile", since=6)
def tile(x: Tensor, repeats: Integers) -> Tensor:
    counts = [bind(count, x, likely=2) for count in integers(repeats)]
    require(len(counts) == x.rank, f"repeats has {len(counts)} values", x)
    require_countable([*counts, *x.shape], x)
    shape = [count * size for count, size in zip(counts, x.shape, strict=True)]
    source = lambda i, count, size: i if count == 1 else i % size
    return compute(shape, lambda *at: x[list(map(source, at, counts, x.shape))])


def require_countable(factors: Sequence[Dim], *about: Tensor) -> None:
    """Require that a product of sizes does not overflow."""
    require(sym.rough_product(factors) <= 2.0**62, "the result is too large", *about)


def _require_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    require(x.rank == 4, "expected [batch, channels, height, width]", x)
    require(blocksize > 0, f"blocksize is {blocksize}")
    require(mode in ("DCR", "CRD"), f"mode {mode!r} is unknown")


@onnx_op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require_blocks(x, blocksize, mode)
    (batch, depth, height, width), cells = x.shape, blocksize**2
    require(sym.equal(depth % cells, 0), f"the channels are no multiple of {cells}", x)
    channels = depth // cells

    def element(n: Expr, c: Expr, h: Expr, w: Expr) -> Expr:
        cell = h % blocksize * blocksize + w % blocksize
        source = cell * channels + c if mode == "DCR" else c * cells + cell
        return x[n, source, h // blocksize, w // blocksize]

    return compute((batch, channels, height * blocksize, width * blocksize), element)


@onnx_op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require_blocks(x, blocksize, mode)
    (batch, channels, height, width), cells = x.shape, blocksize**2
    for size in (height, width):
        require(sym.equal(size % blocksize, 0), f"the map is no multiple of {blocksize}", x)

    def element(n: Expr, d: Expr, h: Expr, w: Expr) -> Expr:
        c, cell = (d % channels, d // channels) if mode == "DCR" else (d // cells, d % cells)
        return x[n, c, h * blocksize + cell // blocksize, w * blocksize + cell % blocksize]

    return compute((batch, channels * cells, height // blocksize, width // blocksize), element)
