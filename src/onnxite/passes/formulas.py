"""What fusion asks of a formula: what it reads, and what it costs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeGuard

from onnxite.graph import Read, Tensor, nodes
from onnxite.symbolic import (
    Expr,
    Op,
    Reduce,
    Var,
    find,
    is_op,
    ravel,
    recombine,
    rewriter,
    split_axes,
    walk,
)
from onnxite.target.costs import FusionCosts

CHEAP = frozenset(("add", "sub", "mul", "neg", "min", "max", "cast"))
DIVISIONS = frozenset(("floordiv", "mod"))


class Use(NamedTuple):
    read: Read
    sums: tuple[Reduce, ...]  # the reductions around it
    guarded: bool


def uses_in(body: Expr) -> dict[Tensor, list[Use]]:
    found: dict[Tensor, list[Use]] = defaultdict(list)
    seen = set()
    stack: list[tuple[Expr, tuple[Reduce, ...], bool]] = [(body, (), False)] * body.reads
    while stack:
        node, sums, guarded = item = stack.pop()
        if item in seen:
            continue
        seen.add(item)
        if sums and isinstance(node, (Read, Reduce)):  # it is computed outside the others
            sums = tuple([s for s in sums if not node.free.isdisjoint(s.axes)])
        is_branch = isinstance(node, Op) and node.kind == "branch"
        if isinstance(node, Read):
            if (use := Use(node, sums, guarded)) not in found[node.tensor]:
                found[node.tensor].append(use)
        elif isinstance(node, Reduce):
            sums += (node,)
        for arg in node.args:
            if arg.reads:
                stack.append((arg, sums, guarded))
            guarded |= is_branch  # all but its condition are
    return found


def operations_in(body: Expr) -> list[Expr]:
    """What computing the value costs, its index arithmetic aside."""
    values = walk(body, into=lambda node: node.reads)
    return [node for node in values if node.reads or (isinstance(node, Op) and not node.is_index)]


def is_float_op(node: Expr) -> TypeGuard[Op]:
    return isinstance(node, Op) and node.dtype.is_float and node.kind != "select"


def is_view(body: Expr, costs: FusionCosts) -> bool:
    """Whether it costs no more than a read: a rearrangement, perhaps padded, or a plain formula."""
    if not body.reads:
        parts = list(walk(body))
        if any(is_op(p, "mod") and p.args[1].free for p in parts):
            return False  # a true division, which a table of positions exists to avoid
        return len(parts) <= costs.largest_view and all(
            p.kind in CHEAP for p in parts if is_float_op(p)
        )
    if is_op(body, "branch"):
        return not body.args[0].reads and not body.args[2].reads and is_view(body.args[1], costs)
    return isinstance(body, Read) and not any(index.reads for index in body.args)


def is_scaled(node: nodes.Compute) -> bool:
    """Whether it only widens another tensor's elements, or multiplies all by one number."""
    value = node.body
    while is_op(value, "mul") or (is_op(value, "cast") and value.args[0].dtype.is_half):
        varying = [x for x in value.args if not x.free.isdisjoint(node.axes)]
        if len(varying) != 1:
            return False
        (value,) = varying
    return isinstance(value, Read) and not find(Read, *value.args)


def is_rearranged(node: nodes.Node) -> TypeGuard[nodes.Compute]:
    if not isinstance(node, nodes.Compute) or not isinstance(node.body, Read):
        return False
    return not any(index.reads for index in node.body.args)


def is_broadcast(node: nodes.Compute) -> bool:
    """Whether it repeats a tensor, as the Expand of a scatter's indices does."""
    return any(isinstance(v, Var) and v not in node.body.free for v in node.axes)


def _formula_among(producers: Mapping[Tensor, nodes.Compute], node: Expr) -> Expr | None:
    if isinstance(node, Read) and node.tensor in producers:
        return producers[node.tensor].element(node.args)
    return None


def inlined(producers: Mapping[Tensor, nodes.Compute]) -> nodes.ExprMap:
    return rewriter(partial(_formula_among, producers), only_reads=True)


def _divides(axes: Sequence[Expr], body: Expr) -> bool:
    """Whether each element takes a division by a symbol, which no vector instruction does."""
    own = [v for v in axes if isinstance(v, Var)]

    def is_division(node: Expr, innermost: Iterable[Var]) -> bool:
        if not (isinstance(node, Op) and node.kind in DIVISIONS and node.args[1].free):
            return False
        return not node.args[0].free.isdisjoint(innermost)

    def summed(body: Expr) -> list[Var]:
        return [total.axes[-1] for total in find(Reduce, body)]

    def flat(node: Expr) -> Expr | None:
        if isinstance(node, Read):  # as its address, with its type
            address = recombine(ravel(node.args, node.tensor.shape))
            return Tensor(node.dtype, [node.tensor.size])[address]
        if isinstance(node, Reduce):
            parts, (term,) = split_axes(node.axes, [node.body])
            return node.rebind(term, parts)
        return None

    innermost = [*own[-1:], *summed(body)]
    if not any(is_division(node, innermost) for node in walk(body)):
        return False
    own, (body,) = split_axes(own, [rewriter(flat)(body)])
    return any(is_division(node, [*own[-1:], *summed(body)]) for node in walk(body))


def gains_division(producer: nodes.Compute, reader: nodes.Compute, fused: Expr) -> bool:
    """As when a padded tensor is reshaped to symbolic sizes: storing it costs far less."""
    return (
        _divides(reader.axes, fused)
        and not _divides(reader.axes, reader.body)
        and not _divides(producer.axes, producer.body)
    )
