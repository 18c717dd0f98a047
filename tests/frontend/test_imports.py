"""A compile imports only what its model needs, and leaves `onnx` whole for the user."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxite.dtypes import ALL
from onnxite.frontend.decoding import decoded
from support import make_model, random

COMPILE = """
import numpy as np, onnxite
def check(source):
    x = np.float32([-4, 0, 5])
    assert onnxite.compile(source, cache=False)(x).tolist() == [0, 1, 6]
check(sys.argv[1])
"""
USE_ONNX = """
import pickle, onnx
from onnxite.frontend import onnx_core, read_model
model = onnx.load(sys.argv[1])
onnx.checker.check_model(model, full_check=True)
assert onnx_core.pb.ModelProto is onnx.ModelProto
assert onnx_core.defs is onnx.onnx_cpp2py_export.defs
assert onnx.defs.get_schema("Elu").attributes["alpha"].default_value.f == 1
assert pickle.loads(pickle.dumps(read_model(sys.argv[1]))) == model
check(model)
"""


@pytest.fixture
def run(tmp_path):
    nodes = [helper.make_node("Add", ["x", "w"], ["t"]), helper.make_node("Relu", ["t"], ["y"])]
    model = make_model(nodes, {"x": random(3)}, ["y"], {"w": np.ones(3, np.float32)})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [3]))
    onnx.save(model, path := tmp_path / "model.onnx")

    def script(*parts):
        command = [sys.executable, "-W", "error", "-c", "\n".join(("import sys", *parts)), path]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return script


def test_a_plain_model_needs_neither_onnx_nor_rare_operators(run):
    loaded = run(COMPILE, "print(*sys.modules)").split()
    assert "onnxite.ops.elementwise.arithmetic" in loaded
    assert {"onnx", "ml_dtypes", "onnxite.ops.vision.resize"}.isdisjoint(loaded)


def test_a_worker_needs_no_operator(run):
    loaded = run("import onnxite.driver.piecework", "print(*sys.modules)").split()
    assert {"onnxite.ops", "onnxite.frontend"}.isdisjoint(loaded)


def test_onnx_may_be_imported_afterwards(run):
    run(COMPILE, USE_ONNX)


def test_onnx_may_be_imported_before(run):
    run("import onnx", COMPILE, USE_ONNX)


def test_onnx_may_be_imported_by_another_thread_meanwhile(run):
    start = """
import threading, onnxite
def importing(event, arguments):
    if event == "exec" and "onnx_ml_pb2" in str(arguments[0]) and not other.ident:
        other.start()
other = threading.Thread(target=__import__, args=["onnx"])
sys.addaudithook(importing)
"""
    run(start, COMPILE, "other.join()", USE_ONNX)


def test_an_operator_is_expanded_without_onnx(run):
    expand = """
from onnxite.frontend.onnx_core import pb
from onnxite.frontend.schemas import find_schema
from onnxite.frontend.structure import Node
from onnxite.graph import Tensor
from onnxite.dtypes import float32
schema, node = find_schema("", "Celu", 20), Node(pb.NodeProto(input=["x"], output=["y"]), 0)
body = schema.expand(node, 20, [Tensor(float32, [2])], {})
print(schema.defaults["alpha"].f, body.node[-1].op_type, "onnx" in sys.modules)
"""
    assert run(expand).split() == ["1.0", "Mul", "False"]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("dtype", [t for t in ALL if t.kind != "handle"], ids=str)
def test_tensors_are_read_as_onnx_reads_them(dtype, raw):
    values = np.array(
        [[1, -2, 0.5], [1, -1, -2]] if dtype.kind != "uint" else [[1, 3, 0], [2, 1, 3]]
    )
    array = (abs(values) if dtype.short == "f8e8m0" else values).astype(dtype.numpy)
    tensor = helper.make_tensor("w", dtype.onnx, array.shape, array, raw=raw)
    got, want = decoded(tensor), numpy_helper.to_array(tensor)
    assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
