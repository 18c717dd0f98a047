"""Operators that ONNX Runtime had before ONNX did, and that differ little from today's."""

from __future__ import annotations

from onnxite.graph import Tensor, constant, require
from onnxite.ops.generators.positional import arange, trilu
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.indexing import gather_nd
from onnxite.ops.movement.padding import pad
from onnxite.ops.movement.reshaping import unsqueeze, view
from onnxite.ops.reductions.sorting import unique
from onnxite.ops.registry import onnx_op
from onnxite.ops.vision.sampling import grid_sample

onnx_op("ExpandDims", domain=DOMAIN)(unsqueeze)
onnx_op("GatherND", domain=DOMAIN)(gather_nd)
onnx_op("GridSample", domain=DOMAIN)(grid_sample)
onnx_op("Pad", domain=DOMAIN)(pad)
onnx_op("Trilu", domain=DOMAIN)(trilu)


@onnx_op("Range", domain=DOMAIN)
def range_with_default_step(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return arange(start, limit, constant(1, start.dtype) if delta is None else delta)


@onnx_op("Unique", domain=DOMAIN)
def unique_as_met(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    require(x.rank == 1, "expected a vector", x)
    values, _, places, counts = unique(x, sorted=False)
    return values, view(places, x.shape), counts


@onnx_op("SampleOp", domain=DOMAIN)
def echo(x: Tensor) -> Tensor:
    return x
