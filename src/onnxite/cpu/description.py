"""What the CPU's passes and schedules know of their target."""

from __future__ import annotations

from onnxite.cpu.costs import costs_of
from onnxite.cpu.microkernels import MICROKERNELS, Microkernel
from onnxite.dtypes import DType, float32
from onnxite.loops import Builder
from onnxite.lowering.emitter import Emitter
from onnxite.target import Target


class Cpu:
    def __init__(self, target: Target) -> None:
        self.target, self.costs = target, costs_of(target)
        self.microkernels: dict[tuple[DType, DType], Microkernel] = {}  # by `right` and `total`
        for kernel in MICROKERNELS:
            # LLVM cannot split an instruction that is too wide, so the widths must agree.
            runs = (
                target.features.issuperset(kernel.needs)
                and kernel.vector_bytes == target.vector_bytes
            )
            if runs or not kernel.instruction:
                self.microkernels.setdefault((kernel.right, kernel.total), kernel)

    def lanes(self, dtype: DType = float32) -> int:
        return self.target.lanes(dtype)

    def tile_rows(self, vectors: int) -> int:
        """The most rows in a tile this wide, with its sums and one step's operands in registers."""
        target = self.target
        spare = 1 if target.has_fma else 2
        return min((target.vector_registers - vectors - spare) // vectors, target.address_registers)

    def emitter(self, b: Builder, dtype: DType = float32) -> Emitter:
        return Emitter(b, self.lanes(dtype), self.costs)
