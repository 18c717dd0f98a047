"""Maps and reductions."""

from __future__ import annotations

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from fuzz.judge import magnitude, need
from fuzz.program import Draft, Value
from fuzz.rules.registry import broadcastable, least, rule, some_axes

_FUNCTIONS = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid "
    "HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Round Selu Shrink Sigmoid Sign Sin "
    "Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu"
)
_REDUCTIONS = "Sum Sum Mean Mean Max Max Min Prod L1 L2 LogSum LogSumExp SumSquare"
_TYPES = "f4 f4 f4 f4 f8 f2 f2 bfloat16 i8 i4 i4 i2 i1 u1 u2 u4 u8 b1"


@rule(5)
def activation(g: Draft, x: Value) -> Value:
    return g.op(g.choice(["Relu", "Relu", "Neg", "Abs", "Sigmoid", "Tanh", "LeakyRelu"]), x)


@rule(3)
def function(g: Draft, x: Value) -> Value:
    if not x.is_float:
        return g.op(g.choice(["Abs", "Neg", "Sign", "BitwiseNot", "Not", "Identity"]), x)
    op = g.choice(_FUNCTIONS.split())
    if op in ("Log", "Sqrt", "Reciprocal", "Acosh") and g.chance(0.8):
        x = g.op("Add", g.op("Abs", x), g.constant(1.5, x.dtype))
    return g.op(op, x, approximate="tanh" if op == "Gelu" and g.flag() else None)


@rule(8)
def arithmetic(g: Draft, x: Value) -> Value:
    pair = [x, g.like(broadcastable(g, x.shape), x.dtype)]
    g.shuffle(pair)
    if x.dtype == bool:
        return g.op(g.choice(["And", "Or", "Xor"]), *pair)
    bitwise = [] if x.is_float else ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]
    return g.op(g.choice(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", *bitwise]), *pair)


@rule(3)
def join_earlier(g: Draft, x: Value) -> Value:
    """A residual connection, where the shapes happen to fit."""
    others = [y for y in g.pool if y is not x and y.dtype == x.dtype and y.rank == x.rank]
    need(others)
    return g.op(g.choice(["Add", "Mul", "Sub"]), x, g.choice(others))


@rule(2)
def division(g: Draft, x: Value) -> Value:
    need(x.dtype != bool)
    other = g.like(broadcastable(g, x.shape, widen=False), x.dtype)
    if x.is_float:
        op = g.choice(["Div", "Div", "Pow", "PRelu"])
        if op == "Pow":
            return g.op(op, x, g.operand(g.choice([2, 2, 3, 1, 0, 0.5, -1, 1.5]), x.dtype))
        return g.op(op, x, g.op("Add", g.op("Abs", other), g.constant(0.5, x.dtype)))
    positive = g.op("Max", other, g.constant(g.randint(1, 9), x.dtype))
    by = g.op("Neg", positive) if x.dtype.kind == "i" and g.flag() else positive
    return g.op("Div", x, by) if g.flag() else g.op("Mod", x, by, fmod=g.flag())


@rule()
def variadic(g: Draft, x: Value) -> Value:
    others = [g.like(broadcastable(g, x.shape), x.dtype) for _ in range(g.randrange(4))]
    return g.op(g.choice(["Sum", "Mean", "Max", "Min"]), x, *others)


@rule(2)
def choice(g: Draft, x: Value) -> Value:
    a, b = (g.like(broadcastable(g, x.shape), x.dtype) for _ in range(2))
    comparison = g.choice(["Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"])
    test = g.op(comparison, x, a) if g.flag() else g.like(broadcastable(g, x.shape), bool)
    return g.op("Where", test, *g.sample([x, b], 2))


@rule()
def clip(g: Draft, x: Value) -> Value:
    low, high = (g.operand(n, x.dtype) if g.chance(0.8) else None for n in (g.flag(), 2))
    return g.op("Clip", x, low, high)


@rule(2)
def cast(g: Draft, x: Value) -> Value:
    to = np.dtype(g.choice(_TYPES.split()))
    if x.is_float and to.kind in "iu":  # out of range, the result is undefined
        need(all(magnitude(a) < 127 and (to.kind == "i" or (a >= 0).all()) for a in x.arrays))
    return g.op("Cast", x, to=np_dtype_to_tensor_dtype(to))


@rule(5)
def reduction(g: Draft, x: Value) -> Value:
    op = g.choice(_REDUCTIONS.split())
    need(x.is_float or (op in ("Sum", "Max", "Min", "L1") and x.dtype.itemsize >= 4))
    need(op in ("Sum", "Max", "Min", "L1") or all(a.size for a in x.arrays))
    if op == "LogSum":
        x = g.op("Add", g.op("Abs", x), g.constant(1, x.dtype))
    axes = g.constant(some_axes(g, x.rank)[: g.choice([1, 2, 9])]) if g.chance(0.9) else None
    return g.op(f"Reduce{op}", x, axes, keepdims=int(g.chance(0.6)))


@rule(3)
def statistic(g: Draft, x: Value) -> Value:
    """A reduction, broadcast back over what it came from."""
    need(all(a.size for a in x.arrays) and x.is_float)
    axes = g.constant(some_axes(g, x.rank)[:2])
    reduced = g.op(g.choice(["ReduceMean", "ReduceMax", "ReduceSum"]), x, axes)
    return g.op(g.choice(["Sub", "Mul"]), x, activation(g, reduced) if g.flag() else reduced)


@rule()
def position(g: Draft, x: Value) -> Value:
    axis = g.axis(x.rank)
    need(least(x.shape[axis]) > 0)
    op = g.choice(["ArgMax", "ArgMin", "Hardmax", "TopK"])
    if op == "TopK":
        k = g.operand([g.randint(1, least(x.shape[axis]))])
        return g.choice(g.ops(op, 2, x, k, axis=axis, largest=g.flag()))
    if op == "Hardmax":
        return g.op(op, x, axis=axis)
    return g.op(op, x, axis=axis, keepdims=g.flag(), select_last_index=g.flag())


@rule()
def running_sum(g: Draft, x: Value) -> Value:
    return g.op("CumSum", x, g.operand(g.axis(x.rank)), exclusive=g.flag(), reverse=g.flag())
