"""Layers on 8-bit codes whose scales a calibration has fixed.

A *site* is a tensor that layers read. It has one zero point, and a step for each channel, which the
weights take over. The layers are written as an integer convolution is, for a back end to find.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxite.dtypes import Array, float32, int32, uint8
from onnxite.graph import Graph, Read, Tensor, nodes
from onnxite.graph.evaluator import evaluate_compute
from onnxite.graph.primitives import define, is_constant, tabulate
from onnxite.graph.tensor import stored
from onnxite.ops.quantized.linear import to_code
from onnxite.passes.back_end import BackEnd
from onnxite.passes.layers import Layer
from onnxite.passes.quantized_forms import LONGEST_EXACT_SUM, in_steps, scaled_sum
from onnxite.passes.sums import points
from onnxite.symbolic import (
    TRUE,
    Const,
    Expr,
    Reduce,
    Var,
    branch,
    cast,
    const,
    find,
    is_op,
    reduce_over,
    rewriter,
    stride,
)
from onnxite.symbolic import replace as replace_in
from onnxite.tuning import Scales

_ZERO = const(0, float32)
_LIKENESS = 0.6  # of neighbouring pixels: the share of a tap's error that the next makes up for
_LEAST_GROWTH = 1.02  # of a scale in each try, which bounds the number of tries


class Site(NamedTuple):
    tensor: Tensor
    channels: int  # the axis


@dataclass(frozen=True)
class _Use:
    """How a layer reads its site."""

    site: Site
    read: Read  # the layer's own, of the site or of its padded form
    padding: nodes.Compute | None
    weights: Expr  # of constants alone
    columns: tuple[Var, ...]  # the layer's axes that its weights depend on


class Sites:
    """Of the layers outside every branch and loop, since only there can a run be watched."""

    def __init__(self, graph: Graph, layers: Mapping[nodes.Node, Layer], back_end: BackEnd) -> None:
        self._makers = {n.output: n for n in graph.body.nodes if isinstance(n, nodes.Compute)}
        self._back_end = back_end
        self.uses: dict[Layer, _Use] = {}
        self.keys: dict[Site, str] = {}
        for layer in (layers[node] for node in graph.body.nodes if node in layers):
            if use := self._use(layer):
                self.uses[layer] = use
                self.keys.setdefault(use.site, f"{use.site.channels} {layer.key}")

    def on_codes(self, layer: Layer, codes: Tensor, scales: Scales) -> list[nodes.Compute] | None:
        """The nodes that take the layer's place; None if a weight is not finite."""
        return _on_codes(layer, self.uses[layer], codes, scales, self._back_end)

    def _constants(self, value: Expr) -> Expr:
        def formula(read: Expr) -> Expr | None:
            maker = self._makers.get(read.tensor) if isinstance(read, Read) else None
            return None if maker is None else self._constants(maker.element(read.args))

        return rewriter(formula)(value)

    def _use(self, layer: Layer) -> _Use | None:
        read, summed, body = layer.activations, layer.total.axes, layer.node.body
        if not isinstance(read, Read) or any(index.reads for index in read.args):
            return None
        if not all(isinstance(v.extent, Const) for v in summed) or is_op(body, "branch"):
            return None
        moved = [d for d, index in enumerate(read.args) if summed[-1] in index.free]
        if len(moved) != 1 or stride(index := read.args[moved[0]], summed[-1]) != 1:
            return None
        if not self._is_worth_it(layer) or any(
            i.reads for r in find(Read, layer.weights) for i in r.args
        ):
            return None
        weights = self._constants(layer.weights)
        columns = tuple(v for v in layer.node.axes if isinstance(v, Var) and v in weights.free)
        if not index.free <= {*columns, *summed} or find(Reduce, weights):
            return None
        if not is_constant(tabulate(weights, [*columns, *summed])):
            return None
        if not all(part.dtype.is_float for part in find(Read, weights)):  # they are codes already
            return None
        padding, x = self._padding(read.tensor, moved[0]), read.tensor
        x = x if padding is None else padding.inputs()[0]
        is_static = isinstance(x.shape[moved[0]], int)
        return _Use(Site(x, moved[0]), read, padding, weights, columns) if is_static else None

    def _is_worth_it(self, layer: Layer) -> bool:
        costs, depth = self._back_end.costs.static_scales, points(layer.total.axes)
        own = [v for v in layer.node.axes if isinstance(v, Var) and v in layer.weights.free]
        return (
            costs.fewest_terms <= depth <= LONGEST_EXACT_SUM and points(own) >= costs.fewest_columns
        )

    def _padding(self, x: Tensor, channels: int) -> nodes.Compute | None:
        maker = self._makers.get(x)
        if maker is None or not is_op(maker.body, "branch"):
            return None
        inside, read, fill = maker.body.args
        if inside.reads or fill is not _ZERO or not isinstance(read, Read):
            return None
        is_plain = read.tensor.rank == x.rank and not any(index.reads for index in read.args)
        is_same = is_plain and read.args[channels] is maker.axes[channels]
        # Channels that fill no word are copied anyway, which is quicker with no border to mind.
        is_whole = read.tensor.shape[channels] == x.shape[channels] and x.shape[channels] % 4 == 0
        return maker if is_same and is_whole else None


def codes_of(site: Site, scales: Scales) -> nodes.Compute:
    x, inverses = site.tensor, stored(1 / scales.steps)
    zero = const(scales.zero, int32)
    return define(
        x.shape, lambda *at: to_code(in_steps(x[at], inverses[at[site.channels]]), zero, uint8)
    )


def _centered(codes: Tensor, at: Iterable[Expr], scales: Scales) -> Expr:
    return cast(codes[[*at]], int32) - scales.zero


def decoded(site: Site, codes: Tensor, scales: Scales) -> nodes.Compute:
    steps = stored(scales.steps)
    element = lambda *at: cast(_centered(codes, at, scales), float32) * steps[at[site.channels]]
    return define(codes.shape, element)


def _rounded(steps: Array) -> Array:
    """Of [column, tap, run]. Neighbouring pixels are alike, so each tap makes up for the last."""
    codes, owed = np.empty_like(steps), np.zeros_like(steps[:, 0])
    for tap in range(steps.shape[1]):
        due = steps[:, tap] + _LIKENESS * owed
        codes[:, tap] = np.clip(np.rint(due), -127, 127)
        owed = due - codes[:, tap]
    return codes


def _by_column(weights: Array, excess: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Codes for [column, tap, run], and the finest scales at which they have no `excess`."""
    scales = np.maximum(np.abs(weights).max((1, 2)) / 127, np.finfo(np.float32).tiny)
    codes, left = np.empty_like(weights), np.arange(len(weights))
    while len(left):
        codes[left] = _rounded(weights[left] / scales[left, None, None])
        over = excess(codes[left])
        left = left[over > 1]
        scales[left] *= np.maximum(over[over > 1], _LEAST_GROWTH)
    return codes, scales


def _on_codes(
    layer: Layer, use: _Use, codes: Tensor, scales: Scales, back_end: BackEnd
) -> list[nodes.Compute] | None:
    axes, channel = [*use.columns, *layer.total.axes], use.read.args[use.site.channels]

    def table(value: Expr) -> Array:
        values = evaluate_compute(tabulate(value, axes), {})
        return values.reshape(points(use.columns), -1, points(axes[-1:]))

    weights = table(use.weights * stored(scales.steps)[channel])
    if not np.isfinite(weights).all():
        return None
    rows = points([v for v in layer.node.axes if isinstance(v, Var) and v not in use.columns])
    rounded, factors = _by_column(weights, partial(back_end.excess, rows=rows))
    # Activations are seldom centred, so much of what rounding does to a sum is the same each time.
    lost = (weights - rounded * factors[:, None, None]) * table(
        stored(scales.means / scales.steps)[channel]
    )
    if use.padding is None:  # then the zero point may come off with it
        lost -= rounded * factors[:, None, None] * np.float64(scales.zero)
    shape, count = [points([v]) for v in axes], len(use.columns)
    right = stored(rounded.astype(np.int8).reshape(shape))
    factor, drift = (
        stored(x.reshape(shape[:count]), float32)[use.columns]
        for x in (factors, lost.sum((1, 2), np.float64))
    )

    def element(*at: Expr) -> Expr:
        if use.padding is None:
            return cast(codes[at], int32)
        padded = use.padding.element(at)
        inside, read = padded.args[:2] if is_op(padded, "branch") else (TRUE, padded)
        return branch(inside, _centered(codes, read.args, scales), 0)

    left = define(use.read.tensor.shape, element)
    term = left.output[use.read.args] * cast(right[axes], int32)
    total = scaled_sum(reduce_over("add", term, layer.total.axes), factor, drift)
    node = replace(layer.node, body=replace_in(layer.node.body, {layer.total: total}))
    return [replace(left, origins=node.origins), node]
