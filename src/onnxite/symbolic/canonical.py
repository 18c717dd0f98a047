"""Values that hold expressions, as bytes that are the same in every process."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Any

from onnxite.symbolic.expr import Const, Expr, Op, Var

_PLAIN = frozenset((str, int, bool, type(None)))


@cache
def _fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name != "serial"]


class Canonical:
    """Spells expressions, dataclasses, collections and plain values. A subclass may add others.

    What has an identity, such as a variable or a buffer, is numbered as it is met. So two values
    have one form if they differ only in which variables of a name they hold: `variables` pairs
    those off.
    """

    def __init__(self, value: Any) -> None:
        self._numbers: dict[int, str] = {}  # by serial
        self._lines: list[str] = []
        self.parts: list[Any] = []  # all that it numbered
        self.variables: list[Var] = []  # but for the standard ones
        root = self.spell(value)
        # Their ages decide the order of terms, and so of instructions.
        ages = sorted(range(len(self.variables)), key=lambda i: self.variables[i].serial)
        self.bytes = "\n".join([*self._lines, root, str(ages)]).encode(errors="surrogatepass")

    def spell(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if isinstance(value, Expr):
            return self._numbers.get(value.serial) or self._expression(value)
        if isinstance(value, (tuple, list)):
            return f"({','.join(map(self.spell, value))})"
        if isinstance(value, (str, int)):
            return repr(value)
        if isinstance(value, Mapping):
            return self.spell(list(value.items()))
        if isinstance(value, frozenset):
            return self.spell(sorted(value))
        if hasattr(value, "serial"):
            return self._numbers.get(value.serial) or self._numbered(value, self.contents(value))
        return self.contents(value)

    def contents(self, value: Any) -> str:
        """Of anything but an expression or a collection."""
        if not dataclasses.is_dataclass(value):
            return repr(value)
        parts = [getattr(value, name) for name in _fields(value.__class__)]
        return type(value).__name__ + self.spell(parts)

    def traits(self, node: Expr) -> str:
        traits = node.traits()
        return repr(traits) if type(node) in (Op, Const) else self.spell(traits)

    def _numbered(self, value: Any, text: str) -> str:
        number = self._numbers[value.serial] = f"${len(self._lines)}"
        self._lines.append(text)
        self.parts.append(value)
        return number

    def _expression(self, root: Expr) -> str:
        """Operands first, with no recursion on them: a formula may be deep."""
        stack, numbers = [root], self._numbers
        while stack:
            node = stack[-1]
            if waiting := [arg for arg in node.args if arg.serial not in numbers]:
                stack += reversed(waiting)
            elif stack.pop().serial not in numbers:
                if isinstance(node, Var) and not node.standard:
                    self.variables.append(node)
                operands = "".join([numbers[arg.serial] for arg in node.args])
                text = f"{type(node).__name__} {node.dtype.name}{self.traits(node)}{operands}"
                self._numbered(node, text)
        return numbers[root.serial]
