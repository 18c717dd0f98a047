"""Arithmetic on shapes, which exporters repeat in every layer, is traced once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from onnxite.frontend.onnx_core import pb
from onnxite.graph import Tensor
from onnxite.graph.primitives import TRACKED_SIZE
from onnxite.graph.tensor import stored
from onnxite.graph.tracer import current
from onnxite.ops.control.containers import Value

Values = Sequence[Value | None]

_Kind = pb.AttributeProto
_PLAIN = frozenset((_Kind.FLOAT, _Kind.INT, _Kind.STRING, _Kind.INTS))


def _identity(x: Value | None) -> Hashable | None:
    """What tells a small tensor whose elements are followed from all others."""
    if type(x) is not Tensor:
        return None
    if isinstance(array := x.constant, np.ndarray) and array.size <= TRACKED_SIZE:
        return x.dtype, x.shape, array.tobytes()
    return x if x.known is not None and None not in x.known else None


def _is_small(attribute: pb.AttributeProto) -> bool:
    if attribute.type == _Kind.TENSOR:
        return math.prod(attribute.t.dims) <= TRACKED_SIZE
    return attribute.type in _PLAIN


def _renewed(x: Value | None) -> Value | None:
    """A constant takes its name from the node that gives it."""
    return stored(x.constant, x.dtype) if isinstance(x, Tensor) and x.constant is not None else x


def traced_once(
    trace: Callable[[], Values],
    meaning: Hashable,
    inputs: Values,
    attributes: Iterable[tuple[str, pb.AttributeProto]],
) -> Values:
    """`trace()`, or what it gave for an earlier node of this `meaning`, on equal operands."""
    parts = [meaning]
    for x in inputs:
        if (identity := _identity(x)) is None:
            return trace()
        parts.append(identity)
    for name, attribute in attributes:
        if not _is_small(attribute):
            return trace()
        parts.append((name, attribute.SerializeToString()))
    tracer, key = current(), ("node", *parts)
    if (earlier := tracer.recall(key)) is not None:
        return [*map(_renewed, earlier)]
    results = trace()
    if all(_identity(x) is not None for x in results):  # so none is random, or the host's
        tracer.remember(key, results)
    return results
