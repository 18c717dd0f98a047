"""Operators on images whose channels come last."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from onnxite.graph import Tensor, require
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import transpose
from onnxite.ops.registry import onnx_op
from onnxite.ops.vision.pooling import max_pool


def with_channels_first(operator: Callable[[Tensor], Tensor], x: Tensor, are_last: bool) -> Tensor:
    if not are_last:
        return operator(x)
    y = operator(transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)]))
    return transpose(y, [0, *range(2, y.rank), 1])


@onnx_op("NhwcMaxPool", domain=DOMAIN)
def channels_last_max_pool(x: Tensor, **window: Any) -> Tensor:
    require(x.rank >= 3, "expected a batch, at least one spatial axis, and channels", x)
    return with_channels_first(partial(max_pool, **window), x, are_last=True)
