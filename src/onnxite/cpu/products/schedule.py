"""The schedule of a product."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.nests import are_adjacent, merge_adjacent
from onnxite.cpu.products.blocking import Blocking
from onnxite.cpu.products.formula import FlatProduct
from onnxite.cpu.products.matrix_blocking import MatrixBlocking, suits_matrices
from onnxite.cpu.schedule import Schedule
from onnxite.loops import Load
from onnxite.symbolic import (
    FALSE,
    TRUE,
    Dim,
    as_index,
    axis,
    extent_of,
    substitute,
)


def _with_longest_run(p: FlatProduct) -> FlatProduct:
    while p.taps and p.guard is TRUE and are_adjacent(p.taps[-1], p.run, [p.left]):
        run = axis("run", extent_of(p.taps[-1]) * extent_of(p.run))
        left = substitute(p.left, {p.taps[-1]: as_index(0), p.run: run})
        assert isinstance(left, Load)
        p = replace(p, taps=p.taps[:-1], run=run, left=left)
    return p


def _with_fewest_row_axes(p: FlatProduct) -> FlatProduct:
    rows, (left, guard, epilogue, destination) = merge_adjacent(
        p.rows, [p.left, p.guard, p.epilogue, p.destination]
    )
    assert isinstance(left, Load) and isinstance(destination, Load)
    return replace(
        p, rows=tuple(rows), left=left, guard=guard, epilogue=epilogue, destination=destination
    )


@dataclass(frozen=True)
class ProductFormula:
    product: FlatProduct

    def schedule(self, cpu: Cpu, threads: Dim) -> Schedule:
        p = _with_fewest_row_axes(_with_longest_run(self.product))
        blocking = Blocking if suits_matrices(p, cpu) is FALSE else MatrixBlocking
        return blocking(p, cpu, threads).schedule()
