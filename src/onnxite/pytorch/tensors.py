"""PyTorch's tensors and NumPy's arrays, over the same memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from onnxite.dtypes import as_dtype
from onnxite.errors import InputError


def refuse_gradients(tensors: Any) -> None:
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors):
        raise InputError(
            "a tensor needs a gradient, and Onnxite is for inference: "
            "call the model under torch.no_grad() or torch.inference_mode()"
        )


def to_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.device.type != "cpu" or value.layout != torch.strided:
        raise InputError(
            f"expected a dense tensor on the CPU, got {value.layout} on {value.device}"
        )
    value = value.detach().resolve_neg()
    if value.dtype == torch.bfloat16:
        return value.view(torch.int16).numpy().view(as_dtype("bfloat16").numpy)
    return value.numpy()


def to_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.isbuiltin != 2:
        return torch.from_numpy(value)
    return torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name))
