"""Broadcasting, where a symbolic dimension may turn out to be 1."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from onnxite.graph.primitives import compute, named_if_long
from onnxite.graph.tensor import Tensor
from onnxite.graph.tracer import require
from onnxite.symbolic import Dim, Expr, Scalar, Shape, apply, as_dim, as_index, clamp, equal
from onnxite.symbolic.memo import memoized


def broadcast_shapes(shapes: Sequence[Sequence[Dim]], *about: Tensor) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for i, b in enumerate(shape, len(result) - len(shape)):
            fits, size = _broadcast(result[i], b)
            require(fits, "the shapes do not broadcast", *about)
            result[i] = named_if_long(size)
    return tuple(result)


@memoized
def _broadcast(a: Dim, b: Dim) -> tuple[Expr, Dim]:
    fits = equal(a, b) | equal(a, 1) | equal(b, 1)
    return fits, as_dim(apply("broadcast", as_index(a), as_index(b)))


def broadcast_index(own: Sequence[Dim], shape: Sequence[Dim], at: Sequence[Expr]) -> list[Expr]:
    """Where element `at` of `shape` lies in a tensor of shape `own` that is broadcast to it."""
    skip = len(shape) - len(own)
    return [
        index if size == full else index * clamp(size - 1, 0, 1)
        for size, full, index in zip(own, shape[skip:], at[skip:], strict=True)
    ]


def broadcast_read(x: Tensor, shape: Sequence[Dim], at: Sequence[Expr]) -> Expr:
    return x[broadcast_index(x.shape, shape, at)]


def require_broadcasts(x: Tensor, shape: Sequence[Dim], *about: Tensor) -> None:
    """Require that `x` broadcasts to `shape` without widening it."""
    message = "an operand does not broadcast to the result's shape"
    require(x.rank <= len(shape), message, x, *about)
    for own, full in zip(reversed(x.shape), reversed(shape), strict=False):
        require(equal(own, full) | equal(own, 1), message, x, *about)


def elementwise(function: Callable[..., Scalar], *operands: Tensor | Scalar) -> Tensor:
    """`function` of the operands' elements, broadcast against each other."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = broadcast_shapes([x.shape for x in tensors], *tensors)

    def element(*at: Expr) -> Scalar:
        return function(
            *[broadcast_read(x, shape, at) if isinstance(x, Tensor) else x for x in operands]
        )

    return compute(shape, element)


def operate(kind: str, *operands: Tensor | Scalar) -> Tensor:
    """One kind of scalar operation on whole tensors."""
    return elementwise(partial(apply, kind), *operands)
