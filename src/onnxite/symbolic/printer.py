"""Expressions as text whose length is linear in their size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from onnxite.symbolic.expr import Dim, Expr
from onnxite.symbolic.polynomial import Poly
from onnxite.symbolic.rewrite import walk

_WORTH_A_NAME = 40  # characters


def _bare(text: str) -> str:
    """Without the parentheses that enclose all of it."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text


def show(root: Dim, spell: Callable[[Expr, list[str]], str | None] | None = None) -> str:
    """Long parts that occur twice are named in a `where` clause. `spell` may word any node."""
    if not isinstance(root, Expr):
        return str(root)
    uses = Counter(arg for node in walk(root) for arg in node.args)
    texts: dict[Expr, str] = {}
    named: list[str] = []

    def visit(node: Expr) -> str:
        if node not in texts:
            args = [visit(arg) for arg in node.args]
            if node.reads and not isinstance(node, Poly) and not hasattr(node, "kind"):
                args = [_bare(arg) for arg in args]  # brackets and commas already set them apart
            text = (spell and spell(node, args)) or node.describe(args)
            if uses[node] > 1 and len(text) > _WORTH_A_NAME:
                named.append(f"${len(named)} = {_bare(text)}")
                text = f"${len(named) - 1}"
            texts[node] = text
        return texts[node]

    text = _bare(visit(root))
    return f"{text} where {'; '.join(named)}" if named else text
