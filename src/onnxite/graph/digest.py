"""A digest of what a graph computes, the same for each trace of it in any process."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from onnxite.graph.deferred import Deferred, pieces
from onnxite.graph.graph import Graph
from onnxite.graph.tensor import Tensor
from onnxite.symbolic.canonical import Canonical


class _WithTensors(Canonical):
    def contents(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self.spell((value.dtype, value.shape, value.constant))
        if not isinstance(value, (np.ndarray, Deferred)):
            return super().contents(value)
        if value.dtype.hasobject:
            return self.spell(np.asarray(value).tolist())
        content = hashlib.sha256()
        for piece in pieces(value):
            content.update(np.ravel(piece).view(np.uint8).data)
        return self.spell((value.dtype.name, value.shape, content.hexdigest()))


def digest(graph: Graph) -> str:
    return hashlib.sha256(_WithTensors((graph.inputs, graph.body, graph.strings)).bytes).hexdigest()
