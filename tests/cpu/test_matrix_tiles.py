"""Integer products in matrix registers, and without them where the system refuses."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from onnxite.api import compile_with
from onnxite.target import host_features
from support import make_model, run_reference
from support.arrays import I8, U8, codes

pytestmark = pytest.mark.skipif("amx-int8" not in host_features(), reason="needs AMX")


def product(depth, columns):
    weights = {"b": codes(I8, depth, columns), "za": codes(U8)}
    node = make_node("MatMulInteger", ["a", "b", "za"], ["y"])
    model = make_model([node], {"a": codes(U8, 2, depth)}, ["y"], weights)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return model


def assert_exact(model, feeds):
    ours = compile_with(model, threads=2, checked=True)
    assert any("matrix tiles" in kernel.schedule for kernel in ours._program.plan.kernels)
    for feed in feeds:
        np.testing.assert_array_equal(ours.run(feed)["y"], run_reference(model, feed)[0])


@pytest.mark.parametrize(("depth", "columns"), [(64, 16), (67, 48), (200, 83), (9001, 70)])
def test_any_number_of_rows(depth, columns):
    feeds = [{"a": codes(U8, rows, depth)} for rows in (0, 1, 7, 8, 16, 17, 33, 300)]
    assert_exact(product(depth, columns), feeds)


@pytest.mark.parametrize(("channels", "stride"), [(12, 1), (64, 2), (70, 1)])
def test_taps_are_gathered_with_their_padding(channels, stride):
    node = make_node("ConvInteger", ["x", "w"], ["y"], pads=[1] * 4, strides=[stride] * 2)
    feed = {"x": codes(U8, 2, channels, 9, 11)}
    assert_exact(make_model([node], feed, ["y"], {"w": codes(I8, 40, channels, 3, 3)}), [feed])


# Linux refuses the registers while a thread's signal stack has no room for them.
REFUSED = """
import ctypes, sys, numpy as np, onnxite
libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(8192)
assert libc.sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
assert libc.syscall(158, 0x1023, 18) == -1
np.save(sys.argv[3], onnxite.compile(sys.argv[1])(np.load(sys.argv[2])))
"""


def test_a_process_that_may_not_use_them_gets_the_same_result(tmp_path):
    model, a = product(200, 83), codes(U8, 70, 200)
    paths = [tmp_path / name for name in ("model.onnx", "a.npy", "y.npy")]
    onnx.save(model, paths[0]), np.save(paths[1], a)
    subprocess.run([sys.executable, "-c", REFUSED, *paths], check=True)
    np.testing.assert_array_equal(np.load(paths[2]), run_reference(model, {"a": a})[0])
