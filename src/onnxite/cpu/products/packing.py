"""Turning a contraction into a `Contract`: its right operand is stored in the order it is read."""

from __future__ import annotations

import functools
from dataclasses import replace

from onnxite.cpu.products.block_packing import pack_blocks
from onnxite.cpu.products.finding import Contraction, Run, points, unguarded
from onnxite.dtypes import DType, float32, int16, int32, uint8
from onnxite.graph import Tensor, nodes
from onnxite.graph.evaluator import evaluate_compute
from onnxite.graph.limits import Allowance
from onnxite.graph.primitives import define, is_constant
from onnxite.graph.tensor import stored
from onnxite.symbolic import (
    Expr,
    Var,
    axis,
    bitcast,
    branch,
    cast,
    ceil_div,
    extent_of,
    is_op,
    product,
    ravel,
    substitute,
    substituter,
    unravel,
)
from onnxite.target import Target

_MOST_VECTORS = 5


def _panel_columns(columns: int, dtype: DType, target: Target) -> int:
    """The tile width that takes the fewest cycles for each row and step."""
    lanes = target.lanes(dtype)

    def cycles(vectors: int, rows: int) -> float:
        # Two multiply-adds and two loads a cycle; a multiply-add takes four. Loads cost a little
        # even when they are not the limit, and those of weights, from further away, cost more.
        loads = rows + vectors
        return (max(rows * vectors, loads, 8) + (loads + 0.75 * vectors) / 8) / 2 / rows

    def cost(width: int) -> float:
        full, rest = divmod(-(-columns // lanes), width)
        rows = target.tile_rows(width)
        return full * cycles(width, rows) + (cycles(rest, rows) if rest else 0)

    widths = [w for w in range(1, _MOST_VECTORS + 1) if target.tile_rows(w) >= 3]
    if dtype is int32 and target.dot_operand is int16:  # each product takes a register on its way
        widths = [w for w in widths if (target.tile_rows(w) + 1) * w + 2 <= target.vector_registers]
    return lanes * min(widths, key=cost)


def _packing(
    found: Contraction, right: Expr, column: Var, summed: list[Var], panel: int
) -> nodes.Compute:
    *taps, run = summed
    batch, group = found.batch, found.group

    def element(*at: Expr) -> Expr:
        position = at[len(batch)] * panel + at[-1]
        values = (*at[: len(batch)], position, *at[len(batch) + 1 : -2])
        place = dict(zip((*batch, column, *taps), values, strict=True))
        steps = [substitute(right, place | {run: at[-2] * group + i}) for i in range(group)]
        return branch(position < extent_of(column), _joined(steps), 0)

    shape = [*map(extent_of, batch), ceil_div(extent_of(column), panel), *map(extent_of, taps)]
    return define([*shape, extent_of(run) // group, panel], element)


def _joined(steps: list[Expr]) -> Expr:
    """Bytes as one integer, the first lowest."""
    if len(steps) == 1:
        return steps[0]
    dtype = int16 if len(steps) == 2 else int32
    parts = [cast(bitcast(step, uint8), dtype) << 8 * i for i, step in enumerate(steps)]
    return functools.reduce(Expr.__or__, parts)


class Packer:
    def __init__(self, target: Target, allowance: Allowance) -> None:
        self._target, self._allowance = target, allowance
        self._packed: dict[object, tuple[Tensor, nodes.Blocks | None]] = {}

    def contract(self, node: nodes.Compute, found: Contraction, run: Run) -> list[nodes.Node]:
        """The `Contract`, after the node that packs its right operand unless that is constant."""
        sizes = [extent_of(v) for v in found.columns]
        column = axis("n", product(sizes))
        panel = _panel_columns(points(found.columns), found.total.dtype, self._target)
        flat = substituter(dict(zip(found.columns, unravel(column, sizes), strict=True)))
        summed = [*[v for v in found.summed if v not in run.axes], *run.axes]
        right = flat(found.right)
        if is_op(right, "cast") and right.dtype is float32 is right.args[0].dtype.wide:
            right = right.args[0]  # half-precision weights stay so; tiles widen them as they go

        before: list[nodes.Node] = []
        pack = _packing(found, right, column, summed, panel)
        key = (pack.body, pack.output.shape)
        if key not in self._packed and is_constant(pack) and self._allowance.spend(pack):
            in_blocks = pack_blocks(right, found.batch, column, summed, panel)
            self._packed[key] = in_blocks or (stored(evaluate_compute(pack, {})), None)
        if key in self._packed:
            packed, blocks = self._packed[key]
        else:
            packed, blocks = pack.output, None
            before.append(replace(pack, origins=node.origins))
        left, guard = unguarded(found.left)
        contract = nodes.Contract(
            outputs=node.outputs,
            origins=node.origins,
            batch=found.batch,
            rows=found.rows,
            column=column,
            taps=tuple(summed[:-1]),
            run=summed[-1],
            left=left,
            guard=guard,
            operands=(packed,),
            matrix=ravel(found.batch, [*map(extent_of, found.batch)]),
            panel=panel,
            total=found.total,
            epilogue=flat(found.epilogue),
            at=tuple(map(flat, found.at)),
            blocks=blocks,
        )
        return [*before, contract]
