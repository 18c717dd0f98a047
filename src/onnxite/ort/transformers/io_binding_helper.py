"""The types of NumPy and PyTorch, by the names that sessions give."""

from __future__ import annotations

import importlib
from typing import Any

from onnxite.dtypes import DType, as_dtype
from onnxite.ort.values import tensor_type

_NUMBERS = (*range(1, 8), *range(9, 14), *range(16, 21))  # ONNX's, of the types that both have


def _element(ort_type: str) -> DType:
    for element in map(as_dtype, _NUMBERS):
        if tensor_type(element) == ort_type:
            return element
    raise ValueError(f"{ort_type} is no tensor of numbers")


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _element(ort_type).numpy.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(importlib.import_module("torch"), _element(ort_type).numpy.name)
