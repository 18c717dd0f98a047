"""The graph IR as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from onnxite.graph import nodes
from onnxite.graph.tensor import Read, Tensor
from onnxite.loops.printer import Printer
from onnxite.symbolic import Expr, Var, show


class _GraphPrinter:
    def __init__(self, layouts: Mapping[Tensor, tuple[int, ...]]) -> None:
        self._layouts = layouts
        self._names: dict[Tensor, str] = {}
        self._taken: set[str] = set()

    def name(self, tensor: Tensor) -> str:
        if tensor not in self._names:
            name = tensor.name if tensor.name.isprintable() else ""
            if not name or name in self._taken:
                name = f"{name}%{len(self._names)}"
            self._names[tensor] = name
            self._taken.add(name)
        return self._names[tensor]

    def declared(self, *tensors: Tensor) -> str:
        layouts = self._layouts
        return ", ".join(
            f"{self.name(x)}: {x.type}" + (f" order{layouts[x]}" if x in layouts else "")
            for x in tensors
        )

    def _spell(self, node: Expr, args: list[str]) -> str | None:
        return f"{self.name(node.tensor)}[{', '.join(args)}]" if isinstance(node, Read) else None

    def _text(self, expr: Expr) -> str:
        return show(expr, self._spell)

    def _head(self, node: nodes.Node) -> str:
        operands = ", ".join(map(self.name, node.operands))
        match node:
            case nodes.Compute():
                axes = ", ".join(str(v) if isinstance(v, Var) else "_" for v in node.axes)
                return f"({axes}) -> {self._text(node.body)}"
            case nodes.BackEndNode():
                return node.describe(self._text, operands)
            case nodes.Concat():
                return f"concat({operands}, axis={node.axis})"
            case nodes.Bind():
                return f"{node.symbol} = {self._text(node.value)}"
            case nodes.Draw():
                return f"draw(repeatable={node.repeatable})"
            case nodes.Check():
                reason = node.message.splitlines()[0]
                verb = "assume" if node.kind == "assumption" else "check"
                return f"{verb} {self._text(node.condition)}, {reason!r}"
            case nodes.If():
                return f"if {self._text(node.condition)}:"
            case nodes.Loop():
                states = self.declared(*node.states)
                return f"loop {node.counter} < {show(node.limit)} with {states} = {operands}:"
            case nodes.Handwritten():
                return f"kernel({operands}) for {node.task} < {node.task.extent}:"
        assert isinstance(node, nodes.Host)
        return f"host {node.name}({operands})"

    def region(self, region: nodes.Region, indent: str) -> Iterator[str]:
        for node in region.nodes:
            for tensor in node.inputs():
                if tensor.constant is not None and tensor not in self._names:
                    yield f"{indent}{self.declared(tensor)} = constant"
            outputs = f"{self.declared(*node.outputs)} = " if node.outputs else ""
            yield indent + outputs + self._head(node)
            if isinstance(node, nodes.BackEndNode) and node.stages:
                yield from self.region(nodes.Region(node.stages, node.outputs), indent + "  ")
            if isinstance(node, nodes.Handwritten):
                yield from Printer(self._spell).lines(node.body, indent + "  ")
            for position, inner in enumerate(node.regions):
                if position:
                    yield indent + "else:"
                yield from self.region(inner, indent + "  ")
        yield f"{indent}return {', '.join(map(self.name, region.results))}".rstrip()


def format_graph(
    inputs: Sequence[Tensor], body: nodes.Region, layouts: Mapping[Tensor, tuple[int, ...]]
) -> str:
    printer = _GraphPrinter(layouts)
    return "\n".join([f"graph({printer.declared(*inputs)}):", *printer.region(body, "  ")])
