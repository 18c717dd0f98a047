"""What the CPU's passes and schedules know of their target."""

from __future__ import annotations

from onnxite.cpu.costs import costs_of
from onnxite.cpu.microkernels import MICROKERNELS, Format, Microkernel
from onnxite.dtypes import DType, float32
from onnxite.loops import Builder
from onnxite.lowering.emitter import Emitter
from onnxite.target import Target


class Cpu:
    def __init__(self, target: Target) -> None:
        self.target, self.costs = target, costs_of(target)
        self.microkernels: dict[Format, Microkernel] = {}
        for name, kernels in MICROKERNELS.items():
            for kernel in kernels:
                # LLVM cannot split an instruction that is too wide, so the widths must agree.
                fits = kernel.vector_bytes in (0, target.vector_bytes)
                if fits and target.features.issuperset(kernel.needs):
                    self.microkernels.setdefault(name, kernel)

    def lanes(self, dtype: DType = float32) -> int:
        return self.target.lanes(dtype)

    def keeps_totals_in_memory(self, kernel: Microkernel) -> bool:
        """Whether a tile's registers are for the integer sums of one step."""
        return bool(kernel.rounded) or kernel.words > self.costs.products.most_held_words

    def tile_rows(self, kernel: Microkernel, panel: int) -> int:
        """The most rows in a tile, with its sums and one step's operands in registers."""
        target, vectors = self.target, panel // self.lanes(kernel.total)
        weights, spare, together = vectors, 1 if target.has_fma else 2, 1
        if self.keeps_totals_in_memory(kernel):
            # A product on its way to its sum, and the mask that picks narrow codes.
            spare = 1 + (not kernel.adds) + (kernel.scales is not None and kernel.scales.bits < 8)
        elif kernel.widening:  # each left word and its product, and the ones that widen their sum
            weights, spare = vectors * kernel.words, 2 * kernel.words + 1
        elif kernel.takes_squares:
            weights, together = vectors * kernel.words, kernel.words
        rows = min((target.vector_registers - weights - spare) // vectors, target.address_registers)
        return max(rows // together, 1) * together

    def emitter(self, b: Builder, dtype: DType = float32) -> Emitter:
        return Emitter(b, self.lanes(dtype), self.costs)
