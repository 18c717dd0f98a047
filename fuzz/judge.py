"""The right answer for one node, and how far rounding may move it.

A node is run again on inputs moved by their own noise. If that moves its result much, as across a
threshold or near a pole, two right implementations could disagree, and the node is rejected.
The elements that depend on an outlier have a noise of their own, so that it excuses no others.
A float16 or bfloat16 node is judged by its float32 twin.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from fuzz import sessions
from onnxite.dtypes import Array
from onnxite.tools import peers
from onnxite.tools.twin import NARROW, twin, wide

MOST_ELEMENTS = 300_000
_LARGEST, _LARGEST_SWAYED = 1e4, 1e34  # the second leaves a sum's parts room not to overflow
_MOST_NOISE, _MOST_NARROW_NOISE = 2e-3, 3e-2  # of the largest element
_ROUNDING = 1e-6  # of float64 too: ONNX Runtime computes some of its functions in float32
_LONG_SUMS = {"If": 10, "Loop": 20, "Scan": 20, "LSTM": 5, "GRU": 5, "RNN": 5}
_LONG_SUMS |= {"Resize": 10, "GridSample": 10, "DFT": 30, "CumSum": 3, "ReduceProd": 10}
_LONG_SUMS |= {"Upsample": 10, "AttnLSTM": 5}
_WINOGRAD = {"Conv": 10, "ConvTranspose": 10}

# A sum's error grows as the root of its number of terms, even where they cancel.
_CANCELLING_SUMS, _MANY_TERMS = (
    {"Einsum", "Gemm", "MatMul", "ReduceSum", "SparseToDenseMatMul"},
    4096,
)

# These subtract a mean and magnify the rest, so they are as noisy as if their input had rounded.
_CENTRING = {
    "GroupNormalization", "InstanceNormalization", "LayerNormalization",
    "MeanVarianceNormalization", "SkipLayerNormalization",
}  # fmt: skip

# Both judges take these variances as E[x^2] - E[x]^2, which cancels. Adding one number to every
# element leaves the right answer alone, so what it changes is the judge's own error.
_ONE_PASS_VARIANCE = {"GroupNormalization", "MeanVarianceNormalization"}
_OFFSETS = (-0.07, 0.03, 0.1)  # as shares of the largest element

_DRAWS = {"LogSoftmax": 6, "Softmax": 6}  # of moves: two scores that move alike change nothing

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
_SUMS = _PLAIN_SUMS | {
    "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "Einsum", "Gemm",
    "GlobalAveragePool", "Mean", "MatMul", "ReduceMean",
}  # fmt: skip
# With any other, an outlier may overflow on the way, in one right implementation and not another.
_SETTLED_ON_OUTLIERS = _SETTLED_ON_NAN | _EXACT - {"TopK"} | _SUMS
_SETTLED_ON_OUTLIERS |= {"Cast", "Erf", "HardSigmoid", "LogSoftmax", "PRelu", "Pow", "Softmax"}


class Rejected(Exception):
    """The proposed node is invalid, too large, or has no one right answer."""


def need(condition: object) -> None:
    if not condition:
        raise Rejected


class Noise(NamedTuple):
    """How far rounding may have moved the elements of one array."""

    plain: float = 0
    swayed: Array | None = None  # which elements depend on an outlier, if any does
    of_swayed: float = 0

    @property
    def each(self) -> Any:
        """For each element, or one number for all."""
        if self.swayed is None:
            return self.plain
        return np.where(self.swayed, self.of_swayed, self.plain)

    def unswayed(self, x: Array) -> Array:
        return x if self.swayed is None else np.where(self.swayed, 0, x)


class Operand(NamedTuple):
    name: str
    dtype: np.dtype[Any]  # as declared: the arrays of a narrow float are float32
    arrays: list[Array]
    noise: list[Noise]


def model_of(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    domains = {node.domain for node in graph.node} - {""}
    opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(d, 1) for d in domains]]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def rounded(x: Any, dtype: Any) -> Array:
    with np.errstate(all="ignore"):
        return np.array(x, wide(dtype)).astype(dtype)


def magnitude(x: Array) -> float:
    """The largest finite one."""
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def _differs(moved: Array, x: Array) -> Array:
    need(moved.shape == x.shape)
    return np.asarray((moved != x) & ~(np.isnan(moved) & np.isnan(x)))


def _distances(moved: Array, x: Array) -> Array:
    differs = _differs(moved, x)
    if not differs.any():
        return np.zeros(x.shape)
    gaps = np.where(differs, np.abs(moved.astype(float) - x), 0)
    need(x.dtype.kind == "f" and np.isfinite(gaps).all())
    return gaps


def _rounding(op: str, floats: Sequence[Array], result: Array) -> float:
    """What the node itself may add to the noise of its operands."""
    if not result.size:
        return 0
    operands = [magnitude(x) for x in floats]
    scale = max([magnitude(result), *operands]) * _LONG_SUMS.get(op, 1)
    inside = scale * _WINOGRAD.get(op, 1)  # of the values on the way
    terms = max((x.size for x in floats), default=0) / result.size
    if op in _CANCELLING_SUMS:  # each addition rounds a total that wanders as the root of its terms
        term = math.prod(x / 4 for x in operands[:2])  # the largest is some four times the typical
        inside = max(inside, max(scale, term * terms**0.5) * (terms / _MANY_TERMS) ** 0.5)
    return _ROUNDING * max(scale, inside)


def _result_type(node: onnx.NodeProto, operands: Sequence[Operand], result: Array) -> np.dtype[Any]:
    """As declared, where `result` is the twin's."""
    if node.op_type == "Cast":
        return helper.tensor_dtype_to_np_dtype(helper.get_node_attr_value(node, "to"))
    alike = (x.dtype for x in operands if wide(x.dtype) == result.dtype)
    return next(alike, result.dtype)


class _Trial:
    """One node on one run's operands."""

    def __init__(
        self, node: onnx.NodeProto, run: peers.Run, operands: Sequence[Operand], at: int
    ) -> None:
        self._node, self._op, self._run, self._operands = node, node.op_type, run, operands
        self._feeds = {x.name: x.arrays[at] for x in operands}
        self._noise = {x.name: x.noise[at] for x in operands}
        self._floats = {name: x for name, x in self._feeds.items() if x.dtype.kind == "f"}
        self._masks = {n: x.swayed for n, x in self._noise.items() if x.swayed is not None}
        need(self._op in _SETTLED_ON_OUTLIERS or not self._masks)
        need(
            self._op in _SETTLED_ON_NAN or all(np.isfinite(x).all() for x in self._floats.values())
        )
        self.results = run(self._feeds)
        need(all(x.size <= MOST_ELEMENTS for x in self.results.values()))
        if self._op == "ReduceProd":  # whether a part overflows depends on the order
            large = {name: np.maximum(np.abs(x), 1) for name, x in self._floats.items()}
            need(all(np.isfinite(x).all() for x in self._rerun(large).values()))

    def _rerun(self, changed: Mapping[str, Any]) -> dict[str, Array]:
        typed = {name: np.array(x, self._feeds[name].dtype) for name, x in changed.items()}
        return self._run(self._feeds | typed)

    def _movements(self, rng: np.random.Generator) -> dict[str, Array]:
        """How far each element of the results moves, when the operands do by their noise."""
        feeds, first = self._feeds, self._operands[0].name
        amounts = {name: noise.each for name, noise in self._noise.items()}
        if self._op in _CENTRING:
            amounts[first] += _ROUNDING * magnitude(feeds[first]) / 4
        moves = []
        for _ in range(_DRAWS.get(self._op, 1)):
            shifts = {
                name: rng.choice([-1, -0.7, 0.7, 1], feeds[name].shape) * amount
                for name, amount in amounts.items()
                if np.any(amount)
            }
            moves += [{n: sign * s for n, s in shifts.items()} for sign in (1, -1) if shifts]
        if self._op in _ONE_PASS_VARIANCE:
            moves += [{first: share * magnitude(feeds[first])} for share in _OFFSETS]
        found = {name: np.zeros(x.shape) for name, x in self.results.items()}
        for move in moves:
            for name, moved in self._rerun({n: feeds[n] + s for n, s in move.items()}).items():
                found[name] = np.maximum(found[name], _distances(moved, self.results[name]))
        return found

    def _swayed(self) -> dict[str, Array]:
        """The elements of the results that can tell what the swayed ones of the operands hold."""
        found = {name: np.zeros(x.shape, bool) for name, x in self.results.items()}
        for probe in (np.nan, np.inf, -np.inf) if self._masks else ():
            probed = {n: np.where(mask, probe, self._feeds[n]) for n, mask in self._masks.items()}
            for name, moved in self._rerun(probed).items():
                found[name] |= _differs(moved, self.results[name])
        return found

    def _total(self, result: Array, moved: Array, floats: list[Array], inherited: float) -> float:
        """The noise of some of a result's elements. The rest are 0 in the arguments."""
        dtype, largest = _result_type(self._node, self._operands, result), magnitude(result)
        is_narrow, noise = dtype in NARROW, float(moved.max(initial=0))
        if self._op in _EXACT | _PLAIN_SUMS:  # by chance, a few moves may all be small, or cancel
            noise = max(noise, inherited)
        if self._op == "Cast" and is_narrow:  # noise may tip an element to the next value
            noise += inherited and inherited + float(ml_dtypes.finfo(dtype).eps) * largest
        elif self._op not in _EXACT:
            noise += _rounding(self._op, floats, result)
        need(noise <= (_MOST_NARROW_NOISE if is_narrow else _MOST_NOISE) * max(largest, 0.1))
        return noise

    def _noise_of(self, result: Array, moved: Array, swayed: Array) -> Noise:
        if result.dtype.kind != "f":  # overflow is undefined
            need(result.itemsize < 4 or magnitude(result) < 2**20 or self._op == "MurmurHash3")
            return Noise()
        noise = Noise(swayed=swayed if swayed.any() else None)
        floats = [self._noise[name].unswayed(x) for name, x in self._floats.items()]
        inherited, plain = max(x.plain for x in self._noise.values()), noise.unswayed(result)
        need(magnitude(plain) < _LARGEST)
        noise = noise._replace(plain=self._total(plain, noise.unswayed(moved), floats, inherited))
        if noise.swayed is None:
            return noise
        need((np.abs(result[swayed], dtype=float) < _LARGEST_SWAYED).all())
        floats = list(self._floats.values()) if self._op in _SUMS else floats  # these may cancel
        inherited = max(inherited, *(x.of_swayed for x in self._noise.values()))
        return noise._replace(of_swayed=self._total(result, moved, floats, inherited))

    def noise(self, rng: np.random.Generator) -> dict[str, Noise]:
        moved, swayed = self._movements(rng), self._swayed()
        return {n: self._noise_of(x, moved[n], swayed[n]) for n, x in self.results.items()}


def _takes_types(node: onnx.NodeProto, operands: Sequence[Operand], opset: int) -> bool:
    """Whether the operator takes the narrow floats that it is given, which its twin cannot tell."""
    given = {f"tensor({x.dtype})" for x in operands if x.dtype in NARROW}
    if not given or node.domain or not onnx.defs.has(node.op_type, opset):
        return True
    constraints = onnx.defs.get_schema(node.op_type, opset).type_constraints
    return given <= {name for each in constraints for name in each.allowed_type_strs}


def evaluate(
    node: onnx.NodeProto, operands: Sequence[Operand], opset: int, rng: np.random.Generator
) -> list[Operand]:
    need(_takes_types(node, operands, opset))
    inputs = [
        helper.make_tensor_value_info(
            x.name, helper.np_dtype_to_tensor_dtype(x.arrays[0].dtype), [None] * x.arrays[0].ndim
        )
        for x in operands
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    model = twin(model_of(helper.make_graph([node], "node", inputs, outputs), opset))
    try:
        run = sessions.load(model)
        with np.errstate(all="ignore"):
            trials = [_Trial(node, run, operands, at) for at in range(len(operands[0].arrays))]
            noise = [trial.noise(rng) for trial in trials]
    except peers.PeerError:
        raise Rejected from None
    results = []
    for name in node.output:
        arrays = [trial.results[name] for trial in trials]
        dtype = _result_type(node, operands, arrays[0])
        results.append(Operand(name, dtype, arrays, [each[name] for each in noise]))
    need(all(len({x.ndim for x in result.arrays}) == 1 for result in results))
    return results
