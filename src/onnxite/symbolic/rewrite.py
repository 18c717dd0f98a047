"""Walking and rewriting expressions. Shared subexpressions are visited once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeAlias, TypeVar

from onnxite.symbolic.expr import Binder, Expr, Var

K = TypeVar("K", bound=Expr)
Rule: TypeAlias = Callable[[Expr], Expr | None]
_Done: TypeAlias = dict[int, Expr]  # by serial


def walk(*roots: Expr, into: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each distinct node, parents first; only the operands of nodes that pass `into`."""
    seen: set[int] = set()
    stack = list(roots[::-1])
    while stack:
        node = stack.pop()
        if node.serial not in seen:
            seen.add(node.serial)
            yield node
            if into is None or into(node):
                stack += node.args[::-1]


def find(kind: type[K], *roots: Expr) -> list[K]:
    """In the order of `walk`."""
    found: list[K] = []
    seen: set[int] = set()
    stack, is_anywhere = list(roots[::-1]), not kind.always_reads
    while stack:
        node = stack.pop()
        if (node.reads or is_anywhere) and node.serial not in seen:
            seen.add(node.serial)
            if isinstance(node, kind):
                found.append(node)
            stack += node.args[::-1]
    return found


# These recur through their arguments. A closure that called itself would be cyclic garbage, and
# would hold on to the tensors that it had seen.


def _rewritten(rule: Rule | None, only_reads: bool, done: _Done, node: Expr) -> Expr:
    result = done.get(node.serial)
    if result is None:
        args, is_same = [], True
        for arg in node.args:
            new = _rewritten(rule, only_reads, done, arg) if arg.reads or not only_reads else arg
            args.append(new)
            if new is not arg:
                is_same = False
        result = node if is_same else node.rebuild(tuple(args))
        if rule is not None and (replacement := rule(result)) is not None:
            result = replacement
        done[node.serial] = result
    return result


def rewriter(rule: Rule, *, only_reads: bool = False) -> Callable[[Expr], Expr]:
    """A function that rebuilds from the leaves up, replacing a node wherever `rule` gives one.

    With `only_reads`, it passes over the operands that read nothing.
    """
    return partial(_rewritten, rule, only_reads, {})


def replace(root: Expr, mapping: Mapping[K, Expr]) -> Expr:
    """Replace whole subexpressions, outermost first."""
    done = {old.serial: new for old, new in mapping.items()}
    return _rewritten(None, all(old.reads for old in mapping), done, root) if done else root


def _substituted(mapping: Mapping[Var, Expr], changed: set[Var], done: _Done, node: Expr) -> Expr:
    if node.free.isdisjoint(changed):
        return node
    result = done.get(node.serial)
    if result is None:
        if isinstance(node, Binder):
            visit = partial(_substituted, mapping, changed, done)
            free = [v for old in node.free for v in mapping.get(old, old).free]
            axes = node.axes_apart_from(free, [*map(visit, node.args[1:])])
            inner = {**mapping, **dict(zip(node.axes, axes, strict=True))}
            result = node.rebind(substitute(node.body, inner), axes)
        else:
            args = []
            for arg in node.args:
                args.append(_substituted(mapping, changed, done, arg))
            result = node.rebuild(args)
        done[node.serial] = result
    return result


def substituter(mapping: Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
    """A function that replaces free variables, all at once, without capturing any."""
    changed: set[Var] = set()
    done: _Done = {}
    for var, value in mapping.items():
        if value is not var:
            changed.add(var)
            done[var.serial] = value
    return partial(_substituted, mapping, changed, done)


def substitute(root: Expr, mapping: Mapping[Var, Expr]) -> Expr:
    return substituter(mapping)(root)
