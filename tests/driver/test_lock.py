import gc
import weakref

import pytest

from onnxite import ops
from onnxite.driver.lock import compiling
from onnxite.dtypes import float32
from onnxite.graph import Tensor
from onnxite.symbolic import axis, rewriter, substitute
from support import compiled


@pytest.fixture(autouse=True)
def _collector_restored():
    threshold = gc.get_threshold()
    yield
    gc.set_threshold(*threshold)
    gc.enable()


@pytest.mark.parametrize("young", [0, 123])
def test_a_compile_leaves_the_collectors_settings_as_they_were(young):
    gc.set_threshold(young)
    before = gc.get_threshold()
    compiled(ops.relu, x="f32[3]")
    with pytest.raises(ZeroDivisionError):
        compiling.run(lambda: 1 / 0)
    assert gc.get_threshold() == before


def test_the_collector_is_idle_in_a_compile():
    with compiling:
        before = gc.get_stats()
        held = [[] for _ in range(50_000)]
        assert gc.get_stats() == before, len(held)


def test_a_setting_that_is_made_during_a_compile_stays():
    compiling.run(lambda: gc.set_threshold(456))
    assert gc.get_threshold()[0] == 456


def test_rewriting_leaves_no_cycle_that_would_pin_a_tensor():
    gc.disable()
    x, i = Tensor(float32, [9]), axis("i", 8)
    rewriter(lambda _: None)(substitute(x[i] + 1, {i: i + 1}))
    alive = weakref.ref(x)
    del x
    assert alive() is None
