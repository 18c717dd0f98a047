"""Any `Compute`, over flat memory."""

from __future__ import annotations

from dataclasses import dataclass

from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.nests import normalize
from onnxite.cpu.maps.pointwise import pointwise
from onnxite.cpu.maps.transposing import transposing
from onnxite.cpu.schedule import Schedule
from onnxite.loops import Load
from onnxite.symbolic import Dim, Expr


@dataclass(frozen=True)
class MapFormula:
    axes: tuple[Expr, ...]
    destination: Load
    body: Expr

    def schedule(self, cpu: Cpu, threads: Dim) -> Schedule:
        nest = normalize(self.axes, self.destination, self.body, cpu.costs)
        return transposing(nest, cpu) or pointwise(nest, cpu)
