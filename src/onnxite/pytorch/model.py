"""A compiled model that is called as its module was."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from onnxite.model import Model
from onnxite.pytorch.calls import Convention
from onnxite.pytorch.tensors import refuse_gradients, to_array, to_tensor
from onnxite.runtime.executable import Control, Executable


class TorchModel(Model):
    """Tensors give tensors, and arrays give arrays. It is saved and pickled as a plain model."""

    def __init__(self, model: Model, convention: Convention) -> None:
        super().__init__(model._variants)
        self._convention = convention

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._convention.results(self._results(self._convention.inputs(args, kwargs)))

    def _results(self, feeds: Mapping[str, Any]) -> tuple[Any, ...]:
        return self._execute(feeds, None)[1]

    def _execute(
        self, feeds: Mapping[str, Any], control: Control | None
    ) -> tuple[Executable, tuple[Any, ...]]:
        if not isinstance(feeds, Mapping):
            return super()._execute(feeds, control)
        refuse_gradients(feeds.values())
        arrays = {name: to_array(value) for name, value in feeds.items()}
        self._convention.check(arrays)
        executable, results = super()._execute(arrays, control)
        if any(isinstance(value, torch.Tensor) for value in feeds.values()):
            results = tuple(map(to_tensor, results))
        return executable, results
