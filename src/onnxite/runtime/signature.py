"""What a model takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxite.dtypes import as_dtype


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A symbolic dimension is a name, or a formula in such names."""

    name: str
    element: str
    shape: tuple[int | str, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return as_dtype(self.element).numpy

    @property
    def type(self) -> str:
        return f"{as_dtype(self.element)}[{', '.join(map(str, self.shape))}]"

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)
