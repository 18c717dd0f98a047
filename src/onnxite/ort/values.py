"""`OrtValue` and `IOBinding`, over NumPy arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxite.dtypes import Array, DType, as_dtype
from onnxite.ort import errors
from onnxite.ort.devices import require_cpu
from onnxite.ort.sparse import SparseTensor
from onnxite.runtime.arguments import from_dlpack


def tensor_type(element: DType) -> str:
    """As in "tensor(float)"."""
    name = {"float32": "float", "float64": "double"}.get(element.name, element.name)
    name = name.replace("e2m1fn", "e2m1").replace("e8m0fnu", "e8m0").replace("_", "")
    return f"tensor({name})"


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """A view of memory that the caller owns."""
    dtype = as_dtype(element_type).numpy
    if isinstance(element_type, np.dtype) and not element_type.isnative:
        dtype = element_type
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or (size and not address):
        raise errors.InvalidArgument("a buffer must have an address, and hold numbers")
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return np.frombuffer(memory, dtype).reshape(shape)


def _dense(array: Array) -> Array:
    """A view of the array if its memory reads as a tensor's does; otherwise a copy that does."""
    if not isinstance(array, (np.ndarray, np.generic)):
        raise errors.InvalidArgument(f"expected a NumPy array, not a {type(array).__name__}")
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return np.asarray(array, dtype, order="C").view()


class OrtValue:
    """A dense array, which it shares with whoever made it, if that was dense too."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(_dense(numpy_obj))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.zeros(shape, as_dtype(element_type).numpy))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Of an object or a capsule, whose memory it shares."""
        try:
            return cls(_dense(from_dlpack(data)))
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"expected a DLPack tensor on the CPU: {error}") from None

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The array's bits, as elements of that type."""
        dtype, dense = as_dtype(onnx_element_type), _dense(data)
        if dtype.bits != 8 * dense.itemsize:
            raise errors.InvalidArgument(f"{dense.dtype} is not as wide as {dtype}")
        return cls(dense.view(dtype.numpy))

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: SparseTensor) -> OrtValue:
        return cls(sparse_tensor)

    def numpy(self) -> Any:
        return self._value.view() if self.is_tensor() else self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not self.is_tensor():
            raise errors.InvalidArgument("only a tensor can become an array")
        convert: Any = np.asarray if copy is None else partial(np.array, copy=copy)
        array: Array = convert(self.numpy(), dtype)
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return self._value.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._value.__dlpack_device__()

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    @property
    def _ortvalue(self) -> OrtValue:
        """Clients reach through this for `to_dlpack`."""
        return self

    def tensor_size_in_bytes(self) -> int:
        return int(self._value.nbytes)

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def data_type(self) -> str:
        return tensor_type(as_dtype(self._value.dtype))

    def element_type(self) -> int:
        return as_dtype(self._value.dtype).onnx

    def data_ptr(self) -> int:
        return int(self._value.ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return isinstance(self._value, SparseTensor)

    def update_inplace(self, np_arr: Array | OrtValue) -> None:
        new = _dense(np_arr.numpy() if isinstance(np_arr, OrtValue) else np_arr)
        if (new.dtype, new.size) != (self._value.dtype, self._value.size):
            raise errors.InvalidArgument("the new contents must have the same type and size")
        if not self._value.flags.writeable:
            raise errors.InvalidArgument("the value shares the memory of a read-only array")
        self._value[...] = new.reshape(self._value.shape)


class IOBinding:
    def __init__(self, session: Any = None) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Array | None] = {}  # None where the run is to allocate
        self._results: list[Any] = []

    @property
    def _iobinding(self) -> IOBinding:
        """Clients reach through this for the values' `to_dlpack`."""
        return self

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        is_array = isinstance(arr_on_cpu, np.ndarray)
        self._inputs[name] = _dense(arr_on_cpu) if is_array else arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise errors.InvalidArgument("an output's buffer needs `element_type` and `shape`")
        else:
            self._outputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self._results]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.copy() if result is not None else None for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """The CPU has nothing to wait for."""
