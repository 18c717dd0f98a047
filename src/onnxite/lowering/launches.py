"""The entry's calls of kernels. Each is compiled once, however many nodes it serves."""

from __future__ import annotations

from typing import Any

from onnxite.graph import Tensor, nodes
from onnxite.graph.primitives import axes_of
from onnxite.loops import Builder, Function
from onnxite.lowering.kernel import Kernel, KernelCode, KernelWriter, Site
from onnxite.lowering.operands import Operands
from onnxite.lowering.storage import Storage
from onnxite.runtime.abi import Status
from onnxite.runtime.program import KernelInfo
from onnxite.symbolic import Dim, Expr, Var, as_index, equal, substituter


class Launches:
    def __init__(
        self, b: Builder, context: Expr, storage: Storage, back_end: KernelWriter[Any]
    ) -> None:
        self._b, self._context, self._storage, self._back_end = b, context, storage, back_end
        self.functions: dict[str, Function] = {}
        self.kernels: list[KernelInfo] = []  # one for each call
        self.flops: list[Dim] = []
        self._compiled: dict[str, tuple[KernelCode, list[Var]]] = {}  # with the variables it names

    def launch(self, node: nodes.Node, reported: nodes.Node | None = None) -> None:
        """A profile names the `reported` node, which is by default the node itself."""
        b, target = self._b, self._back_end.target
        operands, reported = Operands(self._storage.views, target), reported or node
        formula = self._back_end.formula_of(node, operands)
        kernel = Kernel(formula, tuple(operands.buffers.values()), target)
        code, variables = self._compiled.get(kernel.name) or self._compile(kernel, operands)
        here = substituter(dict(zip(variables, kernel.canonical.variables, strict=True)))
        addresses = [*map(self._storage.address, operands.buffers)]
        symbols = map(here, code.launcher.params[2 + len(addresses) :])
        status = b.call(kernel.name, self._context, len(self.kernels), *addresses, *symbols)
        if code.can_fail:
            b.return_if(~equal(status, Status.OK), status)
        self.flops.append(here(as_index(code.flops)))
        result = ", ".join(x.type for x in reported.outputs)
        self.kernels.append(KernelInfo(kernel.name, code.note, reported.origins, result))

    def copy(self, source: Tensor, into: Tensor, reported: nodes.Node) -> None:
        if 0 not in source.shape:
            axes = axes_of(source.shape)
            self.launch(nodes.Compute(outputs=(into,), axes=axes, body=source[axes]), reported)

    def _compile(self, kernel: Kernel[Any], operands: Operands) -> tuple[KernelCode, list[Var]]:
        traffic = sum(x.size * x.dtype.itemsize for x in operands.buffers)
        code = self._back_end.code_of(kernel, Site(self._storage.slots.scratch, traffic))
        self.functions |= {n: make() for n, make in code.shared.items() if n not in self.functions}
        self.functions |= {function.name: function for function in (*code.own, code.launcher)}
        self._compiled[kernel.name] = code, kernel.canonical.variables
        return self._compiled[kernel.name]
