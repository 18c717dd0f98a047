"""Where each tensor lives: in a slot shared by liveness, inside a `Concat`, or in the weights."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import islice

from onnxite.dtypes import Array
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.deferred import copy_to
from onnxite.runtime.abi import ALIGNMENT
from onnxite.runtime.program import Follower
from onnxite.symbolic import (
    INT_MAX,
    Dim,
    Expr,
    Shape,
    as_index,
    dense_strides,
    estimate,
    find,
    maximum,
    recombine,
    rough_product,
    select,
    show,
)
from onnxite.symbolic.shapes import sum_of
from onnxite.target.costs import MemoryCosts


def offset_of(at: Sequence[Dim], strides: Sequence[Dim]) -> Expr:
    return sum((as_index(i) * step for i, step in zip(at, strides, strict=True)), as_index(0))


def size_in_bytes(x: Tensor) -> Expr:
    """Or the largest integer, which no allocation grants, where the product would overflow.

    So it is for an empty tensor whose other dimensions overflow: no array can have that shape.
    """
    factors = [maximum(dim, 1) for dim in x.shape]
    exact = x.size * x.dtype.itemsize
    if math.prod(factor.hi for factor in factors) * x.dtype.itemsize < 2**62:
        return as_index(exact)
    return as_index(select(rough_product(factors) < 2.0**58, exact, INT_MAX))


def _strides(shape: Shape, layout: tuple[int, ...] | None) -> Shape:
    order = range(len(shape)) if layout is None else layout
    packed = dense_strides([shape[d] for d in order])
    return tuple(packed[order.index(d)] for d in range(len(shape)))


def _span(shape: Shape, strides: Shape) -> Expr:
    """The elements from a tensor's first to its last."""
    return offset_of([n - 1 for n in shape], strides) + 1


@dataclass(frozen=True)
class View:
    """A tensor's place in the block of `root`, in elements."""

    root: Tensor
    offset: Dim
    strides: Shape


def _has_sound_sizes(node: nodes.Concat) -> bool:
    """A block that holds its parts is sized before the later ones are checked."""
    return all(as_index(part.shape[node.axis]).lo >= 0 for part in node.operands)


class Views:
    """The view of every tensor. A part of a `Concat` is made right inside it, where it can be.
    A tensor that only reshapes another shares its memory.
    """

    def __init__(self, graph: Graph) -> None:
        self._layouts, self._states = graph.layouts, graph.state_numbers()
        self._inside: dict[Tensor, tuple[Tensor, int, Dim]] = {}
        self._aliases: dict[Tensor, Tensor] = {}
        self._strides, self.span = cache(_strides), cache(_span)
        self.idle: set[nodes.Node] = set()  # their outputs are in place already
        self._place_parts(graph.body)
        self._readers = graph.reader_counts()
        self._share_reshaped(graph.body)

    def order(self, x: Tensor) -> list[int]:
        return list(self._layouts.get(x, range(x.rank)))

    def _place_parts(self, region: nodes.Region) -> None:
        whole = set(region.results)
        for node in region.walk():
            whole.update(node.operands if isinstance(node, nodes.Host) else ())
        made: set[Tensor] = set()  # since the last symbol was bound, which a size may hold
        for node in region.nodes:
            for inner in node.regions:
                self._place_parts(inner)
            if isinstance(node, (nodes.Bind, nodes.Defining)):
                made.clear()
            if isinstance(node, nodes.Concat) and _has_sound_sizes(node):
                offset: Dim = 0
                for part in node.operands:
                    if part in made and part not in whole and self._fits(part, node):
                        made.remove(part)
                        self._inside[part] = node.outputs[0], node.axis, offset
                    offset += part.shape[node.axis]
            elif isinstance(node, nodes.Producer):
                made.add(node.output)

    def is_whole(self, x: Tensor) -> bool:
        """Whether it fills a block of the run's."""
        return x.constant is None and x not in self._inside and x not in self._states

    def reshaped(self, node: nodes.Node) -> Tensor | None:
        """The tensor whose memory the node only copies."""
        if not isinstance(node, nodes.Compute) or not isinstance(read := node.body, Read):
            return None
        x, source = node.output, read.tensor
        if x.size != source.size or not (self.is_whole(x) and self.is_whole(source)):
            return None
        places = offset_of(node.axes, self[x].strides), offset_of(read.args, self[source].strides)
        return source if places[0] is recombine(places[1]) else None

    def _share_reshaped(self, region: nodes.Region) -> None:
        made: set[Tensor] = set()  # since the last symbol was bound, as in `_place_parts`
        for node in region.nodes:
            for inner in node.regions:
                self._share_reshaped(inner)
            if isinstance(node, (nodes.Bind, nodes.Defining)):
                made.clear()
            elif (source := self.reshaped(node)) is None:
                if isinstance(node, nodes.Handwritten):
                    self._start_in_place(node, made)
                is_kernel = isinstance(node, (nodes.Producer, nodes.Handwritten))
                made.update(x for x in node.outputs if is_kernel and x not in region.results)
            elif node.outputs[0] not in region.results:
                self._aliases[node.outputs[0]] = source
                self.idle.add(node)
            elif source in made:  # a result has its own slot, so the source is made there
                made.remove(source)
                self._aliases[source] = node.outputs[0]
                self.idle.add(node)

    def _start_in_place(self, node: nodes.Handwritten, made: set[Tensor]) -> None:
        """What is made only to be an output's first contents is made in that output."""
        uses = [*node.operands, *[read.tensor for read in find(Read, *node.expressions)]]
        for start, x in zip(node.operands, node.outputs, strict=False):
            is_private = start in made and self._readers[start] == uses.count(start) == 1
            if is_private and self.is_whole(start) and self.order(start) == self.order(x):
                self._aliases[start] = x

    def _fits(self, part: Tensor, node: nodes.Concat) -> bool:
        joined, axis = node.outputs[0], node.axis
        moving = [d for d in self.order(joined) if joined.shape[d] != 1]
        return (
            moving == [d for d in self.order(part) if joined.shape[d] != 1]
            and all(part.shape[d] == joined.shape[d] for d in range(part.rank) if d != axis)
            and part.shape[axis] != 1
        )

    def place_for(self, part: Tensor, joined: Tensor, axis: int, position: Dim) -> Tensor:
        """The tensor that is the part's room in `joined`: the part itself, if it is made there."""
        if self._inside.get(part) == (joined, axis, position):
            return part
        place = Tensor(part.dtype, part.shape)
        self._inside[place] = joined, axis, position
        return place

    def _root(self, x: Tensor) -> Tensor:
        passed = []
        while x in self._aliases:
            passed.append(x)
            x = self._aliases[x]
        self._aliases.update(dict.fromkeys(passed, x))  # or a long chain would be walked each time
        return x

    def __getitem__(self, x: Tensor) -> View:
        if x in self._inside:
            joined, axis, position = self._inside[x]
            strides = self[joined].strides
            return View(joined, position * strides[axis], strides)
        return View(self._root(x), 0, self._strides(x.shape, self._layouts.get(x)))

    def last_uses(self, region: nodes.Region) -> Mapping[Tensor, nodes.Node]:
        """For each block, the region's last node that touches it, itself or in its regions."""
        last = {}
        for node in region.nodes:
            for user in nodes.Region((node,), ()).walk():
                results = [x for inner in user.regions for x in inner.results]
                for x in (*user.inputs(), *user.outputs, *results):
                    last[self[x].root] = node
        return last


class Slots:
    """Hands out the context's blocks. The first ones are the outputs'; the next is scratch."""

    def __init__(self, outputs: int, costs: MemoryCosts) -> None:
        self.scratch, self._costs = outputs, costs
        self._sizes: list[dict[Expr, None]] = [{} for _ in range(outputs + 1)]
        self._likely = [0] * (outputs + 1)
        self._free: dict[int, None] = {}  # in the order of release

    def __len__(self) -> int:
        return len(self._sizes)

    def acquire(self, size: Dim) -> int:
        """The free slot that has to grow least; among those, the last used, which is in cache."""
        likely, costs = estimate(size), self._costs
        recent = islice(reversed(self._free), costs.most_candidates)
        largest = costs.most_slack * max(likely, costs.small_slot)
        suitable = [slot for slot in recent if self._likely[slot] <= largest]
        if not suitable:
            self._sizes.append({})
            self._likely.append(0)
            return len(self) - 1
        slot = min(suitable, key=lambda s: max(likely - self._likely[s], 0))
        del self._free[slot]
        return slot

    def holds(self, slot: int, size: Dim) -> None:
        self._likely[slot] = max(self._likely[slot], estimate(size))
        self._sizes[slot][as_index(size)] = None

    def release(self, slot: int) -> None:
        self._free[slot] = None

    def peak(self) -> str:
        """The bytes in all slots, as a formula in the symbolic dimensions."""
        largest = (sorted(sizes, key=estimate, reverse=True)[:8] for sizes in self._sizes)
        return show(sum_of(reduce(maximum, sizes, as_index(0)) for sizes in largest))


class Weights:
    """The constants, in one block, in the order of first use: prefetching runs on into the next."""

    def __init__(self) -> None:
        self._offsets: dict[Tensor, int] = {}
        self.size = 0

    def offset(self, x: Tensor) -> int:
        if x not in self._offsets:
            assert x.constant is not None
            self._offsets[x] = self.size
            self.size += -(-x.constant.nbytes // ALIGNMENT) * ALIGNMENT
        return self._offsets[x]

    def fill(self, block: Array, follower: Follower | None) -> None:
        """This is where deferred constants are made."""
        for x, offset in self._offsets.items():
            assert x.constant is not None
            place = block[offset : offset + x.constant.nbytes].view(x.constant.dtype)
            copy_to(place.reshape(x.constant.shape), x.constant)
            if follower:
                follower(block, offset + x.constant.nbytes)
