"""Operators on truth values and on bits."""

from __future__ import annotations

from onnxite.graph import Tensor, operate, require
from onnxite.ops.elementwise.arithmetic import binary
from onnxite.ops.elementwise.unary import unary
from onnxite.ops.registry import onnx_op

logical_not = unary("Not", "not")
logical_and = binary("And", "and")
logical_or = binary("Or", "or")
logical_xor = binary("Xor", "xor")
bitwise_not = unary("BitwiseNot", "not", since=18)
bitwise_and = binary("BitwiseAnd", "and", since=18)
bitwise_or = binary("BitwiseOr", "or", since=18)
bitwise_xor = binary("BitwiseXor", "xor", since=18)


@onnx_op("BitShift", since=11)
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"unknown direction {direction!r}")
    return operate("shl" if direction == "LEFT" else "shr", x, amount)
