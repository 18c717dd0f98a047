"""Tables of embeddings in 8 bits."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import cache

import numpy as np

from onnxite.dtypes import Array, float32
from onnxite.graph import Read, Tensor, nodes
from onnxite.graph.deferred import mapped
from onnxite.graph.tensor import stored
from onnxite.symbolic import Expr, Var, cast, is_op

_FEWEST_ROWS = 256
_BLOCK = 32


class Embeddings:
    """An embedding is a row that data picks from a table, and that a layer could take whole.
    `depths` are those of the layers' sums, which tells such a table from one of angles.
    """

    def __init__(self, depths: Container[int]) -> None:
        self._depths, self._codes = depths, cache(_in_codes)
        self.tables: dict[Tensor, Tensor] = {}  # by their codes

    def narrowed(self, node: nodes.Node) -> nodes.Compute | None:
        """None unless the node looks embeddings up."""
        if not isinstance(node, nodes.Compute) or node.output.dtype is not float32:
            return None
        read: Expr = node.body.args[0] if is_op(node.body, "cast") else node.body
        if not isinstance(read, Read) or read.tensor.constant is None or read.tensor.rank != 2:
            return None
        (rows, width), (row, column) = read.tensor.constant.shape, read.args
        is_lookup = row.reads and isinstance(column, Var) and read.dtype.is_float
        if not is_lookup or rows < _FEWEST_ROWS or width not in self._depths or width % _BLOCK:
            return None
        if (found := self._codes(read.tensor)) is None:
            return None
        codes, scales = found
        self.tables[codes] = read.tensor
        return replace(node, body=cast(codes[row, column], float32) * scales[row, column // _BLOCK])


def _blocks(rows: Array) -> Array:
    return rows.astype(np.float32, copy=False).reshape(len(rows), -1, _BLOCK)


def _scales(rows: Array) -> Array:
    return np.asarray(np.abs(_blocks(rows)).max(-1, keepdims=True) / 127)


def _codes(rows: Array) -> Array:
    steps = np.maximum(_scales(rows), np.finfo(np.float32).tiny)
    return np.asarray(np.rint(_blocks(rows) / steps), np.int8)


def _in_codes(table: Tensor) -> tuple[Tensor, Tensor] | None:
    assert table.constant is not None
    width = table.constant.shape[1]
    scales = np.asarray(mapped(table.constant, 1, [width // _BLOCK], np.float32, _scales))
    if not np.isfinite(scales).all():
        return None
    return stored(mapped(table.constant, 1, [width], np.int8, _codes)), stored(scales)
