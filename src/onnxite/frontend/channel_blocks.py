"""How many channels make a block, in a model that ONNX Runtime saved with its NCHWc operators.

The size is that of the machine which saved the model, and is not recorded. But it leaves traces.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import UnsupportedError
from onnxite.frontend.onnx_core import pb
from onnxite.frontend.tensors import to_array
from onnxite.ops.microsoft import BLOCKED_DOMAIN
from onnxite.target import Target, host

_SMALL, _LARGE = _BLOCKS = 8, 16
_CLEARLY, _BEYOND_CHANCE, _MAJORITY = 1.3, 3, 0.8


def _graphs(graph: pb.GraphProto) -> Iterator[pb.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _graphs(attribute.g)


def _padding(plain: int | None, padded: int | None) -> set[int]:
    """The blocks that turn one number of channels into the other."""
    return {block for block in _BLOCKS if plain and plain + -plain % block == padded}


def _dividing(channels: int | None) -> set[int]:
    return {block for block in _BLOCKS if channels and channels % block == 0}


def _ends_in_padding(weights: pb.TensorProto) -> bool:
    """Whether the last large block of filters is half zeros, which a small one would not need."""
    filters = to_array(weights)
    if not filters.size or len(filters) % _LARGE:
        return False
    taps = filters[-_LARGE:].reshape(-1, _LARGE)
    return bool(taps[:, 0].astype(bool).sum() >= _SMALL and not taps[:, _SMALL:].any())


def _contrast(filters: Array, block: int) -> float:
    """How much the filters of a block differ in size, if blocks have that many: a sum of squares
    that comes to about the number of filters by chance, and is halved by the wrong block.
    """
    sizes = np.abs(filters.reshape(len(filters) // block, -1, block), dtype=np.float64)
    return float(sizes.mean(1).var(1).sum() * sizes[0].size / max(sizes.var(), 1e-300))


def _told_by_sizes(weights: Sequence[pb.TensorProto]) -> set[int]:
    """Trained filters differ in size, and show it best where their elements are rightly grouped."""
    votes: Counter[int] = Counter()
    for filters in map(to_array, weights):
        if filters.size and not len(filters) % _LARGE and np.isfinite(filters).all():
            (low, _), (high, block) = sorted((_contrast(filters, n), n) for n in _BLOCKS)
            votes[block] += high > _CLEARLY * max(low, _BEYOND_CHANCE * len(filters))
    return {block for block, count in votes.items() if count > _MAJORITY * votes.total()}


class _Clues:
    """Each clue is the set of blocks that one node allows. An empty one says nothing."""

    def __init__(self, model: pb.ModelProto) -> None:
        self._graphs = list(_graphs(model.graph))
        self._constants = {t.name: t for graph in self._graphs for t in graph.initializer}
        self._declared = {
            value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            for graph in self._graphs
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        self._blocked: dict[str, int | None] = {}  # the channels of each blocked value
        self._unpadded: dict[str, int | None] = {}  # and those before a ReorderInput
        self._filters: list[pb.TensorProto] = []

    def __iter__(self) -> Iterator[set[int]]:
        """The surest come first."""
        for node in (node for graph in self._graphs for node in graph.node):
            if node.input and node.output:
                yield from (
                    self._of_blocked(node)
                    if node.domain == BLOCKED_DOMAIN
                    else self._of_plain(node)
                )
        if any(map(_ends_in_padding, self._filters)):
            yield {_LARGE}
        yield _told_by_sizes(self._filters)

    def _channels(self, name: str, are_last: bool = False) -> int | None:
        shape = self._declared.get(name, [])
        return (shape[3 if are_last else 1] or None) if len(shape) == 4 else None

    def _second_constant(self, node: pb.NodeProto) -> pb.TensorProto | None:
        return self._constants.get(node.input[1]) if len(node.input) > 1 else None

    def _of_blocked(self, node: pb.NodeProto) -> Iterator[set[int]]:
        x, y, numbers = node.input[0], node.output[0], {a.name: a.i for a in node.attribute}
        channels = self._blocked.get(x) or self._channels(x)
        if node.op_type == "ReorderOutput":
            yield _padding(numbers.get("channels"), channels)
            return
        if node.op_type == "ReorderInput":
            channels = self._channels(y)
            self._unpadded[y] = self._channels(x, bool(numbers.get("channels_last")))
            yield _padding(self._unpadded[y], channels)
        elif node.op_type == "Conv":
            channels, weights = self._channels(y), self._second_constant(node)
            if weights is not None and len(weights.dims) == 4:
                self._filters.append(weights)
                channels, depth = weights.dims[:2]
                yield _padding(self._unpadded.get(x), depth * numbers.get("group", 1))
                is_plain = x not in self._blocked
                yield (
                    {block for block in _BLOCKS if depth < block} if is_plain else _dividing(depth)
                )
        self._blocked[y] = channels
        yield _dividing(channels)

    def _of_plain(self, node: pb.NodeProto) -> Iterator[set[int]]:
        if node.input[0] not in self._blocked:
            return
        is_kept = node.op_type not in ("Concat", "Reshape")
        self._blocked[node.output[0]] = self._blocked[node.input[0]] if is_kept else None
        shape = self._second_constant(node)
        if node.op_type == "Reshape" and shape is not None and list(shape.dims) == [5]:
            *_, height, width, block = to_array(shape).tolist()
            if height == width == 0:  # so ONNX Runtime lays bare the blocks, to broadcast
                yield {block}.intersection(_BLOCKS)


def _native_block(target: Target) -> int:
    return _SMALL if target.arch == "x86_64" and "avx512f" not in target.features else _LARGE


def channel_block(model: pb.ModelProto, target: Target) -> int:
    """The one that the model shows; failing that, ONNX Runtime's here and on the target."""
    blocked = [
        n for graph in _graphs(model.graph) for n in graph.node if n.domain == BLOCKED_DOMAIN
    ]
    for blocks in _Clues(model) if blocked else ():
        if len(blocks) == 1:
            return blocks.pop()
    if any(n.op_type == "Conv" for n in blocked) and _native_block(target) != _native_block(host()):
        raise UnsupportedError(
            "ONNX Runtime saved the model with its channels in blocks, and it does not show "
            "whether for this CPU or for the target: compile the original model"
        )
    return _native_block(target)
