"""The one operator that takes a sparse tensor, which is dense by now."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.graph import Tensor, compute, require, same
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import transpose
from onnxite.ops.registry import onnx_op
from onnxite.symbolic import Expr


@onnx_op("SparseToDenseMatMul", domain=DOMAIN)
def sparse_product(
    a: Tensor, b: Tensor, *, alpha: float = 1.0, transA: bool = False, transB: bool = False
) -> Tensor:
    """Open in the spec: a zero of A adds nothing, even against infinity or NaN. Only a float32
    product is scaled by `alpha`.
    """
    require(a.rank == b.rank == 2 and a.dtype is b.dtype, "expected matrices of one type", a, b)
    left, right = transpose(a) if transA else a, transpose(b) if transB else b
    depth = same(left.shape[1], right.shape[0], "inner dimensions differ", a, b)

    def element(i: Expr, j: Expr) -> Expr:
        term = lambda k: sym.select(sym.equal(left[i, k], 0), 0, left[i, k] * right[k, j])
        return sym.reduce("add", [depth], term)

    y = compute([left.shape[0], right.shape[1]], element)
    return y * alpha if y.dtype.name == "float32" else y
