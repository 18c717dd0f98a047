"""The loop IR as text that reads like Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from onnxite.loops import ir
from onnxite.loops.vector import is_lane
from onnxite.symbolic import TRUE, Expr, Var, show


class Printer:
    """Gives each variable a name of its own."""

    def __init__(self, spell: Callable[[Expr, list[str]], str | None] | None = None) -> None:
        self._names: dict[Var, str] = {}
        self._taken: Counter[str] = Counter()
        self._spell_other = spell

    def name(self, var: Var) -> str:
        if is_lane(var):
            return f"lane{var.lanes}"
        if var not in self._names:
            count = self._taken[var.name]
            self._taken[var.name] += 1
            self._names[var] = f"{var.name}.{count}" if count else var.name
        return self._names[var]

    def _spell(self, node: Expr, args: list[str]) -> str | None:
        if isinstance(node, ir.Load):
            guard = "" if node.mask is TRUE else f" if {args[1]}"
            return f"{self.text(node.buffer.address)}[{args[0]}{guard}]"
        if isinstance(node, Var):
            return self.name(node)
        return self._spell_other(node, args) if self._spell_other else None

    def text(self, expr: Expr) -> str:
        return show(expr, self._spell)

    def lines(self, body: Sequence[ir.Stmt], indent: str = "  ") -> Iterator[str]:
        for stmt in body:
            yield indent + self._head(stmt)
            if isinstance(stmt, (ir.For, ir.Forever, ir.If)):
                yield from self.lines(stmt.body, indent + "  ")
            if isinstance(stmt, ir.If) and stmt.otherwise:
                yield indent + "else:"
                yield from self.lines(stmt.otherwise, indent + "  ")

    def _head(self, stmt: ir.Stmt) -> str:
        parts = [self.text(operand) for operand in ir.operands(stmt)]
        match stmt:
            case ir.Assign():
                return f"{self.name(stmt.var)} = {parts[0]}"
            case ir.Store():
                return f"{parts[0]} = {parts[1]}"
            case ir.Allocate():
                return f"{self.name(stmt.address)} = stack({stmt.size} bytes)"
            case ir.Call():
                callee = stmt.callee if isinstance(stmt.callee, str) else f"({parts.pop(0)})"
                result = "" if stmt.result is None else f"{self.name(stmt.result)} = "
                return f"{result}{callee}({', '.join(parts)})"
            case ir.For():
                return f"for {self.name(stmt.var)} in range({parts[0]}, {parts[1]}):"
            case ir.If():
                return f"if {parts[0]}:"
            case ir.Return():
                return f"return {parts[0]}"
        return "break" if isinstance(stmt, ir.Break) else "while True:"


def format_function(function: ir.Function) -> str:
    printer = Printer()
    head = f"def {function.name}({', '.join(map(printer.name, function.params))}):"
    notes = [f"  # {line}" for line in function.note.splitlines()]
    return "\n".join([head, *notes, *printer.lines(function.body)])


def format_module(module: ir.Module) -> str:
    return "\n\n".join(map(format_function, module.functions)) + "\n"
