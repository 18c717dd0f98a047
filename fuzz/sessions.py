"""How ONNX Runtime is made to run one node. A few it takes only in a way of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from onnxite.dtypes import Array
from onnxite.tools import peers
from onnxite.tools.peer_session import open_session

_Call = Callable[[Any, onnx.NodeProto, Mapping[str, Array]], list[Array]]


def as_sparse(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    dense = value.type.tensor_type
    sparse = helper.make_sparse_tensor_value_info(value.name, dense.elem_type, None)
    sparse.type.sparse_tensor_type.shape.CopyFrom(dense.shape)
    return sparse


def _values(feeds: Mapping[str, Array]) -> dict[str, Any]:
    return {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}


def _with_sparse_left(
    session: Any, node: onnx.NodeProto, feeds: Mapping[str, Array]
) -> list[Array]:
    dense, cpu = feeds[node.input[0]], onnxruntime.OrtDevice.make("cpu", 0)
    parts = np.array(dense.shape), dense[dense != 0], np.ascontiguousarray(np.argwhere(dense))
    sparse = onnxruntime.SparseTensor.sparse_coo_from_numpy(*parts, cpu)
    left = {node.input[0]: onnxruntime.OrtValue.ort_value_from_sparse_tensor(sparse)}
    (y,) = session.run_with_ort_values(list(node.output), _values(feeds) | left)
    return [y.numpy().copy()]


def _with_caches_in_place(
    session: Any, node: onnx.NodeProto, feeds: Mapping[str, Array]
) -> list[Array]:
    binding, values = session.io_binding(), _values(feeds)
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(node.output[0])
    for past, present in zip(node.input[3:5], node.output[1:], strict=True):
        binding.bind_ortvalue_output(present, values[past])
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


_CALLS: dict[str, _Call] = {
    "SparseToDenseMatMul": _with_sparse_left,
    "SparseAttention": _with_caches_in_place,
}


def load(model: onnx.ModelProto) -> peers.Run:
    """The model's inputs are dense, and come in the order in which its last node reads them."""
    node, inputs = model.graph.node[-1], model.graph.input
    if node.op_type == "Gemm":  # the kernel takes a vector, which shape inference would refuse
        inputs[0].type.tensor_type.ClearField("shape")
    if node.op_type == "SparseToDenseMatMul":
        inputs[0].CopyFrom(as_sparse(inputs[0]))
    if node.op_type not in _CALLS:
        return peers.load(peers.Peer.ONNXRUNTIME, model)
    with peers.blaming(peers.Peer.ONNXRUNTIME):
        session = open_session(onnxruntime, model.SerializeToString())

    def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
        with peers.blaming(peers.Peer.ONNXRUNTIME):
            return dict(zip(node.output, _CALLS[node.op_type](session, node, feeds), strict=True))

    return run
