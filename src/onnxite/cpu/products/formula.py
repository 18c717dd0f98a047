"""A product over flat memory, and how a schedule calls tiles on it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from onnxite.cpu.description import Cpu
from onnxite.cpu.microkernels import Microkernel
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.cpu.products.tile_calls import TileCall
from onnxite.cpu.products.tiles import Tile
from onnxite.cpu.schedule import TaskBuilder
from onnxite.loops import Buffer, Builder, Load
from onnxite.lowering.operands import Operands
from onnxite.lowering.sums import LONGEST_OVER_WEIGHTS, LONGEST_PLAIN_SUM, block_length
from onnxite.runtime.abi import WORD
from onnxite.symbolic import (
    TRUE,
    Const,
    Dim,
    Expr,
    Var,
    as_index,
    ceil_div,
    equal,
    estimate,
    extent_of,
    maximum,
    minimum,
    select,
)


@dataclass(frozen=True, kw_only=True)
class FlatProduct:
    """A `PackedProduct`, with loads for its reads."""

    microkernel: Microkernel
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    column: Var
    taps: tuple[Var, ...]
    run: Var
    left: Load
    guard: Expr
    zeros: Expr  # the address of a run of them, which stands in for padding
    right: Buffer
    remainders: Buffer | None  # of the right operand, which short sums have no room for
    is_constant: bool  # the right operand
    stays_cached: bool  # likewise
    matrix: Expr
    first_step: Expr  # of the right operand, for this matrix
    panel_steps: Expr  # from one panel to the next
    panel: int
    total: Var
    epilogue: Expr
    destination: Load

    @property
    def step_bytes(self) -> int:
        """Of a panel of the right operand."""
        return self.panel * self.right.dtype.itemsize * self.microkernel.rows


def flattened(node: PackedProduct, operands: Operands, *, overshoots: bool = False) -> FlatProduct:
    """A schedule that `overshoots` the left operand needs zeros, even where nothing is padded."""
    left, guard, matrix, start, steps, epilogue, *at = map(operands.lower, node.expressions)
    assert isinstance(left, Load)
    right, zeros = operands.buffer(node.operands[0]), as_index(0)
    if guard is not TRUE or overshoots:
        zeros = operands.zeros(estimate(extent_of(node.run)) * left.dtype.itemsize)
    return FlatProduct(
        microkernel=node.microkernel,
        batch=node.batch,
        rows=node.rows,
        column=node.column,
        taps=node.taps,
        run=node.run,
        left=left,
        guard=guard,
        zeros=zeros,
        right=right,
        remainders=operands.buffer(node.operands[1]) if node.has_remainders else None,
        is_constant=node.operands[0].constant is not None,
        stays_cached=node.stays_cached,
        matrix=matrix,
        first_step=matrix * ceil_div(extent_of(node.column), node.panel) * steps + start,
        panel_steps=steps,
        panel=node.panel,
        total=node.total,
        epilogue=epilogue,
        destination=operands.element(node.output, at),
    )


def extents(axes: tuple[Var, ...]) -> list[Expr]:
    return [extent_of(v) for v in axes]


class RowTiles:
    """`rows` shared evenly among the fewest tiles of at most `height`, so that none is stunted."""

    def __init__(self, b: Builder, rows: Expr, height: int) -> None:
        self._b = b
        self.count = b.let(maximum(ceil_div(rows, height), 1), "tiles")
        self._short, self._longer = b.let(rows // self.count), b.let(rows % self.count)

    def span(self, tile: Expr) -> tuple[Expr, Expr]:
        """The tile's first row, and how many it has."""
        first = self._b.let(tile * self._short + minimum(tile, self._longer), "row")
        extra = as_index(select(tile < self._longer, 1, 0))
        return first, self._b.let(self._short + extra, "tall")


@contextmanager
def _pieces(b: Builder, size: Dim, most: Dim) -> Iterator[tuple[Dim, Dim]]:
    """The start and length of each of the fewest even pieces. There is one, if of nothing."""
    if (as_index(size) <= most) is TRUE:
        yield 0, size
        return
    count = maximum(ceil_div(size, most), 1)
    length = ceil_div(size, count) if isinstance(count, Const) else most
    with b.loop(count, name="piece") as piece:
        yield piece * length, minimum(length, size - piece * length)


@contextmanager
def _in_blocks(b: Builder, p: FlatProduct, call: TileCall, depth: Dim) -> Iterator[TileCall]:
    """The call cut into blocks of steps: a few taps, or a part of one."""
    if not p.total.dtype.is_float or p.microkernel.scales:  # exact, or in blocks already
        yield call
        return
    length = block_length(depth, LONGEST_OVER_WEIGHTS if p.is_constant else LONGEST_PLAIN_SUM)
    taps_each = maximum(length // maximum(call.run, 1), 1)
    with _pieces(b, call.taps, taps_each) as (tap, taps), _pieces(b, call.run, length) as (k, run):
        done = tap * call.run + k
        yield call._replace(
            table=call.table + tap * call.table_stride * WORD,
            taps=taps,
            first=call.first + k,
            run=run,
            weights=call.weights + done * p.step_bytes,
            copy=0 if call.copy == 0 else call.copy + done * p.panel * p.total.dtype.itemsize,
            resume=call.resume + tap + k,
            ahead=call.ahead + done * call.ahead_step,
        )


def call_tile(
    b: TaskBuilder, p: FlatProduct, cpu: Cpu, panel: Expr, call: TileCall, depth: Dim
) -> None:
    """Take the call's steps, out of `depth` in all. The last panel may need a narrower tile."""
    lanes, copies = cpu.lanes(p.total.dtype), call.copy != 0
    columns, full = extent_of(p.column), p.panel // lanes
    panels = as_index(ceil_div(columns, p.panel))
    last = as_index(ceil_div(columns - (panels - 1) * p.panel, lanes))
    narrower = [last.value] if isinstance(last, Const) else range(1, full)
    with _in_blocks(b, p, call, depth) as args, ExitStack() as otherwise:
        for vectors in (v for v in narrower if v < full):
            with b.when(equal(panel, panels - 1) & equal(last, vectors)):
                b.call_routine(Tile(p.microkernel, p.panel, vectors, copies), *args)
            otherwise.enter_context(b.otherwise())
        b.call_routine(Tile(p.microkernel, p.panel, full, copies), *args)
