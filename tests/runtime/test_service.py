"""What a long-running service needs: memory given back, and runs that leave an event loop free."""

import asyncio

import numpy as np
import pytest

import onnxite
from onnxite.runtime.abi import Context
from support.texts import parsed

HUGE, SMALL = np.ones((600_000, 16), np.float32), np.ones((4, 16), np.float32)
ENDLESS = """g (int64 trips, float x) => (float y) {
    y = Loop(trips, , x) <body = b (int64 i, bool c, float v) => (bool d, float w) {
        d = Identity(c)
        w = Sin(v)
    }>
}"""


def held(model):
    return sum(frame.context[Context.MEMORY] for frame in model._variants.first._idle)


@pytest.fixture
def model():
    graph = """g (float[n, 16] x) => (float[n, 16] y) <int64 down = {0}, int64 along = {1}> {
        first = CumSum(x, down)
        y = CumSum(first, along)
    }"""
    return onnxite.compile(parsed(graph))


@pytest.mark.parametrize("timeout", [None, 60])
def test_smaller_runs_give_back_what_a_huge_one_took(model, timeout):
    want = model(SMALL)
    for _ in range(20):
        model.run({"x": HUGE[:300_000]}, timeout=timeout)
    assert held(model) > HUGE.nbytes / 3
    results = [model.run({"x": SMALL}, timeout=timeout) for _ in range(20)]
    assert held(model) < 1 << 20
    assert all(np.array_equal(*result.values(), want) for result in results)


def test_trim_gives_it_back_at_once(model):
    want = model(HUGE)
    model.trim()
    assert held(model) == 0
    np.testing.assert_array_equal(model(HUGE), want)


def test_a_run_leaves_the_event_loop_free_and_ends_when_it_is_cancelled():
    model, x = onnxite.compile(parsed(ENDLESS)), np.float32(1)

    async def serve():
        endless = asyncio.create_task(model.run_async({"trips": 2**62, "x": x}))
        answer = await model.run_async({"trips": 1, "x": x})
        assert not endless.done()
        endless.cancel()
        with pytest.raises(onnxite.RunError, match="timeout"):
            await model.run_async({"trips": 2**62, "x": x}, timeout=0.01)
        return answer

    assert asyncio.run(serve())["y"] == pytest.approx(np.sin(x))  # it waits for every thread
