"""Distances and inverses."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import float64
from onnxite.graph import Tensor, Writable, compute, handwritten, operate, require, same
from onnxite.loops import Builder
from onnxite.ops.microsoft import DOMAIN
from onnxite.ops.movement.reshaping import view
from onnxite.ops.products.matrices import raise_pivot
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted
from onnxite.symbolic import Expr, product


@onnx_op("CDist", domain=DOMAIN)
def distances(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    """From each row of `a` to each of `b`. A matrix product would lose those of near neighbours."""
    require(metric in ("sqeuclidean", "euclidean"), f"the metric {metric!r} is unknown")
    require(a.rank == b.rank == 2, "expected matrices", a, b)
    require(a.dtype is b.dtype and a.dtype.is_float, "expected floats of one type", a, b)
    length = same(a.shape[1], b.shape[1], "the rows differ in length", a, b)

    def squared(i: Expr, j: Expr) -> Expr:
        return sym.reduce("add", [length], lambda k: (a[i, k] - b[j, k]) * (a[i, k] - b[j, k]))

    y = compute([a.shape[0], b.shape[0]], squared)
    return operate("sqrt", y) if metric == "euclidean" else y


@onnx_op("Inverse", domain=DOMAIN)
def inverse(x: Tensor) -> Tensor:
    """By Gauss-Jordan elimination with partial pivoting, in float64.

    Open in the spec: a singular matrix gives infinities and NaNs.
    """
    require(x.rank >= 2 and x.dtype.is_float, "expected matrices of floats", x)
    n, count = same(x.shape[-1], x.shape[-2], "expected square matrices", x), product(x.shape[:-2])
    matrices = view(converted(x, float64), [count, n, n])

    def beside_identity(task: Expr, i: Expr, j: Expr) -> Expr:
        return sym.branch(j < n, matrices[task, i, j], sym.cast(sym.equal(j - n, i), float64))

    def write(b: Builder, task: Expr, m: Writable) -> None:
        with b.loop(n) as k:
            raise_pivot(b, m, task, k, n, 2 * n)
            pivot = b.let(m[task, k, k])
            with b.loop(2 * n, start=k) as j:
                m[task, k, j] = m[task, k, j] / pivot
            with b.loop(n) as i, b.when(~sym.equal(i, k)):
                factor = b.let(m[task, i, k])
                with b.loop(2 * n, start=k) as j:
                    m[task, i, j] = m[task, i, j] - factor * m[task, k, j]

    start = compute([count, n, 2 * n], beside_identity)
    (done,) = handwritten(write, [start], tasks=count, work=2 * n * n * n)
    right = compute([count, n, n], lambda task, i, j: done[task, i, n + j])
    return view(converted(right, x.dtype), x.shape)
