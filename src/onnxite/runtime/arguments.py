"""Inputs as people have them, made into arrays that native code can read in place."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from onnxite.dtypes import Array, bfloat16
from onnxite.errors import InputError
from onnxite.platforms import default_float_mode
from onnxite.runtime import tables
from onnxite.runtime.signature import TensorInfo

_UNTYPED = (list, tuple, range, bool, int, float, str, bytes)
_DL_CODE_OFFSET, _DL_UINT, _DL_BFLOAT = 20, 1, 4  # in a DLTensor, the kind of its elements


def _from_python(value: Any, dtype: np.dtype[Any]) -> Array:
    """Numbers with no type of their own take the input's, unless that would change an integer."""
    if dtype.hasobject:
        return np.array(value, object)
    given = np.asarray(value)
    if given.dtype.kind in "OUSc":
        raise ValueError("it holds something other than real numbers")
    if "float" in dtype.name:
        with default_float_mode():
            return given.astype(dtype)
    with np.errstate(invalid="ignore"):
        array = np.asarray(value, dtype)
    if not np.array_equal(array, given):
        raise ValueError(f"its values do not fit in {dtype}")
    return array


class _Capsule(NamedTuple):
    """NumPy takes only an object that gives one."""

    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def from_dlpack(tensor: Any) -> Array:
    """Of an object or a capsule. NumPy lacks bfloat16, so such a tensor passes as uint16."""
    is_capsule = not hasattr(tensor, "__dlpack__")
    if not is_capsule:
        with suppress(BufferError, RuntimeError):
            return np.from_dlpack(tensor)
    capsule = tensor if is_capsule else tensor.__dlpack__()
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    code = ctypes.c_uint8.from_address(address + _DL_CODE_OFFSET)
    if code.value != _DL_BFLOAT:
        return np.from_dlpack(_Capsule(capsule))
    code.value = _DL_UINT
    return np.from_dlpack(_Capsule(capsule)).view(bfloat16.numpy)


def _typed(value: Any, info: TensorInfo) -> Array:
    if hasattr(value, "toarray"):  # a sparse one, such as SciPy's
        value = value.toarray()
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if info.element == "bfloat16":
        return from_dlpack(value)
    # An object's own conversion knows more: torch's DLPack drops the sign of a negated view.
    return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)


def as_input(info: TensorInfo, value: Any) -> Array:
    """A dense, aligned array of the input's type and rank. It is a copy only where it must be."""
    dtype = info.dtype
    if info.element == "object" and not info.shape:  # a map, or a list of them
        return np.fromiter([value], object).reshape(())
    if type(value) is not np.ndarray and (table := tables.as_table(value)):
        value = tables.matrix(table, info)
    try:
        is_untyped = isinstance(value, _UNTYPED) and not isinstance(value, np.generic)
        array = _from_python(value, dtype) if is_untyped else _typed(value, info)
    except (ValueError, TypeError, OverflowError, BufferError, RuntimeError) as error:
        raise InputError(
            f"input {info.name!r}: expected {info.type}, got a {type(value).__name__}: {error}"
        ) from None
    if info.element == "string" and array.dtype.kind in "OUST":
        array = array.astype(object, copy=False)
        fits = all(
            issubclass(kind, (str, bytes)) for kind in set(map(type, array.ravel().tolist()))
        )
    else:
        fits = array.dtype == dtype or (
            not array.dtype.isnative and array.dtype.newbyteorder() == dtype
        )
    if not fits or (info.shape is not None and array.ndim != len(info.shape)):
        is_opaque = array.dtype.hasobject and not array.ndim
        got = type(value).__name__ if is_opaque else f"{array.dtype}{list(array.shape)}"
        raise InputError(f"input {info.name!r}: expected {info.type}, got {got}")
    if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
        array = np.array(array, dtype, order="C")
    return array if array.dtype is dtype else array.view(dtype)  # the bridge compares by identity


def check_destination(name: str, result: Any, into: Any) -> None:
    """Whether an output can be written into the caller's array."""
    if not isinstance(result, np.ndarray):
        raise InputError(f"out: {name!r} is not a tensor, so it cannot be written into an array")
    if not isinstance(into, np.ndarray) or not into.flags.writeable:
        raise InputError(f"out: {name!r} must be a writable NumPy array")
    if (into.dtype, into.shape) != (result.dtype, result.shape):
        raise InputError(
            f"out: {name!r} is {result.dtype}{list(result.shape)}, "
            f"but its array is {into.dtype}{list(into.shape)}"
        )
