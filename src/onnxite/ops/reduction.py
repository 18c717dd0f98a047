"""Reductions over whole axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute
from onnxite.ops.operands import Integers, integers, widened, with_axes
from onnxite.ops.registry import onnx_op
from onnxite.symbolic import Combiner, Expr


def reduce(x: Tensor, combiner: Combiner, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    """Combine along static, non-negative axes."""
    kept = [i for i in range(x.rank) if keepdims or i not in axes]

    def element(*at: Expr) -> Expr:
        def term(*k: Expr) -> Expr:
            index = dict(zip(kept, at, strict=True)) | dict(zip(axes, k, strict=True))
            return x[[index[i] for i in range(x.rank)]]

        return sym.reduce(combiner, [x.shape[i] for i in axes], term)

    return compute([1 if i in axes else x.shape[i] for i in kept], element)


def average(x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    count = sym.product(x.shape[i] for i in axes)
    return reduce(x, "add", axes, keepdims) / sym.cast(count, x.dtype)


def _reduction(
    name: str, build: Callable[[Tensor, list[int], bool], Tensor]
) -> Callable[..., Tensor]:
    @onnx_op(name)
    @widened
    def operator(
        x: Tensor,
        axes: Integers | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Tensor:
        if axes is None or not integers(axes):
            axes = range(0 if noop_with_empty_axes else x.rank)
        return with_axes(axes, x.rank, lambda chosen: build(x, chosen, keepdims))

    operator.__doc__ = f"ONNX's {name}, over `axes` or else over all of them."
    return operator


reduce_sum = _reduction("ReduceSum", lambda x, axes, keep: reduce(x, "add", axes, keep))
reduce_max = _reduction("ReduceMax", lambda x, axes, keep: reduce(x, "max", axes, keep))
reduce_min = _reduction("ReduceMin", lambda x, axes, keep: reduce(x, "min", axes, keep))
reduce_mean = _reduction("ReduceMean", average)
