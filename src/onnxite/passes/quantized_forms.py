"""Recognising a dequantized value by its structure, whichever operator it came from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxite.dtypes import DType, float32, int8, int32, uint8
from onnxite.graph import Read, nodes
from onnxite.symbolic import (
    Expr,
    Reduce,
    Scalar,
    apply,
    as_expr,
    bitcast,
    cast,
    const,
    find,
    is_op,
    rewriter,
)

LONGEST_EXACT_SUM = 2**31 // 255**2  # terms; a float sum must not wrap where an int32 one does


class Dequantized(NamedTuple):
    """The value (code - zero) * scale, of a code of at most 8 bits."""

    code: Expr
    zero: Expr  # int32, or float32 if it may have a fraction
    scale: Expr  # float32


def _uniform(node: Expr) -> Expr | None:
    if not isinstance(node, Read) or node.tensor.constant is None:
        return None
    values = np.asarray(node.tensor.constant)
    return const(values.flat[0], node.dtype) if (values == values.flat[0]).all() else None


def with_uniform_zero(value: Dequantized) -> Dequantized:
    """Symmetric weights often come with a whole tensor of equal zero points."""
    return value._replace(zero=rewriter(_uniform)(value.zero))


def dequantized(value: Expr) -> Dequantized | None:
    """A float32 or int32 value in its parts. Those that it lacks are neutral."""
    if value.dtype not in (float32, int32):
        return None
    scale = as_expr(1.0)
    if value.dtype is float32 and is_op(value, "mul"):
        value, scale = value.args
    if is_op(value, "cast") and value.args[0].dtype is int32:
        value = value.args[0]
    value, zero = value.args if is_op(value, "sub") else (value, const(0, int32))
    if not is_op(value, "cast"):
        return None
    code = value.args[0]
    return (
        Dequantized(code, zero, scale) if code.dtype.is_integer and code.dtype.bits <= 8 else None
    )


def scaled_sum(total: Expr, scale: Expr, offset: Scalar = 0.0) -> Expr:
    """An integer sum as the float one that it stands for, whose own rounding is given up."""
    return apply("fma", cast(total, float32), scale, as_expr(offset))


def is_scaled_sum(value: Expr) -> bool:
    is_cast = is_op(value, "fma") and is_op(value.args[0], "cast")
    return is_cast and any(total.dtype is int32 for total in find(Reduce, value.args[0]))


def in_steps(value: Expr, inverse_step: Expr) -> Expr:
    """On its way to a code that the model never asked for, and so may round in any way."""
    return apply("fma", value, inverse_step, as_expr(0.0))


def is_in_steps(value: Expr) -> bool:
    return is_op(value, "fma") and value.args[2] is as_expr(0.0)


def flipped(code: Expr, dtype: DType) -> Expr:
    """An int8 plus 128 as uint8, or the reverse."""
    return bitcast(bitcast(code, uint8) ^ 128, dtype)


def is_decoding(node: nodes.Compute) -> bool:
    """Whether it only widens a tensor of codes, which is cheaper to repeat than to store."""
    body, reads = node.body, find(Read, node.body)
    if find(Reduce, body) or any(index.reads for read in reads for index in read.args):
        return False
    if found := dequantized(body):
        return isinstance(found.code, Read)
    if len(reads) != 1 or {reads[0].dtype, body.dtype} != {int8, uint8}:
        return False
    return body is flipped(reads[0], body.dtype)
