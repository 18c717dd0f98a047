"""The right answer for one node, and how far rounding may move it.

A node is run again on inputs moved by their own noise. If that moves its result much, as across a
threshold or near a pole, two right implementations could disagree, and the node is rejected.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnxite.dtypes import Array
from onnxite.tools import peers

MOST_ELEMENTS = 300_000
_MOST_NOISE = {2: 3e-2, 4: 2e-3, 8: 2e-3}  # of the largest element, by a float's size in bytes
_ROUNDING = {2: 1e-3, 4: 1e-6, 8: 1e-6}  # ONNX Runtime computes some float64 functions in float32
_LONG_SUMS = {"If": 10, "Loop": 20, "Scan": 20, "LSTM": 5, "GRU": 5, "RNN": 5}
_LONG_SUMS |= {"Resize": 10, "GridSample": 10, "DFT": 30, "CumSum": 3, "ReduceProd": 10}
_WINOGRAD = {"Conv": 10, "ConvTranspose": 10}

# A sum's error grows as the root of its number of terms, even where they cancel.
_CANCELLING_SUMS, _MANY_TERMS = {"Einsum", "Gemm", "MatMul", "ReduceSum"}, 4096

# These subtract a mean and magnify the rest, so they are as noisy as if their input had rounded.
_CENTRING = {
    "GroupNormalization", "InstanceNormalization", "LayerNormalization",
    "MeanVarianceNormalization", "SkipLayerNormalization",
}  # fmt: skip

# Both judges take these variances as E[x^2] - E[x]^2, which cancels. Adding one number to every
# element leaves the right answer alone, so what it changes is the judge's own error.
_ONE_PASS_VARIANCE = {"GroupNormalization", "MeanVarianceNormalization"}
_OFFSETS = (-0.07, 0.03, 0.1)  # as shares of the largest element

_MOVES = {
    "Compress", "Concat", "ConstantOfShape", "DepthToSpace", "Expand", "Flatten", "Gather",
    "GatherElements", "GatherND", "Identity", "OneHot", "Pad", "Reshape", "ReverseSequence",
    "Shape", "Size", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu",
    "Unsqueeze", "Where",
}  # fmt: skip
_EXACT = _MOVES | {
    "Abs", "Ceil", "Clip", "Floor", "GlobalMaxPool", "Max", "MaxPool", "MaxRoiPool", "Min", "Neg",
    "ReduceMax", "ReduceMin", "Relu", "Round", "Sign", "TopK",
}  # fmt: skip
_PLAIN_SUMS = {"Add", "ReduceSum", "Sub", "Sum"}
# With any other, what NaN or infinity gives is open, or ONNX Runtime departs from the text.
_SETTLED_ON_NAN = _MOVES | {
    "Abs", "Add", "AveragePool", "Ceil", "Conv", "Div", "Equal", "Exp", "Floor", "Gemm",
    "GlobalAveragePool", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "LeakyRelu", "Less",
    "LessOrEqual", "Log", "MatMul", "Max", "Mean", "Min", "Mul", "Neg", "Reciprocal", "ReduceMean",
    "ReduceSum", "Relu", "Round", "Sigmoid", "Sign", "Sqrt", "Sub", "Sum", "Tanh",
}  # fmt: skip


class Rejected(Exception):
    """The proposed node is invalid, too large, or has no one right answer."""


def need(condition: object) -> None:
    if not condition:
        raise Rejected


class Operand(NamedTuple):
    name: str
    arrays: list[Array]
    noise: list[float]


def model_of(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    domains = {node.domain for node in graph.node} - {""}
    opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(d, 1) for d in domains]]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def magnitude(x: Array) -> float:
    """The largest finite one."""
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _distance(moved: Array, x: Array) -> float:
    need(moved.shape == x.shape)
    differs = (moved != x) & ~(np.isnan(moved) & np.isnan(x))
    if not differs.any():
        return 0
    gap = float(np.abs(moved[differs].astype(float) - x[differs]).max())
    need(x.dtype.kind == "f" and np.isfinite(gap))
    return gap


def _rounding(op: str, floats: Sequence[Array], result: Array) -> float:
    """What the node itself may add to the noise of its operands."""
    if not result.size:
        return 0
    operands = [magnitude(x) for x in floats]
    scale = max([magnitude(result), *operands]) * _LONG_SUMS.get(op, 1)
    inside = scale * _WINOGRAD.get(op, 1)  # of the values on the way, which are at least float32
    terms = max((x.size for x in floats), default=0) / result.size
    if op in _CANCELLING_SUMS and terms > _MANY_TERMS:
        term = math.prod(x / 4 for x in operands[:2])  # the largest is some four times the typical
        inside = max(scale, term * terms**0.5) * (terms / _MANY_TERMS) ** 0.5
    return max(_ROUNDING[result.itemsize] * scale, _ROUNDING[max(result.itemsize, 4)] * inside)


def _noise(
    op: str, run: peers.Run, operands: Sequence[Operand], at: int, rng: np.random.Generator
) -> dict[str, tuple[Array, float]]:
    feeds = {x.name: x.arrays[at] for x in operands}
    floats = [x for x in feeds.values() if x.dtype.kind == "f"]
    need(op in _SETTLED_ON_NAN or all(np.isfinite(x).all() for x in floats))
    results = run(feeds)
    noise = dict.fromkeys(results, 0.0)
    need(all(x.size <= MOST_ELEMENTS for x in results.values()))
    if op == "ReduceProd" and floats:  # whether a part overflows depends on the order
        large = {operands[0].name: np.asarray(np.maximum(np.abs(floats[0]), 1))}
        need(all(np.isfinite(x).all() for x in run(feeds | large).values()))
    amounts = {x.name: x.noise[at] for x in operands}
    first = operands[0].name
    if op in _CENTRING:
        amounts[first] += _ROUNDING[max(feeds[first].itemsize, 4)] * magnitude(feeds[first]) / 4
    shifts = {
        name: rng.choice([-1, -0.7, 0.7, 1], feeds[name].shape) * amount
        for name, amount in amounts.items()
        if amount
    }
    moves = [{name: sign * s for name, s in shifts.items()} for sign in (1, -1) if shifts]
    if op in _ONE_PASS_VARIANCE:
        moves += [{first: share * magnitude(feeds[first])} for share in _OFFSETS]
    for move in moves:
        moved = {n: np.array(feeds[n] + s, feeds[n].dtype) for n, s in move.items()}
        for name, result in run(feeds | moved).items():
            noise[name] = max(noise[name], _distance(result, results[name]))
    for name, result in results.items():
        if result.dtype.kind == "f":
            largest = magnitude(result)
            if op in _EXACT | _PLAIN_SUMS:  # by chance, a few moves may all be small, or cancel
                noise[name] = max([noise[name], *(x.noise[at] for x in operands)])
            if op not in _EXACT:
                noise[name] += _rounding(op, floats, result)
            need(largest < 1e4 and noise[name] <= _MOST_NOISE[result.itemsize] * max(largest, 0.1))
        else:  # overflow is undefined
            need(result.itemsize < 4 or magnitude(result) < 2**20)
    return {name: (results[name], noise[name]) for name in results}


def evaluate(
    node: onnx.NodeProto, operands: Sequence[Operand], opset: int, rng: np.random.Generator
) -> list[Operand]:
    inputs = [
        helper.make_tensor_value_info(
            x.name, helper.np_dtype_to_tensor_dtype(x.arrays[0].dtype), [None] * x.arrays[0].ndim
        )
        for x in operands
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    model = model_of(helper.make_graph([node], "node", inputs, outputs), opset)
    try:
        run = peers.load(peers.Peer.ONNXRUNTIME, model)
        with np.errstate(all="ignore"):
            runs = [
                _noise(node.op_type, run, operands, at, rng)
                for at in range(len(operands[0].arrays))
            ]
    except peers.PeerError:
        raise Rejected from None
    results = [Operand(n, [r[n][0] for r in runs], [r[n][1] for r in runs]) for n in node.output]
    need(all(len({x.ndim for x in result.arrays}) == 1 for result in results))
    return results
