"""ONNX's standard backend interface. Pass this module wherever a `Backend` is expected."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from onnxite.api import compile
from onnxite.dtypes import as_dtype
from onnxite.errors import InputError, UnsupportedError
from onnxite.model import Model

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) != len(names):
        raise InputError(f"expected the inputs {list(names)}, got {len(listed)} values")
    return dict(zip(names, listed, strict=True))


def _declare(name: str, value: Any) -> onnx.ValueInfoProto:
    """A list stands for a sequence."""
    if isinstance(value, list):
        element = as_dtype(np.asarray(value[0]).dtype).onnx if value else onnx.TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, element, None)
    array = np.asarray(value)
    return helper.make_tensor_value_info(name, as_dtype(array.dtype).onnx, array.shape)


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model, self._names = model, [info.name for info in model.outputs]
        self._results = base.namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for a list or a dict of inputs, or a lone array."""
        named = self._model.run(_by_name([info.name for info in self._model.inputs], inputs))
        return self._results(*[named[name] for name in self._names])


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Compile the model. Keywords go to `onnxite.compile`, but for the test runner's own."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"device {device!r} is not supported: use 'CPU'")
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return BackendRep(compile(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Compile and run one node, at `opset_version` or else the newest of its domain."""
        feeds = _by_name([name for name in node.input if name], inputs)
        graph = helper.make_graph(
            [node],
            node.op_type,
            [_declare(name, value) for name, value in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        model = helper.make_model(graph)
        if (opset := kwargs.pop("opset_version", None)) is not None:
            model.opset_import[0].CopyFrom(helper.make_opsetid(node.domain, opset))
        return cls.prepare(model, device, **kwargs).run(feeds)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
