"""Memory that passes from one tensor to another, in place of a copy."""

import numpy as np
import pytest

import onnxite
from onnxite import graph, ops
from onnxite.lowering.memory import Views
from onnxite.ops.movement.scatter import scatter_nd
from onnxite.ops.reductions.scans import cumsum
from support import assert_matches, compiled, random


def kernels(model, text):
    return [
        kernel
        for kernel in model._program.plan.kernels
        if text in kernel.result and kernel.schedule != "pointwise: "
    ]


def set_row(x, row, value):
    at = graph.compute([1, 1], lambda *_: row)
    return scatter_nd(x, at, graph.compute([1, x.shape[1]], lambda *_: value))


def test_a_reshape_costs_no_kernel():
    model, x = compiled(lambda x: cumsum(x, 1), x="f32[a, b]"), random(3, 5)
    assert_matches(model(x), x.cumsum(1))
    assert len(model._program.plan.kernels) == 1


@pytest.mark.parametrize("in_branch", [False, True])
def test_a_loop_updates_its_state_in_place(in_branch):
    def f(x):
        def body(trip, states):
            update = lambda: [set_row(states[0], trip, 7.0)]
            following = graph.cond(trip % 2 < 1, update, lambda: states) if in_branch else update()
            return True, following, []

        return graph.loop(body, [x], limit=x.shape[0])[0][0]

    model, x = compiled(f, x="f32[n, 40]"), random(5, 40)
    want = x.copy()
    want[:: 1 + in_branch] = 7
    for _ in range(2):
        assert_matches(model(x), want)
    assert len(kernels(model, "[n, 40]")) == 2  # the first copy, and the update


def test_what_is_read_again_is_not_updated_in_place():
    def f(x):
        def body(trip, states):
            updated = set_row(states[0], trip, 1.0)
            return True, [updated], [updated - states[0]]

        y = ops.exp(x)
        (last,), (changes,) = graph.loop(body, [y], limit=2)
        return set_row(last, 2, 0.0) + last + y, changes

    x = random(3, 40)
    y, (got, changes) = np.exp(x), compiled(f, x="f32[n, 40]")(x)
    assert_matches(got, np.stack([2 + y[0], 2 + y[1], 2 * y[2]]))
    assert_matches(changes, np.eye(2, 3, dtype=np.float32)[..., None] * (1 - y))


def test_a_scatter_may_read_the_tensor_that_it_updates():
    def f(x, at):
        y = ops.exp(x)
        return ops.neg(scatter_nd(y, at, y))

    x, at = random(4, 40), np.array([[1], [2], [3], [0]])
    model = onnxite.compile(onnxite.trace(f, x="f32[n, 40]", at="i64[n, 1]"))
    assert_matches(model(x, at), -np.roll(np.exp(x), 1, 0))


def test_a_long_chain_of_updates_shares_one_block():
    def f(x):
        for row in range(1100):
            x = set_row(x, row % 3, float(row))
        return x

    chain = onnxite.trace(f, x="f32[3, 400]")
    views, updates = Views(chain), [n.outputs[0] for n in chain.body.nodes if n.outputs]
    assert {views[x].root for x in updates} == set(chain.outputs)
