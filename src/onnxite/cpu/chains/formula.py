"""A `Chain` over flat memory: each stage cut down to a few rows, with a window for its output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxite.cpu.chains.nodes import Chain, Link, place_of
from onnxite.cpu.chains.schedule import ChainFormula, Cut, needed_rows
from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.formula import MapFormula
from onnxite.cpu.products.formula import flattened
from onnxite.cpu.products.nodes import PackedProduct, axes_at
from onnxite.cpu.products.schedule import ProductFormula
from onnxite.cpu.schedule import Formula
from onnxite.loops import Buffer
from onnxite.lowering.operands import Operands, Window
from onnxite.symbolic import (
    Dim,
    Expr,
    Var,
    as_index,
    axis,
    clamp,
    dense_strides,
    estimate,
    maximum,
    product,
    substituter,
    symbol,
)


def _stage(link: Link, pins: Sequence[Var], cut: Cut, operands: Operands) -> Formula:
    """The formula of the rows that one step computes."""
    node, place = link.node, place_of(link.node)
    along, local = place[link.sliding], axis("r", cut.count)
    assert isinstance(along, Var)
    moved = {along: cut.start + local} | axes_at([place[d] for d in link.pinned], pins)

    def keep(axes: Sequence[Expr]) -> tuple[Var, ...]:
        kept = (v for v in axes if isinstance(v, Var) and (v is along or v not in moved))
        return tuple(local if v is along else v for v in kept)

    move = substituter(moved)
    if isinstance(node, PackedProduct):
        part = replace(node.map(move), rows=keep(node.rows), batch=keep(node.batch))
        return ProductFormula(flattened(part, operands))
    destination = operands.element(node.output, [*map(move, place)])
    return MapFormula(keep(place), destination, operands.lower(move(node.body)))


def _row(link: Link, operands: Operands) -> dict[int, Dim]:
    """The dimensions of one row of the stage's output, from the slowest, with their sizes."""
    x, outer = link.node.output, (*link.pinned, link.sliding)
    return {d: x.shape[d] for d in operands.views.order(x) if d not in outer}


def _heights(links: Sequence[Link], step: Dim) -> list[Expr]:
    """The rows of each stage that the last one needs for `step` of its own."""
    result = [as_index(step)]
    for link in reversed(links[:-1]):
        first, stop = needed_rows(link.needed, 0, result[0])
        result.insert(0, stop - first)
    return result


def _step(links: Sequence[Link], operands: Operands, cpu: Cpu) -> Expr:
    """As many rows of the last stage as keep all the windows in cache."""
    row_bytes = [
        product(_row(link, operands).values()) * link.node.output.dtype.itemsize for link in links
    ]
    growth = sum(
        (taller - height) * size
        for height, taller, size in zip(
            _heights(links, 1), _heights(links, 2), row_bytes, strict=True
        )
    )
    size = links[-1].node.output.shape[links[-1].sliding]
    return clamp(cpu.costs.chains.step_bytes // maximum(growth, 1), 1, maximum(size, 1))


def _cut(number: int, link: Link, height: Expr, operands: Operands, *, is_last: bool) -> Cut:
    """From here on, `operands` finds the stage's output in its window."""
    x, row = link.node.output, _row(link, operands)
    size, elements = as_index(x.shape[link.sliding]), as_index(product(row.values()))
    window = None if is_last else Buffer(symbol(f"local{number}", 1), x.dtype, height * elements)
    # A guess of 1 would let the run choose a schedule by this count, which follows the threads.
    origin, count = symbol(f"origin{number}", 1), symbol(f"count{number}", max(estimate(height), 2))
    if window is not None:
        strides = dict(zip(row, dense_strides([*row.values()]), strict=True))
        strides[link.sliding] = elements
        steps = tuple(strides.get(d, 0) for d in range(x.rank))
        operands.windows[x] = Window(window, origin * elements, steps)
    return Cut(size, link.needed, axis(f"start{number}", size), count, origin, elements, window)


def chain_formula(node: Chain, operands: Operands, cpu: Cpu) -> ChainFormula:
    links, last = node.links, node.links[-1]
    pins = tuple(axis(f"pin{i}", node.output.shape[d]) for i, d in enumerate(last.pinned))
    step = _step(links, operands, cpu)
    step_symbol = symbol("step", estimate(step))
    cuts = tuple(
        _cut(i, link, height, operands, is_last=link is last)
        for i, (link, height) in enumerate(zip(links, _heights(links, step_symbol), strict=True))
    )
    stages = tuple(_stage(link, pins, cut, operands) for link, cut in zip(links, cuts, strict=True))
    return ChainFormula(stages, cuts, pins, step_symbol, tuple(_heights(links, step)))
