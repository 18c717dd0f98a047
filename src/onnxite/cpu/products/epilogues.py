"""From a tile's sums to the output: whatever was fused after the product, and the stores."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.nests import simplify_address
from onnxite.cpu.products.formula import FlatProduct, extents
from onnxite.loops import Buffer, Builder, Load, lane
from onnxite.lowering.unrolling import size_of
from onnxite.symbolic import (
    TRUE,
    Expr,
    Var,
    as_index,
    ceil_div,
    extent_of,
    is_op,
    product,
    rewriter,
    stride,
    substitute,
    substituter,
    unravel,
    walk,
)


def _is_straight(p: FlatProduct) -> bool:
    """Whether the epilogue has no branch, and touches only adjacent columns."""
    nodes = walk(*map(rewriter(simplify_address), (p.destination, p.epilogue)))
    return not any(
        is_op(x, "branch")
        or (
            isinstance(x, Load) and not x.free.isdisjoint((p.column, p.total)) and not _is_row(x, p)
        )
        for x in nodes
    )


def _is_row(x: Load, p: FlatProduct) -> bool:
    return p.total not in x.free and stride(x.index, p.column) == 1


def finish(
    b: Builder,
    p: FlatProduct,
    panel: Expr,
    cpu: Cpu,
    rows: Callable[[], AbstractContextManager[Buffer]],
) -> None:
    """Apply the epilogue to one panel of some rows, and store them.

    `rows()` loops over the rows: it defines the row axes and gives that row's sums.
    """
    lanes, emitter = cpu.lanes(p.total.dtype), cpu.emitter(b, p.total.dtype)
    columns, vectors = extent_of(p.column), p.panel // lanes

    def store(sums: Buffer, within: Expr, masked: bool) -> None:
        column = panel * p.panel + within
        place = substituter({p.column: column, p.total: sums[within]})
        destination, value = (
            rewriter(simplify_address)(place(e)) for e in (p.destination, p.epilogue)
        )
        assert isinstance(destination, Load)
        with emitter.scope(column < columns if masked else TRUE):
            b.store(destination.buffer, destination.index, emitter.values([value])[0], emitter.tail)

    def each_row(*, whole: bool) -> None:
        with rows() as sums, emitter.scope():
            emitter.hoist([p.epilogue], (p.column, p.total))
            if whole and size_of(p.epilogue) <= cpu.costs.products.largest_unrolled_epilogue:
                width = p.panel if _is_straight(p) else lanes  # a long vector's parts interleave
                for start in range(0, p.panel, width):
                    store(sums, start + lane(width), False)
                return
            vector = Var("v", extent=as_index(vectors))
            with b.over(
                vector, 0, vectors if whole else ceil_div(columns - panel * p.panel, lanes)
            ):
                store(sums, vector * lanes + lane(lanes), not whole and columns % lanes != 0)

    if columns % p.panel == 0 or columns.hi < p.panel:
        each_row(whole=columns % p.panel == 0)
        return
    with b.when((panel + 1) * p.panel <= columns):
        each_row(whole=True)
    with b.otherwise():
        each_row(whole=False)


def _with_flat_rows(p: FlatProduct) -> tuple[Var, list[Expr]]:
    """The destination and the epilogue by a flat row number, which mostly needs no division."""
    flat = Var("m", extent=as_index(product(extents(p.rows))))
    at_row = substituter(dict(zip(p.rows, unravel(flat, extents(p.rows)), strict=True)))
    return flat, [rewriter(simplify_address)(at_row(e)) for e in (p.destination, p.epilogue)]


def finish_tile(
    b: Builder, p: FlatProduct, sums: Buffer, first: Expr, count: Expr, panel: Expr, cpu: Cpu
) -> None:
    flat, (destination, epilogue) = _with_flat_rows(p)
    assert isinstance(destination, Load)

    @contextmanager
    def rows() -> Iterator[Buffer]:
        with b.loop(count, name="r") as row:
            b.define(flat, first + row)
            yield Buffer(sums.address_of(row * p.panel), sums.dtype, as_index(p.panel))

    finish(b, replace(p, destination=destination, epilogue=epilogue), panel, cpu, rows)


def prefetch_epilogue(
    b: Builder, p: FlatProduct, first: Expr, count: Expr, panel: Expr, cpu: Cpu
) -> None:
    """Ask for the epilogue's rows of tensors too large for cache. They come while the tile runs."""
    flat, exprs = _with_flat_rows(p)
    for x in walk(*exprs, into=lambda node: not is_op(node, "branch")):
        if not isinstance(x, Load) or x.buffer.extent is None or x.index.reads:
            continue
        if flat not in x.index.free or not _is_row(x, p):
            continue
        is_large = x.buffer.extent * x.dtype.itemsize > cpu.costs.products.uncached_bytes
        with b.when(is_large), b.loop(count, name="r") as row:
            b.define(flat, first + row)
            start = x.buffer.address_of(substitute(x.index, {p.column: panel * p.panel}))
            for offset in range(0, p.panel * x.dtype.itemsize, cpu.target.cache_line):
                b.call("prefetch", start + offset)
