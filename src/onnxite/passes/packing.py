"""Turning a contraction into a `Contract`: its right operand is stored in the order it is read."""

from __future__ import annotations

from onnxite.dtypes import DType
from onnxite.graph import Tensor, nodes
from onnxite.graph.evaluator import evaluate_compute
from onnxite.graph.primitives import define, is_constant
from onnxite.graph.tensor import stored
from onnxite.passes.contraction import Contraction, Run, points, unguarded
from onnxite.symbolic import (
    Expr,
    axis,
    branch,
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
    return lanes * min(widths, key=cost)


class Packer:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._packed: dict[object, Tensor] = {}

    def contract(self, node: nodes.Compute, found: Contraction, run: Run) -> list[nodes.Node]:
        """The `Contract`, after the node that packs its right operand unless that is constant."""
        sizes = [extent_of(v) for v in found.columns]
        column = axis("n", product(sizes))
        panel = _panel_columns(points(found.columns), found.total.dtype, self._target)
        flat = substituter(dict(zip(found.columns, unravel(column, sizes), strict=True)))
        summed = [*[v for v in found.summed if v not in run.axes], *run.axes]
        right = flat(found.right)
        if is_op(right, "cast") and right.args[0].dtype.wide is right.dtype:
            right = right.args[0]  # half-precision weights stay so; tiles widen them as they go

        def element(*at: Expr) -> Expr:
            position = at[len(found.batch)] * panel + at[-1]
            values = (*at[: len(found.batch)], position, *at[len(found.batch) + 1 : -1])
            value = substitute(
                right, dict(zip((*found.batch, column, *summed), values, strict=True))
            )
            return branch(position < extent_of(column), value, 0)

        shape = [*map(extent_of, found.batch), ceil_div(extent_of(column), panel)]
        pack = define([*shape, *map(extent_of, summed), panel], element)
        before: list[nodes.Node] = []
        if is_constant(pack):
            key = (pack.body, pack.output.shape)
            if key not in self._packed:
                self._packed[key] = stored(evaluate_compute(pack, {}), right.dtype)
            packed = self._packed[key]
        else:
            packed = pack.output
            before.append(
                nodes.Compute(
                    outputs=(packed,), axes=pack.axes, body=pack.body, origins=node.origins
                )
            )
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
            matrix=ravel(found.batch, shape[:-1]),
            panel=panel,
            total=found.total,
            epilogue=flat(found.epilogue),
            at=tuple(map(flat, found.at)),
        )
        return [*before, contract]
