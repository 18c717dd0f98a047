"""The CPU's answers to the portable passes and to lowering."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from onnxite.cpu.attention.nodes import Attention
from onnxite.cpu.attention.schedule import AttentionFormula
from onnxite.cpu.chains.formula import chain_formula
from onnxite.cpu.chains.nodes import Chain
from onnxite.cpu.description import Cpu
from onnxite.cpu.maps.formula import MapFormula
from onnxite.cpu.maps.handwritten import HandwrittenFormula
from onnxite.cpu.narrow.nodes import Rounding
from onnxite.cpu.narrow.schedule import RoundingFormula
from onnxite.cpu.products import short_sums
from onnxite.cpu.products.finding import as_product, possible_runs, unguarded
from onnxite.cpu.products.formula import flattened
from onnxite.cpu.products.nodes import PackedProduct
from onnxite.cpu.products.schedule import ProductFormula
from onnxite.cpu.schedule import THREADS, Formula
from onnxite.cpu.tasks import launcher_of, task_of
from onnxite.cpu.winograd.nodes import Winograd
from onnxite.cpu.winograd.schedule import WinogradFormula
from onnxite.dtypes import Array
from onnxite.graph import Tensor, nodes
from onnxite.loops import Function
from onnxite.lowering.kernel import Kernel, KernelCode
from onnxite.lowering.operands import Operands
from onnxite.passes.back_end import FastProduct
from onnxite.passes.sums import points
from onnxite.symbolic import Expr, Var


class CpuBackEnd(Cpu):
    def excess(self, codes: Array, rows: int) -> Array:
        return short_sums.excess(codes, rows, self)

    def fast_product(
        self, axes: Sequence[Expr], body: Expr, derived: Container[Tensor] = ()
    ) -> FastProduct | None:
        product = as_product(axes, body, self, derived)
        if product is None:
            return None
        runs = possible_runs(product)
        few = self.costs.least_fill * self.lanes(product.total.dtype)
        return FastProduct(
            product.batch,
            product.rows,
            product.columns,
            suits_epilogue=points(product.columns, ample=True) > few,  # it runs along the columns
            reads_in_place=bool(runs),
            padding=unguarded(product.left)[1],
            pads_cheaply=bool(runs) and points(runs[0].axes) > few,  # it costs a pointer a tap
        )

    def formula_of(self, node: nodes.Node, operands: Operands) -> Formula:
        match node:
            case Attention():
                return AttentionFormula.of(node, operands)
            case Chain():
                return chain_formula(node, operands, self)
            case Winograd():
                return WinogradFormula.of(node, operands)
            case PackedProduct():
                return ProductFormula(flattened(node, operands))
            case Rounding():
                return RoundingFormula.of(node, operands)
            case nodes.Handwritten():
                return HandwrittenFormula.of(node, operands)
        assert isinstance(node, nodes.Compute), f"no schedule takes a {type(node).__name__}"
        destination = operands.element(node.output, node.axes)
        return MapFormula(node.axes, destination, operands.lower(node.body))

    def code_of(self, kernel: Kernel[Formula], name: str, symbols: Sequence[Var]) -> KernelCode:
        task = task_of(f"{name}_task", kernel.formula.schedule(self, THREADS))
        functions = task.function, launcher_of(kernel, name, symbols, task, self)
        note, flops = task.schedule.note, task.schedule.flops
        density = max((getattr(x, "density", 1) for x in task.routines), default=1)
        return KernelCode(functions, task.routines, note, flops, density)

    def function_of(self, routine: Any) -> Function:
        """Of one of a kernel's `routines`."""
        function: Function = routine.function(self)
        return replace(function, exported=True)
