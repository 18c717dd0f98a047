"""The memory plan never gives two live tensors the same bytes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxite
from onnxite import ops
from onnxite.api import compile_with
from onnxite.lowering.memory import Slots
from onnxite.target.costs import MemoryCosts

repeatable = settings(deadline=None, derandomize=True, database=None)
picks = st.integers(0, 99)


@repeatable
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 10**7)), max_size=40))
def test_a_slot_has_one_holder_and_the_peak_covers_all_that_are_live(steps):
    slots, live, most = Slots(2, MemoryCosts()), {}, 0
    for releases, number in steps:
        if releases and live:
            slots.release(slot := list(live)[number % len(live)])
            del live[slot]
            continue
        slot = slots.acquire(number)
        assert slot not in live and slots.scratch < slot < len(slots)
        slots.holds(slot, number)
        live[slot] = number
        most = max(most, sum(live.values()))
    assert int(slots.peak()) >= most


def wired(steps, kept, x, join):
    """Each step reads any two earlier tensors, so lifetimes overlap in every way."""
    made = [x]
    for joins, first, second in steps:
        a, b = made[first % len(made)], made[second % len(made)]
        if joins and a.shape[0] + b.shape[0] <= 24:
            made.append(join([a, b]))
        else:
            made.append(a * 3 + (b if a.shape[0] == b.shape[0] else 1))
    return (made[-1], *[made[k % len(made)] for k in kept])


@settings(repeatable, max_examples=20)
@given(
    st.lists(st.tuples(st.booleans(), picks, picks), min_size=4, max_size=12),
    st.lists(picks, max_size=3),
    st.booleans(),
)
def test_no_tensor_is_overwritten_while_it_is_needed(steps, kept, optimize):
    join = lambda parts: ops.concat(*parts, axis=0)
    graph = onnxite.trace(lambda x: wired(steps, kept, x, join), x="i32[2, n]")
    model = compile_with(graph, optimize=optimize, checked=True, cache=False)
    for n in (9, 0, 40, 1):
        x = np.arange(2 * n, dtype=np.int32).reshape(2, n)
        wanted = wired(steps, kept, x, np.concatenate)
        for got, want in zip(model.run({"x": x}).values(), wanted, strict=True):
            np.testing.assert_array_equal(got, want)
