"""Finding by structure that an output is an input with rows appended or overwritten."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from onnxite.dtypes import DType, float32
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.passes.states.rows import Rows, changed_rows
from onnxite.symbolic import Expr, Shape, find, is_op

_Path: TypeAlias = tuple[tuple[nodes.Node, int], ...]  # the regions around a node


class Origin(NamedTuple):
    """A tensor as another one, transposed and cast."""

    tensor: Tensor
    axes: tuple[int, ...]  # of the other, for each of its own
    types: frozenset[DType]  # that it passed through


class Unchanged(NamedTuple):
    types: frozenset[DType]


class Changed(NamedTuple):
    """The result of `node`, whose axes are these `axes` of the state."""

    node: nodes.Node
    axes: tuple[int, ...]
    along: int | None  # the node's axis on which only some rows are new
    rows: Rows | None  # those, for a formula
    types: frozenset[DType]


class Renewed(NamedTuple):
    """One arm of a branch makes all of it anew, from other things."""

    tensor: Tensor


class Branched(NamedTuple):
    node: nodes.If
    position: int
    arms: tuple[Change, ...]
    types: frozenset[DType]


Change: TypeAlias = Unchanged | Changed | Renewed | Branched


def parts_of(change: Change) -> Iterator[Change]:
    yield change
    for arm in change.arms if isinstance(change, Branched) else ():
        yield from parts_of(arm)


def _uncast(value: Expr) -> tuple[Expr, frozenset[DType]]:
    types = {value.dtype}
    while is_op(value, "cast") and value.dtype.wide is float32 is value.args[0].dtype.wide:
        value = value.args[0]
        types.add(value.dtype)
    return value, frozenset(types)


def _viewed(value: Expr, node: nodes.Compute, *, whole: bool = True) -> Origin | None:
    """If a part of the node's formula is only another tensor's element at the same place."""
    read, types = _uncast(value)
    if not isinstance(read, Read) or len(read.args) != len(node.axes):
        return None
    left, axes = dict(enumerate(read.args)), []
    for own, size in zip(node.axes, node.output.shape, strict=True):
        axis = next((d for d, index in left.items() if index is own), None)
        if axis is None or (whole and read.tensor.shape[axis] != size):
            return None
        del left[axis]
        axes.append(axis)
    return Origin(read.tensor, tuple(axes), types)


def _are_exclusive(one: _Path, other: _Path) -> bool:
    return any(a is b and i != j for (a, i), (b, j) in zip(one, other, strict=False))


class Finder:
    def __init__(self, graph: Graph, shape_of: Callable[[Tensor], Shape]) -> None:
        self._shape_of = shape_of
        self._makers: dict[Tensor, tuple[nodes.Node, _Path]] = {}
        self._views: dict[Tensor, Origin] = {}
        self._viewers: dict[Tensor, list[nodes.Compute]] = defaultdict(list)
        # Of a tensor or any view of it. A region's result is read by None.
        self._readers: dict[Tensor, list[tuple[nodes.Node | None, _Path]]] = defaultdict(list)
        self._survey(graph.body, ())

    def _survey(self, region: nodes.Region, path: _Path) -> None:
        for node in region.nodes:
            if isinstance(node, nodes.Compute) and (view := _viewed(node.body, node)):
                self._views[node.output] = self._through(view)
                self._viewers[self._views[node.output].tensor].append(node)
                continue
            self._makers |= dict.fromkeys(node.outputs, (node, path))
            for x in node.inputs():
                self._readers[self._origin(x).tensor].append((node, path))
            for arm, inner in enumerate(node.regions):
                self._survey(inner, (*path, (node, arm)))
        for x in region.results:
            self._readers[self._origin(x).tensor].append((None, path))

    def views_of(self, x: Tensor) -> list[nodes.Compute]:
        return self._viewers[x]

    def _origin(self, x: Tensor) -> Origin:
        return self._views.get(x) or Origin(x, tuple(range(x.rank)), frozenset([x.dtype]))

    def _through(self, view: Origin) -> Origin:
        first = self._origin(view.tensor)
        axes = tuple(first.axes[d] for d in view.axes)
        return Origin(first.tensor, axes, first.types | view.types)

    def change(self, past: Tensor, present: Tensor, path: _Path = ()) -> Change | None:
        """None if it cannot be made in place."""
        x, axes, types = self._origin(present)
        is_straight = axes == tuple(range(past.rank))
        if x is past and is_straight:
            return Unchanged(types)
        node, place = self._makers.get(x, (None, None))
        found: Change | None = None
        if isinstance(node, nodes.If) and place == path and is_straight:
            found = self._branched(past, node, node.outputs.index(x), path, types)
        elif node is not None and place == path:
            found = self._changed(past, node, path, Origin(x, axes, types))
        # Renewing frees the old value, so nothing that runs with this arm may read that.
        if (
            found is None
            and path
            and all(_are_exclusive(at, path) for _, at in self._readers[past])
        ):
            return Renewed(present)
        return found

    def _branched(
        self, past: Tensor, node: nodes.If, position: int, path: _Path, types: frozenset[DType]
    ) -> Branched | None:
        if len(self._readers[node.outputs[position]]) > 1:
            return None
        results = [region.results[position] for region in node.regions]
        found = [self.change(past, x, (*path, (node, arm))) for arm, x in enumerate(results)]
        for arm, other in (0, 1), (1, 0):
            # A merged decoder makes the encoder's cache in one arm. The other, which only reads it,
            # gives an empty stand-in.
            x, _, its_types = self._origin(results[arm])
            if x.constant is not None and 0 in x.shape and isinstance(found[other], Renewed):
                found[arm] = Unchanged(its_types)
        arms = tuple(change for change in found if change is not None)
        if len(arms) < len(found) or all(isinstance(arm, Renewed) for arm in arms):
            return None
        return Branched(node, position, arms, types)

    def _changed(
        self, past: Tensor, node: nodes.Node, path: _Path, present: Origin
    ) -> Changed | None:
        along, rows, base, reads = None, None, None, find(Read, *node.expressions)
        if isinstance(node, nodes.Concat):
            base, along = self._origin(node.operands[0]), node.axis
        elif isinstance(node, nodes.Handwritten) and node.overwrites:
            base = self._origin(node.operands[0])
        elif isinstance(node, nodes.Compute) and is_op(node.body, "branch"):
            condition, then, otherwise = node.body.args
            for is_new, new, value in (condition, then, otherwise), (~condition, otherwise, then):
                view = _viewed(value, node, whole=False)
                if view and self._origin(view.tensor).tensor is past:
                    base = self._through(view)
                    rows = changed_rows(
                        node, is_new, new, [self._shape_of(past)[d] for d in base.axes]
                    )
                    reads = find(Read, is_new, new)
                    break
            if rows is None:
                return None
            along = rows.axis
        if base is None or base.tensor is not past:
            return None
        if [base.axes[d] for d in present.axes] != list(range(past.rank)):
            return None
        # Appending spoils nothing; but what is overwritten must be of no use to anything else.
        is_alone = all(self._origin(read.tensor).tensor is not past for read in reads) and all(
            reader is node or _are_exclusive(place, path) for reader, place in self._readers[past]
        )
        if not is_alone and not isinstance(node, nodes.Concat):
            return None
        return Changed(node, base.axes, along, rows, base.types | present.types)
