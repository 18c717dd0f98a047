"""What a model takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxite.dtypes import as_dtype


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A symbolic dimension is a name, or a formula in such names.

    `shape` is None where the rank varies. A `sequence` is a list of arrays, each of that shape; an
    `optional` value may be None.
    """

    name: str
    element: str
    shape: tuple[int | str, ...] | None
    sequence: bool = False
    optional: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return as_dtype(self.element).numpy

    @property
    def is_plain(self) -> bool:
        """Whether it is always one array of one rank."""
        return self.shape is not None and not self.sequence and not self.optional

    @property
    def type(self) -> str:
        dims = "..." if self.shape is None else ", ".join(map(str, self.shape))
        text = f"{as_dtype(self.element)}[{dims}]"
        text = f"sequence({text})" if self.sequence else text
        return f"optional({text})" if self.optional else text

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)
