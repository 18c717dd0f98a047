"""Stored tensors, dense and sparse, as arrays."""

from __future__ import annotations

import math

import numpy as np

from onnxite.dtypes import Array, as_dtype
from onnxite.errors import ModelError, UnsupportedError
from onnxite.frontend.decoding import decoded
from onnxite.frontend.external import fits_its_data, read_external
from onnxite.frontend.limits import MAX_RANK
from onnxite.frontend.onnx_core import pb
from onnxite.graph.deferred import Contents

Stored = pb.TensorProto | pb.SparseTensorProto

_MAX_SPARSE_BYTES = 1 << 34  # a few bytes of model must not ask for all the memory there is


def _shape(name: str, tensor: Stored) -> list[int]:
    dims = list(tensor.dims)
    if len(dims) > MAX_RANK:
        raise UnsupportedError(f"tensor {name!r} has rank {len(dims)}; the limit is {MAX_RANK}")
    if any(dim < 0 for dim in dims):
        raise ModelError(f"tensor {name!r} has a negative dimension: {dims}")
    return dims


def _dense(tensor: pb.TensorProto) -> Contents:
    name, dims = tensor.name, _shape(tensor.name, tensor)
    if tensor.data_type <= 0:
        raise ModelError(f"tensor {name!r} has no element type")
    try:
        dtype = as_dtype(tensor.data_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"tensor {name!r}: {error}") from None
    misfit = ModelError(f"the data of tensor {name!r} do not fit its type, {dtype}{dims}")
    if tensor.data_location == tensor.EXTERNAL:
        if not fits_its_data(tensor):
            raise misfit
        return read_external(tensor)
    # ONNX's reader overlooks a surplus where several elements share a byte.
    shares_bytes = dtype.bits % 8 and dtype.kind != "bool"
    if shares_bytes and len(tensor.raw_data) > (math.prod(dims) * dtype.bits + 7) // 8:
        raise misfit
    try:
        return decoded(tensor)
    except UnicodeDecodeError:
        raise ModelError(f"tensor {name!r} holds a string that is not UTF-8") from None
    except (ValueError, IndexError):
        raise misfit from None


def _sparse(tensor: pb.SparseTensorProto) -> Array:
    name = tensor.values.name
    dims, values, indices = _shape(name, tensor), to_array(tensor.values), to_array(tensor.indices)
    size = math.prod(dims)
    if size * values.itemsize > _MAX_SPARSE_BYTES:
        raise UnsupportedError(f"sparse tensor {name!r} is too large to hold densely: {dims}")
    shapes = ((values.size,), (values.size, len(dims)))
    if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in shapes:
        raise ModelError(f"the indices of sparse tensor {name!r} do not match its values")
    if ((indices < 0) | (indices >= (np.array(size if indices.ndim == 1 else dims)))).any():
        raise ModelError(f"sparse tensor {name!r} has an index outside its shape, {dims}")
    dense = np.full(dims, "", object) if values.dtype.hasobject else np.zeros(dims, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dims)] = values
    return dense


def contents_of(tensor: Stored) -> Contents:
    return _dense(tensor) if isinstance(tensor, pb.TensorProto) else _sparse(tensor)


def to_array(tensor: Stored) -> Array:
    return np.asarray(contents_of(tensor))
