"""A digest of what a graph computes, the same for each trace of it in any process."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from onnxite.graph.nodes import Graph
from onnxite.graph.tensor import Tensor
from onnxite.symbolic import Expr, Op, walk
from onnxite.symbolic.polynomial import Poly

# These hold serial numbers, or list expressions in the order of theirs.
_UNSTABLE = frozenset({"__weakref__", "args", "free", "message", "serial", "terms"})
_ORDERED_BY_SERIAL = frozenset({"min", "max", "broadcast"})


@cache
def _fields(kind: type) -> list[str]:
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    else:
        names = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    return [name for name in names if name not in _UNSTABLE]


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class _Digests:
    def __init__(self) -> None:
        self._tensors: dict[Tensor, str] = {}
        self._expressions: dict[int, str] = {}

    def of(self, value: Any) -> str:
        if isinstance(value, Expr):
            if value.serial not in self._expressions:
                for node in sorted(walk(value), key=lambda node: node.serial):  # operands first
                    if node.serial not in self._expressions:
                        self._expressions[node.serial] = self._expression(node)
            return self._expressions[value.serial]
        if isinstance(value, Tensor):
            if value not in self._tensors:
                held = len(self._tensors) if value.constant is None else value.constant
                self._tensors[value] = self.of((value.dtype, value.shape, held))
            return self._tensors[value]
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return self.of(value.tolist())
            content = hashlib.sha256(value.ravel().view(np.uint8).data).digest()
            return _hashed(value.dtype.name, value.shape, content)
        if isinstance(value, Mapping):
            return self.of(list(value.items()))
        if isinstance(value, (tuple, list)):
            return _hashed(*map(self.of, value))
        return self._record(value) if dataclasses.is_dataclass(value) else repr(value)

    def _record(self, value: Any) -> str:
        parts = [self.of(getattr(value, name)) for name in _fields(value.__class__)]
        return _hashed(type(value).__name__, parts)

    def _expression(self, node: Expr) -> str:
        if isinstance(node, Poly):
            return _hashed(sorted((sorted(map(self.of, m)), c) for m, c in node.terms.items()))
        operands = list(map(self.of, node.args))
        if isinstance(node, Op) and node.is_index and node.kind in _ORDERED_BY_SERIAL:
            operands.sort()
        return _hashed(self._record(node), operands)


def digest(graph: Graph) -> str:
    return _Digests().of((graph.inputs, graph.body, graph.strings))
