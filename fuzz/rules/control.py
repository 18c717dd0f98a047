"""Branches and loops, whose bodies read the values around them."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, NodeProto, helper

from fuzz.judge import Noise, need
from fuzz.program import EXACT, RUNS, Draft, Value
from fuzz.rules.registry import RULES, least, rule

# No thresholds: the judge cannot see what rounding does inside a body.
_BODY_RULES = ("activation", "arithmetic", "matmul", "concat", "slice_", "transpose", "softmax")
_BODY_RULES += ("scatter", "reshape")


def _grown(g: Draft, x: Value) -> Value:
    for _ in range(g.randint(0, 3)):
        with g.attempt():
            y = RULES[g.choice(_BODY_RULES)].grow(g, x)
            need(y.rank == x.rank)
            x = y
    return x


def _graph(nodes: list[NodeProto], inputs: list[Value], outputs: list[Value]) -> GraphProto:
    def declared(x: Value):
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        return helper.make_tensor_value_info(x.name, element, [None] * x.rank)

    return helper.make_graph(nodes, "body", [*map(declared, inputs)], [*map(declared, outputs)])


def _parameter(g: Draft, dtype: np.dtype, arrays: list, noise: list[Noise]) -> Value:
    """An input of a body, with the values that it has on the first trip."""
    name = g.name()
    g.values[name] = Value(name, dtype, arrays, noise)
    return g.values[name]


@rule(2)
def branch(g: Draft, x: Value) -> Value:
    arms = {}
    for name in ("then_branch", "else_branch"):
        with g.subgraph() as nodes:
            arms[name] = _graph(nodes, [], [g.op("Identity", _grown(g, x))])
    return g.op("If", g.input([run % 2 for run in range(RUNS)], bool), **arms)


@rule(2)
def loop(g: Draft, x: Value) -> Value:
    with g.subgraph() as nodes:
        trip, going = (_parameter(g, v.dtype, [v] * RUNS, EXACT) for v in map(np.array, (0, True)))
        state = _parameter(g, x.dtype, x.arrays, x.noise)
        going_on = g.op("Less", trip, g.constant(2)) if g.flag() else g.op("Identity", going)
        results = [g.op("Identity", _grown(g, state)) for _ in range(g.randint(1, 2))]
        need(len(results) == 1 or results[0].shape == x.shape)  # a scan output keeps its shape
        body = _graph(nodes, [trip, going, state], [going_on, *results])
    # With no trips, the shape of a scan output is open.
    trips = g.input([g.randint(len(results) - 1, 4) for _ in range(RUNS)])
    return g.choice(g.ops("Loop", len(results), trips, g.constant(True, bool), x, body=body))


@rule(0.5)
def loop_that_gains_rank(g: Draft, x: Value) -> Value:
    need(x.is_single and x.rank < 4)
    with g.subgraph() as nodes:
        trip, going = (_parameter(g, v.dtype, [v] * RUNS, EXACT) for v in map(np.array, (0, True)))
        state = _parameter(g, x.dtype, x.arrays, x.noise)
        wider = g.op("Add", state, g.weight([g.randint(1, 3), *[1] * x.rank], x.dtype))
        body = _graph(nodes, [trip, going, state], [g.op("Identity", going), wider])
    for value in (body.input[2], body.output[1]):
        value.type.tensor_type.ClearField("shape")
    trips = g.input([g.randint(1, 3) for _ in range(RUNS)])
    return g.op("Loop", trips, g.constant(True, bool), x, body=body)


@rule()
def scan(g: Draft, x: Value) -> Value:
    need(x.rank > 1 and x.is_float and least(x.shape[0]) > 0 and not x.has_outliers)
    with g.subgraph() as nodes:
        state, item = (_parameter(g, x.dtype, [a[0] for a in x.arrays], x.noise) for _ in range(2))
        total = g.op("Tanh", g.op("Add", state, item))
        body = _graph(nodes, [state, item], [total, g.op("Identity", _grown(g, total))])
    ways = {f"scan_{side}_directions": [g.flag()] for side in ("input", "output")}
    start = g.like(x.shape[1:], x.dtype)
    return g.choice(g.ops("Scan", 2, start, x, body=body, num_scan_inputs=1, **ways))
