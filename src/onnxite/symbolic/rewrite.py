"""Walking and rewriting expressions. Shared subexpressions are visited once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from onnxite.symbolic.expr import Binder, Expr, Var, extent_of

K = TypeVar("K", bound=Expr)


def walk(*roots: Expr, into: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each distinct node, parents first; only the operands of nodes that pass `into`."""
    seen: set[int] = set()
    stack = list(reversed(roots))
    while stack:
        node = stack.pop()
        if node.serial not in seen:
            seen.add(node.serial)
            yield node
            if into is None or into(node):
                stack.extend(reversed(node.args))


def find(kind: type[K], *roots: Expr) -> list[K]:
    return [node for node in walk(*roots) if isinstance(node, kind)]


def rewriter(rule: Callable[[Expr], Expr | None]) -> Callable[[Expr], Expr]:
    """A function that rebuilds from the leaves up, replacing a node wherever `rule` gives one."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        result = done.get(node)
        if result is None:
            args = tuple(map(visit, node.args))
            result = node if args == node.args else node.rebuild(args)
            replacement = rule(result)
            result = done[node] = result if replacement is None else replacement
        return result

    return visit


def replace(root: Expr, mapping: Mapping[K, Expr]) -> Expr:
    """Replace whole subexpressions, outermost first."""
    done: dict[Expr, Expr] = dict(mapping.items())

    def visit(node: Expr) -> Expr:
        result = done.get(node)
        if result is None:
            args = tuple(map(visit, node.args))
            result = done[node] = node if args == node.args else node.rebuild(args)
        return result

    return visit(root)


def substituter(mapping: Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
    """A function that replaces free variables, all at once, without capturing any."""
    done: dict[Expr, Expr] = {var: value for var, value in mapping.items() if value is not var}
    changed = frozenset(done)

    def visit(node: Expr) -> Expr:
        if node.free.isdisjoint(changed):
            return node
        result = done.get(node)
        if result is None:
            if isinstance(node, Binder):
                axes = [Var(axis.name, extent=visit(extent_of(axis))) for axis in node.axes]
                inner = {**mapping, **dict(zip(node.axes, axes, strict=True))}
                result = node.rebind(substitute(node.body, inner), axes)
            else:
                result = node.rebuild([visit(arg) for arg in node.args])
            done[node] = result
        return result

    return visit


def substitute(root: Expr, mapping: Mapping[Var, Expr]) -> Expr:
    return substituter(mapping)(root)
