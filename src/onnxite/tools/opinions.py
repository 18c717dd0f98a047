"""Second opinions on a mismatch: is it only rounding, and if not, who is off?"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from onnxite.dtypes import Array
from onnxite.errors import OnnxiteError
from onnxite.tools import peers
from onnxite.tools.compare import difference
from onnxite.tools.divergence import Case
from onnxite.tools.twin import NARROW, twin, wide

_STEPS = {
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less",
    "LessOrEqual", "NonMaxSuppression", "Round", "Sign", "TopK",
}  # fmt: skip
_FEWEST_WEIGHTS = 9  # smaller constants are exponents, scales and bounds, which are meant exactly
_SHAKES = 4
_LEEWAY = 4  # a few shakes do not find the largest move that there is
_MOST_TIPPED = 0.01  # of a tensor's codes


def quantizes(node: NodeProto) -> bool:
    return "Quantize" in node.op_type or node.op_type.startswith("QLinear")


def is_step(node: NodeProto) -> bool:
    """Whether the last bit of an operand may change the result by much."""
    return node.op_type in _STEPS or quantizes(node)


def tips_a_few_codes(got: Array, want: Array) -> bool:
    """As two right quantizers do, where a value lies at the edge between two codes."""
    if "int" not in want.dtype.name or (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    gaps = np.abs(got.astype(np.int64) - want.astype(np.int64))
    return bool(gaps.max(initial=0) <= 1 and gaps.sum() <= _MOST_TIPPED * gaps.size)


def agree(got: Mapping[str, Any], want: Mapping[str, Any], tolerance: float | None) -> bool:
    return all(difference(got[name], want[name], tolerance).matches for name in want)


def _is_narrow(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype in NARROW


def answer(peer: peers.Peer, case: Case) -> dict[str, Any] | None:
    """The peer's outputs, with no rounding to narrow floats on the way. None if it has none."""
    feeds = {n: x.astype(wide(x.dtype)) if _is_narrow(x) else x for n, x in case.inputs.items()}
    try:
        results = peers.load(peer, twin(case.model))(feeds)
    except OnnxiteError:
        return None
    with np.errstate(over="ignore"):
        return {
            name: np.asarray(results[name]).astype(like.dtype)
            if _is_narrow(like)
            else results[name]
            for name, like in case.outputs.items()
        }


def _shaken(case: Case, seed: int) -> Case:
    """With each input and weight moved to a neighbouring float, unless a step reads it as it is."""
    rng, model = np.random.default_rng(seed), ModelProto()
    model.CopyFrom(case.model)
    exact = {name for node in model.graph.node if is_step(node) for name in node.input}

    def shake(name: str, x: Any) -> Any:
        if name in exact or not isinstance(x, np.ndarray) or x.dtype.kind != "f":
            return x
        with np.errstate(over="ignore"):
            moved = np.nextafter(x, x * rng.integers(0, 3, x.shape).astype(x.dtype))
        return np.where(np.isfinite(moved) & np.isfinite(x), moved, x)

    constants = (a.t for n in model.graph.node if n.op_type == "Constant" for a in n.attribute)
    for tensor in (*model.graph.initializer, *constants):
        if np.prod(tensor.dims) >= _FEWEST_WEIGHTS:
            values = shake(tensor.name, numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    with np.errstate(invalid="ignore"):
        return Case(model, {name: shake(name, x) for name, x in case.inputs.items()}, case.outputs)


def sensitivity(
    judge: peers.Peer, case: Case, got: Mapping[str, Any], tolerance: float | None
) -> float | None:
    """How far the judge moves from itself when the last bits of the floats do, if that is about as
    far, at most and on average, as `got` is from the case's outputs.
    """
    steady = answer(judge, case)
    again = answer(judge, case)
    if steady is None or again is None or not agree(again, steady, 0):  # it draws random numbers
        return None
    open_ones = {n: difference(got[n], want, tolerance) for n, want in case.outputs.items()}
    open_ones = {name: found for name, found in open_ones.items() if not found.matches}
    spread = 0.0
    for seed in range(_SHAKES):
        if (moved := answer(judge, _shaken(case, seed))) is None:
            continue
        for name, ours in list(open_ones.items()):
            own = difference(moved[name], steady[name])
            if ours.error <= _LEEWAY * own.error < np.inf and ours.mean <= _LEEWAY * own.mean:
                spread = max(spread, own.error)
                del open_ones[name]
        if not open_ones:
            return spread
    return None
