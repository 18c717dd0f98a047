"""Products of one left operand with several constant matrices, such as Q, K and V, become one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable

from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.deferred import joined
from onnxite.graph.primitives import axes_of
from onnxite.graph.tensor import stored
from onnxite.passes.back_end import BackEnd
from onnxite.symbolic import Expr, Var, as_index, axis, find, rewriter
from onnxite.symbolic import replace as replace_in


class _Member:
    """A product in which only constants depend on the last axis, each along one whole dimension."""

    def __init__(self, node: nodes.Compute, column: Var, reads: list[Read]) -> None:
        self.node, self.column, self.reads = node, column, reads

    def with_constants(self, tensors: list[Tensor], column: Expr) -> Expr:
        moved = {
            read: x[[column if i is self.column else i for i in read.args]]
            for read, x in zip(self.reads, tensors, strict=True)
        }
        return replace_in(self.node.body, moved)


def _varying(node: nodes.Node) -> list[Tensor]:
    return [x for x in node.inputs() if x.constant is None]


def _member(node: nodes.Node, back_end: BackEnd) -> _Member | None:
    if not isinstance(node, nodes.Compute) or not node.axes:
        return None
    found, column = back_end.fast_product(node.axes, node.body), node.axes[-1]
    if found is None or found.columns != (column,) or found.batch or not isinstance(column, Var):
        return None
    reads = [read for read in find(Read, node.body) if column in read.free]
    for read in reads:
        along = [d for d, index in enumerate(read.args) if column in index.free]
        if read.tensor.constant is None or len(along) != 1 or read.args[along[0]] is not column:
            return None
        if read.tensor.shape[along[0]] != column.extent:
            return None
    return _Member(node, column, reads)


def _merged(members: list[_Member]) -> nodes.Compute:
    first, constants = members[0], []
    for position, read in enumerate(first.reads):
        parts = [member.reads[position].tensor.constant for member in members]
        joint = joined([p for p in parts if p is not None], read.args.index(first.column))
        constants.append(stored(joint, read.dtype))
    x = first.node.output
    output = Tensor(x.dtype, (*x.shape[:-1], sum(m.node.output.shape[-1] for m in members)))
    axes = axes_of(output.shape)
    origins = tuple(origin for member in members for origin in member.node.origins)
    body = first.with_constants(constants, axes[-1])
    return nodes.Compute(outputs=(output,), axes=axes, body=body, origins=origins)


def merge_siblings(graph: Graph, back_end: BackEnd) -> Graph:
    """Each member becomes a slice of the joint result, which its readers then read in place."""
    whole, most = set(graph.outputs), back_end.costs.fusion.most_siblings
    for node in graph.body.walk():
        whole.update(node.operands, *[region.results for region in node.regions])
    any_column, blanks = axis("column", 2), dict[Hashable, Tensor]()
    slices: dict[Tensor, tuple[Tensor, Expr]] = {}

    def formula(member: _Member) -> Expr:
        """The body without its particular constants: siblings have the same."""
        tensors = []
        for position, read in enumerate(member.reads):
            shape = tuple(
                2 if i is member.column else n
                for i, n in zip(read.args, read.tensor.shape, strict=True)
            )
            tensors.append(
                blanks.setdefault((position, read.dtype, shape), Tensor(read.dtype, shape))
            )
        return member.with_constants(tensors, any_column)

    def merge(region: nodes.Region) -> nodes.Region:
        families: dict[Hashable, list[_Member]] = defaultdict(list)
        operands = {node: frozenset(_varying(node)) for node in region.nodes}
        sharers = Counter(operands.values())
        for node in (node for node in region.nodes if sharers[operands[node]] > 1):
            member = _member(node, back_end) if whole.isdisjoint(node.outputs) else None
            if member and member.column not in (blank := formula(member)).free:
                families[blank, member.node.output.shape[:-1]].append(member)
        changes: dict[nodes.Node, nodes.Node | None] = {}
        groups = (
            family[first : first + most]
            for family in families.values()
            for first in range(0, len(family) - 1, most)
        )
        for members in groups:
            joint, start = _merged(members), as_index(0)
            for member in members:
                changes[member.node] = joint if member is members[0] else None
                slices[member.node.output] = joint.output, start
                start += member.node.output.shape[-1]
        body = (changes.get(node, node) for node in region.nodes)
        return nodes.Region(tuple(node for node in body if node is not None), region.results)

    def redirect(read: Expr) -> Expr | None:
        if not isinstance(read, Read) or read.tensor not in slices:
            return None
        joint, start = slices[read.tensor]
        return joint[*read.args[:-1], read.args[-1] + start]

    def updated(node: nodes.Node) -> nodes.Node:
        return node if slices.keys().isdisjoint(node.inputs()) else node.map(rewriter(redirect))

    return graph.with_regions(merge).with_nodes(updated)
