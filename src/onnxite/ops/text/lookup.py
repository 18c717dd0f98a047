"""Finding values among keys that are known at compile time."""

from __future__ import annotations

import numpy as np

from onnxite import symbolic as sym
from onnxite.dtypes import Array, float64, int64, string
from onnxite.graph import Tensor, Writable, compute, constant, elementwise, handwritten, require
from onnxite.loops import Builder
from onnxite.ops.movement.reshaping import view
from onnxite.symbolic import Expr, as_index

_NAN_CODE = -1  # the bits of a NaN, so no other float has them
_VALUES_PER_TASK = 1024
_MOST_SPARSE = 8  # entries for each key, in a table that keys index, as the codes of strings do


class KeySearch:
    """A search for the position of an int64 in a list. Of equal keys, the last is found."""

    def __init__(self, keys: Array) -> None:
        distinct, from_end = np.unique(keys[::-1], return_index=True)
        self._count = len(distinct)
        self._keys, self._positions = constant(distinct, int64), constant(len(keys) - 1 - from_end)
        self._table = None
        if self._count and distinct[0] >= 0 and distinct[-1] < _MOST_SPARSE * self._count:
            table = np.full(distinct[-1] + 1, -1)
            table[distinct] = len(keys) - 1 - from_end
            self._table = constant(table, int64)

    def find(self, b: Builder, key: Expr) -> Expr:
        """The position, or -1: from a table if the keys are small, or by a search with no jumps."""
        if not self._count:
            return as_index(-1)
        key, low, span = b.let(key), as_index(0), self._count
        if self._table is not None:
            is_inside = (key >= 0) & (key < self._table.size)
            return b.let_index(sym.branch(is_inside, self._table[key], -1))
        while span > 1:
            half = span // 2
            low = b.let(low + half * as_index(self._keys[low + half] <= key))
            span -= half
        return b.let_index(sym.select(sym.equal(self._keys[low], key), self._positions[low], -1))


def _code(value: Expr) -> Expr:
    """An int64 that is equal for equal values. NaNs are equal, and so are both zeros."""
    if value.dtype is string:
        return sym.bitcast(value, int64)
    if not value.dtype.is_float:
        return sym.cast(value, int64)
    bits = sym.bitcast(sym.cast(value, float64), int64)
    return sym.select(sym.is_nan(value), _NAN_CODE, sym.select(sym.equal(value, 0), 0, bits))


def codes_of(keys: Tensor) -> Array:
    """`_code` of each element of a constant."""
    assert keys.constant is not None
    values = np.asarray(keys.constant).ravel()
    if not keys.dtype.is_float:
        return values.astype(np.int64)
    return np.where(np.isnan(values), _NAN_CODE, (values.astype(np.float64) + 0).view(np.int64))


def positions_among(keys: Tensor, x: Tensor) -> Tensor:
    """Where in the constant vector `keys` each element of x is, or -1."""
    kinds = [(t.dtype is string, t.dtype.is_float) for t in (keys, x)]
    require(kinds[0] == kinds[1], f"the keys are of type {keys.dtype}", x)
    index, flat = KeySearch(codes_of(keys)), view(elementwise(_code, x), [x.size])

    def write(b: Builder, task: Expr, out: Writable) -> None:
        first = b.let(task * _VALUES_PER_TASK)
        with b.loop(sym.minimum(first + _VALUES_PER_TASK, x.size), start=first) as i:
            out[i] = index.find(b, flat[i])

    tasks, work = sym.ceil_div(x.size, _VALUES_PER_TASK), 64 * sym.minimum(x.size, _VALUES_PER_TASK)
    return view(handwritten(write, [(int64, flat.shape)], tasks=tasks, work=work)[0], x.shape)


def translated(x: Tensor, keys: Tensor, values: Tensor, default: Tensor) -> Tensor:
    """Each element's value by its key, and else the default."""
    require(keys.size == values.size, "the keys and values differ in number", keys, values)
    require(default.dtype is values.dtype and default.size == 1, "the default does not fit", values)
    positions, fallback = positions_among(keys, x), default[[0] * default.rank]
    return compute(
        x.shape, lambda *at: sym.branch(positions[at] < 0, fallback, values[positions[at]])
    )
