"""`SparseTensor`, which a model is fed as a dense array."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxite.dtypes import Array
from onnxite.ort import errors
from onnxite.ort.devices import OrtDevice


class SparseTensor:
    def __init__(self, shape: Sequence[int], values: Array, places: Array) -> None:
        """`places` holds each value's position, counted flat or as a row of coordinates."""
        self._shape, self._values, places = tuple(shape), np.asarray(values), np.asarray(places)
        count, is_flat = self._values.size, places.size == self._values.size
        try:
            sizes = (math.prod(self._shape),) if is_flat else self._shape
            self._places = np.ravel_multi_index(tuple(places.reshape(count, len(sizes)).T), sizes)
        except (ValueError, TypeError):
            raise errors.InvalidArgument(
                f"the indices do not place {count} values in the shape {[*map(int, shape)]}"
            ) from None

    @classmethod
    def sparse_coo_from_numpy(
        cls, dense_shape: Sequence[int], values: Array, coo_indices: Array, ort_device: OrtDevice
    ) -> SparseTensor:
        return cls(dense_shape, values, coo_indices)

    @classmethod
    def sparse_csr_from_numpy(
        cls,
        dense_shape: Sequence[int],
        values: Array,
        inner_indices: Array,
        outer_indices: Array,
        ort_device: OrtDevice,
    ) -> SparseTensor:
        counts = np.diff(outer_indices)
        if (counts < 0).any() or counts.sum() != len(inner_indices):
            raise errors.InvalidArgument("the outer indices do not cut the inner ones into rows")
        rows = np.repeat(np.arange(counts.size), counts)
        return cls(dense_shape, values, np.stack([rows, inner_indices], 1))

    def values(self) -> Array:
        return self._values

    def dense_shape(self) -> Array:
        return np.array(self._shape, np.int64)

    def toarray(self) -> Array:
        dense = np.zeros(self._shape, self._values.dtype)
        np.add.at(dense.reshape(-1), self._places, self._values.ravel())
        return dense
