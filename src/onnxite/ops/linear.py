"""Matrix products."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.graph import (
    Tensor,
    broadcast_index,
    broadcast_read,
    broadcast_shapes,
    compute,
    require,
    require_broadcasts,
    same,
)
from onnxite.ops.operands import widened
from onnxite.ops.registry import onnx_op
from onnxite.ops.reshaping import transpose
from onnxite.symbolic import Expr


@onnx_op("MatMul")
@widened
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product as NumPy has it: leading axes broadcast, and vectors are allowed."""
    require(a.rank > 0 and b.rank > 0, "an operand is a scalar", a, b)
    inner = same(a.shape[-1], b.shape[-min(b.rank, 2)], "inner dimensions differ", a, b)
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]], a, b)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()

    def element(*at: Expr) -> Expr:
        row, column = at[len(batch) :][: len(rows)], at[len(batch) + len(rows) :]
        left, right = (broadcast_index(x.shape[:-2], batch, at[: len(batch)]) for x in (a, b))
        return sym.reduce("add", [inner], lambda k: a[*left, *row, k] * b[*right, k, *column])

    return compute((*batch, *rows, *columns), element)


@onnx_op("Gemm")
@widened
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    require(a.rank == 2 and b.rank == 2, "the operands must be matrices", a, b)
    y = matmul(transpose(a) if transA else a, transpose(b) if transB else b) * alpha
    if c is None or beta == 0:
        return y
    require_broadcasts(c, y.shape, y)
    return compute(y.shape, lambda *at: y[at] + broadcast_read(c, y.shape, at) * beta)
