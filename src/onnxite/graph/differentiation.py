"""Reverse-mode differentiation of what has been traced, by the formulas of its elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnxite import symbolic as sym
from onnxite.errors import UnsupportedError
from onnxite.graph import nodes
from onnxite.graph.primitives import compute, define, widened_if_half
from onnxite.graph.tensor import Read, Tensor, as_declared
from onnxite.graph.tracer import current
from onnxite.symbolic import Expr, Op, Reduce, Scalar, Var, apply, extent_of


def _share(wins: Expr, a: Expr, b: Expr) -> list[Scalar]:
    one = sym.const(1, a.dtype)
    first = sym.select(sym.equal(a, b), one / 2, sym.select(wins, one, 0))
    return [first, 1 - first]


# The derivatives of a result `y` with respect to each operand.
_SLOPES: dict[str, Callable[..., Sequence[Scalar]]] = {
    "add": lambda y, a, b: [1, 1],
    "sub": lambda y, a, b: [1, -1],
    "mul": lambda y, a, b: [b, a],
    "div": lambda y, a, b: [1 / b, -y / b],
    "rem": lambda y, a, b: [1, -apply("trunc", a / b)],
    "fma": lambda y, a, b, c: [b, a, 1],
    "min": lambda y, a, b: _share(a < b, a, b),
    "max": lambda y, a, b: _share(a > b, a, b),
    "pow": lambda y, a, b: [b * apply("pow", a, b - 1), y * apply("log", a)],
    "neg": lambda y, x: [-1],
    "cast": lambda y, x: [1],
    "abs": lambda y, x: [sym.cast(x > 0, x.dtype) - sym.cast(x < 0, x.dtype)],
    "sqrt": lambda y, x: [0.5 / y],
    "exp": lambda y, x: [y],
    "expm1": lambda y, x: [y + 1],
    "log": lambda y, x: [1 / x],
    "log1p": lambda y, x: [1 / (1 + x)],
    "erf": lambda y, x: [apply("exp", -x * x) * (2 / math.sqrt(math.pi))],
    "sin": lambda y, x: [apply("cos", x)],
    "cos": lambda y, x: [-apply("sin", x)],
    "tan": lambda y, x: [1 + y * y],
    "asin": lambda y, x: [1 / apply("sqrt", 1 - x * x)],
    "acos": lambda y, x: [-1 / apply("sqrt", 1 - x * x)],
    "atan": lambda y, x: [1 / (1 + x * x)],
    "sinh": lambda y, x: [apply("cosh", x)],
    "cosh": lambda y, x: [apply("sinh", x)],
    "tanh": lambda y, x: [1 - y * y],
    "asinh": lambda y, x: [1 / apply("sqrt", x * x + 1)],
    "acosh": lambda y, x: [1 / apply("sqrt", x * x - 1)],
    "atanh": lambda y, x: [1 / (1 - x * x)],
}
_STEPS = ("floor", "ceil", "trunc", "round")


@dataclass(frozen=True)
class _Flow:
    """For each value of `axes` at which `guards` hold, `weight` adds to the gradient at `read`."""

    read: Read
    weight: Expr
    axes: tuple[Var, ...]
    guards: tuple[Expr, ...]  # each may be evaluated only where those before it hold


def _fresh(axes: Sequence[Expr]) -> dict[Var, Var]:
    return {v: Var(v.name, extent=extent_of(v)) for v in axes if isinstance(v, Var)}


def _term_slope(total: Reduce, own: dict[Var, Var]) -> Scalar:
    """The derivative of a reduction with respect to its term at `own`. Ties share equally."""
    if total.combiner == "add":
        return 1
    if total.combiner == "mul":
        is_own = sym.all_of(sym.equal(v, w) for v, w in own.items())
        return sym.reduce_over("mul", sym.select(is_own, 1, total.body), total.axes)
    wins = sym.cast(sym.equal(total.body, total), total.dtype)
    return sym.substitute(wins, own) / sym.reduce_over("add", wins, total.axes)


def _flows(
    root: Expr, weight: Expr, axes: tuple[Var, ...], guards: tuple[Expr, ...], varied: set[Tensor]
) -> Iterator[_Flow]:
    weights = {root: weight}
    while weights:
        node = max(weights, key=lambda e: e.serial)  # a node is newer than its operands
        weight = weights.pop(node)
        if not node.dtype.is_float or varied.isdisjoint(r.tensor for r in sym.find(Read, node)):
            continue
        if isinstance(node, Read):
            if node.tensor in varied:
                yield _Flow(node, weight, axes, guards)
        elif isinstance(node, Reduce):
            own = _fresh(node.axes)
            term, scaled = sym.substitute(node.body, own), weight * _term_slope(node, own)
            yield from _flows(term, scaled, (*axes, *own.values()), guards, varied)
        elif isinstance(node, Op) and node.kind in ("select", "branch"):
            test, then, otherwise = node.args
            yield from _flows(then, weight, axes, (*guards, test), varied)
            yield from _flows(otherwise, weight, axes, (*guards, ~test), varied)
        elif isinstance(node, Op) and node.kind in _SLOPES:
            for arg, slope in zip(node.args, _SLOPES[node.kind](node, *node.args), strict=True):
                if arg.dtype.is_float:
                    part = sym.cast(weight * slope, arg.dtype)
                    weights[arg] = weights[arg] + part if arg in weights else part
        elif not (isinstance(node, Op) and node.kind in _STEPS):
            raise UnsupportedError(f"{getattr(node, 'kind', node)} cannot be differentiated")


def _gathered(flow: _Flow, at: Sequence[Expr]) -> Expr:
    """All that flows to one element. An index is solved for an axis where it can be, and otherwise
    the axis is searched.
    """
    free, solved, inside = list(flow.axes), dict[Var, Expr](), list[Expr]()
    bounding = {v for axis in flow.axes for v in extent_of(axis).free}
    tests = list(flow.guards)

    def resolved(expr: Expr) -> Expr:
        for axis, value in solved.items():
            expr = sym.substitute(expr, {axis: value})
        return expr

    for index, wanted in zip(flow.read.args, at, strict=True):
        index = resolved(index)
        steps = {v: sym.stride(index, v) for v in free if v in index.free and v not in bounding}
        known = {v: s.value for v, s in steps.items() if isinstance(s, sym.Const) and s.value}
        if index.reads or not known:
            tests.append(sym.equal(index, wanted))
            continue
        axis = max(known, key=lambda v: sym.estimate(extent_of(v)))
        step = abs(known[axis])
        distance = (wanted - index + axis * known[axis]) * (known[axis] // step)
        solved[axis] = distance // step
        inside.append(sym.equal(distance % step, 0) & sym.within(solved[axis], extent_of(axis)))
        free.remove(axis)
    total = resolved(flow.weight)
    for test in reversed([*inside, *tests]):
        total = sym.branch(resolved(test), total, 0)
    wide = sym.cast(total, total.dtype.wide)
    for axis in reversed(free):
        wide = sym.reduce_over("add", wide, [axis])
    return sym.cast(wide, total.dtype)


def _backward(
    node: nodes.Node, gradient: Tensor, varied: set[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The parts of its inputs' gradients that come through the node."""
    if isinstance(node, nodes.Compute):
        own = _fresh(node.axes)
        at = [sym.substitute(axis, own) for axis in node.axes]
        body = sym.substitute(node.body, own)
        for flow in _flows(body, gradient[at], tuple(own.values()), (), varied):
            x = flow.read.tensor
            yield x, compute(x.shape, lambda *at, flow=flow: _gathered(flow, at))
    elif isinstance(node, nodes.Concat):
        offset, axis = sym.as_index(0), node.axis
        for x in node.operands:
            moved = lambda *at, by=offset: gradient[[*at[:axis], at[axis] + by, *at[axis + 1 :]]]
            yield x, compute(x.shape, moved)
            offset += x.shape[axis]
    else:
        raise UnsupportedError(f"{', '.join(node.origins)} cannot be differentiated")


def gradients(function: Callable[[list[Tensor]], Tensor], xs: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of the sum of `function(xs)` with respect to each of `xs`."""
    tracer = current()
    # Copies, so that nothing folds away and a tensor given twice is two variables.
    copies = [define(x.shape, lambda *at, x=x: x[at]) for x in map(widened_if_half, xs)]
    tape = tracer.blocks[-1].nodes
    tape += copies
    variables, start = [copy.output for copy in copies], len(tape)
    given = [as_declared(v, x.dtype) for v, x in zip(variables, xs, strict=True)]
    y, varied = widened_if_half(function(given)), set(variables)
    forward = tape[start:]
    for node in forward:
        inner = list(nodes.Region((node,), ()).walk())
        used = [x for n in inner for x in n.inputs()]
        used += [x for n in inner for region in n.regions for x in region.results]
        if not varied.isdisjoint(used):
            varied.update(x for x in node.outputs if x.dtype.is_float)

    def filled(x: Tensor, value: int) -> Tensor:
        return compute(x.shape, lambda *_: sym.const(value, x.dtype))

    found = {y: filled(y, 1)}
    for node in reversed(forward):
        for output in node.outputs:
            if output in found and output in varied:
                for x, part in _backward(node, found[output], varied):
                    found[x] = found[x] + part if x in found else part
    totals = (found[v] if v in found else filled(v, 0) for v in variables)
    return [as_declared(total, x.dtype) for total, x in zip(totals, xs, strict=True)]
