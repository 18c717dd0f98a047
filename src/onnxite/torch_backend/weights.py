"""Which of a graph's arguments are compiled in, and whether those are still the same."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_SAMPLES = 16  # elements of each weight


def is_weight(value: torch.Tensor, node: Any) -> bool:
    """An inference tensor counts no writes. A table gains nothing, and is edited row by row."""
    is_table = all(user.target is torch.nn.functional.embedding for user in node.users)
    if value.is_inference() or is_table:
        return False
    is_buffer = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(value, torch.nn.Parameter) or bool(is_buffer and value.is_floating_point())


def marks(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(x.data_ptr(), x._version) for x in weights]


def _is_dense(x: torch.Tensor) -> bool:
    """Whether its memory holds `numel` elements from its first on."""
    room = x.untyped_storage().nbytes() - int(x.storage_offset()) * x.element_size()
    return bool(x.device.type == "cpu" and 0 < x.numel() * x.element_size() <= room)


class Samples:
    """A write through `.data` changes no mark, but shows in nearly any of the bytes."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = [x.detach() for x in weights if _is_dense(x)]  # keeps their memory
        places = [
            x.data_ptr() + x.element_size() * ((x.numel() - 1) * i // (_SAMPLES - 1)) + byte
            for x in self._weights
            for i in range(_SAMPLES)
            for byte in (0, x.element_size() - 1)
        ]
        least = min(places, default=0)
        extent = max(places, default=0) - least + bool(places)
        self._memory = np.ctypeslib.as_array((ctypes.c_uint8 * extent).from_address(least or 1))
        self._offsets = np.array(places, np.int64) - least
        self._first = self._memory.take(self._offsets)

    def are_same(self) -> bool:
        return np.array_equal(self._memory.take(self._offsets), self._first)
