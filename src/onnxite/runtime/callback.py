"""The Python side of host operators, and the table that stands between objects and handles."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxite import host
from onnxite.dtypes import Array, DType, as_dtype, string
from onnxite.errors import OnnxiteError, RunError
from onnxite.runtime import abi
from onnxite.runtime.abi import Status
from onnxite.runtime.program import HostCall, Plan, Port


class Strings:
    """A program's own strings, which have the first handles in every run."""

    def __init__(self, constants: Sequence[str]) -> None:
        self.values = constants or [""]
        self.handles = {text: handle for handle, text in enumerate(self.values)}


def _text(value: Any) -> str:
    if not isinstance(value, (str, bytes)):
        raise TypeError(f"expected strings, got {type(value).__name__}")
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


class Objects:
    """One run's strings and other objects. Native code holds each as its position here.

    Equal strings share a handle, so that comparing handles compares strings.
    """

    def __init__(self, constants: Strings) -> None:
        self._constants = constants
        self._values: list[Any] = []
        self._strings: dict[str, int] = {}

    def _add(self, values: list[Any]) -> range:
        first = len(self._constants.values) + len(self._values)
        self._values += values
        return range(first, first + len(values))

    def _add_strings(self, values: list[Any]) -> Iterator[int]:
        """No step calls Python code for each string, which would take longer than most runs."""
        if not set(map(type, values)) <= {str}:
            values = [*map(_text, values)]
        own = map(self._strings.setdefault, values, self._add(values))
        return map(self._constants.handles.get, values, own)

    def to_native(self, array: Array, element: DType) -> Array:
        """The array as native code sees it."""
        if element.kind != "handle":
            return array
        values = array.ravel().tolist()
        handles = self._add_strings(values) if element is string else self._add(values)
        return np.fromiter(handles, np.int64, array.size).reshape(array.shape)

    def from_native(self, array: Array, element: DType) -> Array:
        if element.kind != "handle":
            return array
        constants, own, count = self._constants.values, self._values, len(self._constants.values)
        values = (constants[n] if n < count else own[n - count] for n in array.ravel().tolist())
        return np.fromiter(values, object, array.size).reshape(array.shape)


def _words(address: int, count: int) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * count).from_address(address)


def _conform(value: Any, port: Port, shape: Sequence[int]) -> Array:
    """An operator's result, which must be as declared. A dimension of -1 may be anything."""
    element = as_dtype(port.element)
    array = np.asarray(value, object if element.kind == "handle" else None)
    fits = array.ndim == len(shape) and all(
        want in (-1, got) for want, got in zip(shape, array.shape, strict=True)
    )
    if not fits or array.dtype.newbyteorder("=") != element.numpy:
        dims = ", ".join("?" if n < 0 else str(n) for n in shape)
        raise RunError(
            f"it must return {element.numpy}[{dims}], not {array.dtype}{list(array.shape)}"
        )
    return np.asarray(array, element.numpy, order="C")


class Callback:
    """What the bridge calls at a host operator. An exception ends the run and reaches its caller.

    `reserve(slot, size)` gives the address of that many bytes in a slot, or 0.
    """

    def __init__(self, plan: Plan, reserve: Callable[[int, int], int], objects: Objects) -> None:
        self._calls, self._reserve, self._objects = plan.host_calls, reserve, objects
        self._functions = plan.functions

    def __call__(self, operator: int, inputs: int, slots: int, shapes: int) -> int:
        call = self._calls[operator]
        records = _words(inputs, 2 * len(call.inputs))
        arrays = [
            self._read(port, records[2 * i], records[2 * i + 1])
            for i, port in enumerate(call.inputs)
        ]
        declared = []
        for port in call.outputs:
            declared.append(_words(shapes, port.rank))
            shapes += port.rank * abi.WORD
        try:
            results = self._apply(call, arrays, [list(shape) for shape in declared])
        except Exception as error:
            cause = error if isinstance(error, OnnxiteError) else f"{type(error).__name__}: {error}"
            raise RunError(f"{call.origin or call.name}: {cause}") from error
        for result, slot, shape in zip(results, _words(slots, len(results)), declared, strict=True):
            address = self._reserve(slot, result.nbytes)
            if not address:
                return Status.OUT_OF_MEMORY
            ctypes.memmove(address, result.ctypes.data, result.nbytes)
            shape[:] = list(result.shape)
        return Status.OK

    def _read(self, port: Port, data: int, shape: int) -> Array:
        """A copy, since the operator may keep it after the run has reused the memory."""
        element = as_dtype(port.element)
        array = np.empty(list(_words(shape, port.rank)), element.storage)
        ctypes.memmove(array.ctypes.data, data, array.nbytes)
        return self._objects.from_native(array, element)

    def _apply(self, call: HostCall, arrays: list[Array], shapes: list[list[int]]) -> list[Array]:
        function = self._functions.get(call.name) or host.lookup(call.name)
        result = function(*arrays, **call.attributes)
        results = result if isinstance(result, tuple) else (result,)
        if len(results) != len(call.outputs):
            raise RunError(f"it must return {len(call.outputs)} arrays, not {len(results)}")
        return [
            self._objects.to_native(_conform(value, port, shape), as_dtype(port.element))
            for value, port, shape in zip(results, call.outputs, shapes, strict=True)
        ]
