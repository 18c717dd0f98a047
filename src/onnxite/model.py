"""A compiled model, as users call it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxite.dtypes import Array
from onnxite.errors import InputError
from onnxite.runtime.executable import Executable
from onnxite.runtime.signature import TensorInfo


def _converted(info: TensorInfo, value: Any) -> Array:
    array = np.asarray(value, object if info.dtype == object else None)
    if array.dtype.newbyteorder("=") != info.dtype or array.ndim != len(info.shape):
        got = f"{array.dtype}[{', '.join(map(str, array.shape))}]"
        raise InputError(f"input {info.name!r}: expected {info.type}, got {got}")
    storage = info.dtype
    return np.require(array, storage, "CAE").view(storage)


class Model:
    """Native code for one model. Any number of threads may call it at once."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        signature = executable.program.plan.signature
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self._input_names = tuple(info.name for info in self.inputs)
        self._output_names = tuple(info.name for info in self.outputs)

    def _call(self, arguments: tuple[Any, ...]) -> tuple[Array, ...]:
        return self._executable.call(tuple(map(_converted, self.inputs, arguments)))

    def _ordered(self, feeds: Mapping[str, Any]) -> tuple[Any, ...]:
        if feeds.keys() != set(self._input_names):
            raise InputError(f"expected the inputs {list(self._input_names)}, got {list(feeds)}")
        return tuple(feeds[name] for name in self._input_names)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the graph's order."""
        return dict(zip(self._output_names, self._call(self._ordered(feeds)), strict=True))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The one output, or a tuple of them."""
        if kwargs or len(args) != len(self.inputs):
            if len(args) > len(self.inputs) or not kwargs.keys().isdisjoint(
                self._input_names[: len(args)]
            ):
                raise InputError(f"expected the inputs {list(self._input_names)}, each once")
            args = self._ordered(dict(zip(self._input_names, args, strict=False)) | kwargs)
        results = self._call(args)
        return results[0] if len(results) == 1 else results
