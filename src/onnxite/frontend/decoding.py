"""The elements that a `TensorProto` holds in its own fields."""

from __future__ import annotations

import numpy as np

from onnxite.dtypes import Array, as_dtype, float16, float32, float64, int64, uint32, uint64
from onnxite.frontend.onnx_core import pb

# Where a type's elements are if they are not raw bytes. All others are widened in `int32_data`.
_FIELDS = {
    float32: ("float_data", np.float32),
    float64: ("double_data", np.float64),
    int64: ("int64_data", np.int64),
    uint32: ("uint64_data", np.uint64),
    uint64: ("uint64_data", np.uint64),
}


def decoded(tensor: pb.TensorProto) -> Array:
    """Raises ValueError if they do not fit its shape."""
    dtype = as_dtype(tensor.data_type)
    is_numpys = dtype is float16 or not (dtype.is_narrow or dtype.kind == "handle")
    if not is_numpys or tensor.HasField("segment"):
        from onnx import numpy_helper  # slow to import, and most models never need it

        return numpy_helper.to_array(tensor)
    if tensor.HasField("raw_data"):
        elements = np.frombuffer(tensor.raw_data, dtype.numpy)
    elif dtype in _FIELDS:
        field, held = _FIELDS[dtype]
        elements = np.array(getattr(tensor, field), held).astype(dtype.numpy, copy=False)
    else:
        elements = np.array(tensor.int32_data, np.int32).astype(f"u{dtype.itemsize}")
    return elements.view(dtype.numpy).reshape(tuple(tensor.dims))
