"""Matrix products and determinants."""

from __future__ import annotations

from onnxite import symbolic as sym
from onnxite.dtypes import float64
from onnxite.graph import (
    Tensor,
    Writable,
    broadcast_index,
    broadcast_read,
    broadcast_shapes,
    compute,
    handwritten,
    require,
    require_broadcasts,
    same,
)
from onnxite.loops import Builder
from onnxite.ops.movement.reshaping import transpose, view
from onnxite.ops.registry import onnx_op
from onnxite.ops.support.operands import converted, require_all, widened
from onnxite.symbolic import Dim, Expr, product


@onnx_op("MatMul")
@widened
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product as NumPy has it: leading axes broadcast, and vectors are allowed."""
    require(a.rank > 0 and b.rank > 0, "an operand is a scalar", a, b)
    require(a.dtype is b.dtype, "the types differ", a, b)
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
    opset: int = 13,
) -> Tensor:
    """Open in the spec: a fractional `alpha` or `beta` scales integers in float64, and the result
    is truncated. Before opset 29, a vector `A` is a matrix of one row.
    """
    require(a.rank > 0 and b.rank == 2, "expected a tensor and a matrix", a, b)
    if a.rank == 1 and opset < 29:
        a = view(a, [1, *a.shape])
    if transA and a.rank > 1:
        a = transpose(a, [*range(a.rank - 2), a.rank - 1, a.rank - 2])
    y = matmul(a, transpose(b) if transB else b)
    addend = None if beta == 0 else c
    if addend is not None:
        require_broadcasts(addend, y.shape, y)
    is_exact = float(alpha).is_integer() and (addend is None or float(beta).is_integer())
    work = y.dtype if y.dtype.is_float or is_exact else float64

    def element(*at: Expr) -> Expr:
        total = sym.cast(y[at], work) * alpha
        if addend is not None:
            total += sym.cast(broadcast_read(addend, y.shape, at), work) * beta
        return sym.cast(total, y.dtype)

    return compute(y.shape, element)


@onnx_op("GroupedMatMul", since=29)
@widened
def grouped_matmul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: bool = False
) -> Tensor:
    """Each row of x times each of the matrices that its row of `groups` selects."""
    require(
        (x.rank, weights.rank, groups.rank) == (2, 3, 2), "the ranks are wrong", x, weights, groups
    )
    w = transpose(weights, [0, 2, 1]) if transB else weights
    count, inner, columns = w.shape
    same(x.shape[1], inner, "inner dimensions differ", x, weights)
    same(x.shape[0], groups.shape[0], "the numbers of rows differ", x, groups)
    require_all(groups, lambda g: sym.within(sym.as_index(g), count), "a group is out of range", w)
    if bias is not None:
        fits = bias.rank == 2 and sym.all_of(map(sym.equal, bias.shape, (count, columns)))
        require(fits, "expected a bias for each group and column", bias, weights)

    def element(m: Expr, s: Expr, n: Expr) -> Expr:
        total = sym.reduce("add", [inner], lambda k: x[m, k] * w[groups[m, s], k, n])
        return total if bias is None else total + bias[groups[m, s], n]

    return compute((*groups.shape, columns), element)


def raise_pivot(b: Builder, m: Writable, task: Expr, k: Expr, rows: Dim, columns: Dim) -> Expr:
    """Swap row `k` with the one from there on that is largest in column `k`, and say which."""
    best = b.variable(0, "best")
    b.assign(best, k)
    with b.loop(rows, start=k + 1) as i:
        entry = m[task, i, k]
        with b.when((abs(entry) > abs(m[task, best, k])) | sym.is_nan(entry)):
            b.assign(best, i)
    with b.loop(columns, start=k) as j:
        displaced = b.let(m[task, k, j])
        m[task, k, j] = m[task, best, j]
        m[task, best, j] = displaced
    return best


@onnx_op("Det", since=11)
def det(x: Tensor) -> Tensor:
    """By Gaussian elimination with partial pivoting, in float64."""
    require(x.rank >= 2, "expected matrices", x)
    n, count = same(x.shape[-1], x.shape[-2], "expected square matrices", x), product(x.shape[:-2])

    def write(b: Builder, task: Expr, m: Writable, result: Writable) -> None:
        total = b.variable(sym.const(1, float64), "total")
        with b.loop(n) as k:
            best = raise_pivot(b, m, task, k, n, n)
            pivot = b.let(m[task, k, k])
            b.assign(total, total * sym.select(sym.equal(best, k), pivot, -pivot))
            with b.loop(n, start=k + 1) as i:
                factor = b.let(sym.select(sym.equal(pivot, 0), 0, m[task, i, k] / pivot))
                with b.loop(n, start=k + 1) as j:
                    m[task, i, j] = m[task, i, j] - factor * m[task, k, j]
        result[task] = total

    matrices = view(converted(x, float64), [count, n, n])
    _, results = handwritten(write, [matrices, (float64, [count])], tasks=count, work=n * n * n)
    return view(converted(results, x.dtype), x.shape[:-2])
