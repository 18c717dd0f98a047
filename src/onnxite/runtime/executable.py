"""A loaded program, and the contexts in which it is called."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onnxite.dtypes import Array, as_dtype
from onnxite.errors import InputError, OnnxiteError, RunError
from onnxite.runtime import abi
from onnxite.runtime.abi import Call, Context, Slot, Status, Table
from onnxite.runtime.loader import Image
from onnxite.runtime.program import Program

_WORD = ctypes.c_int64


class AssumptionError(InputError):
    """The inputs are valid, but are of a kind that this compiled code leaves out."""


class _Shared(NamedTuple):
    """The code that all models use. It is never unloaded: parked workers are inside it."""

    images: tuple[Image, ...]
    table: int
    bridge: Callable[[int, tuple[Any, ...]], tuple[Array, ...] | int]
    numpy: int


_shared: dict[int, _Shared] = {}
_loading = threading.Lock()
os.register_at_fork(
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
)


def _load_shared(program: Program) -> _Shared:
    with _loading:
        if abi.VERSION not in _shared:
            images = runtime, bridge = Image(program.runtime), Image(program.bridge)
            for image in images:  # not even at exit
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(image))
            unwrap = ctypes.PYFUNCTYPE(_WORD, ctypes.py_object, _WORD)
            capsule = np._core.multiarray._ARRAY_API  # type: ignore[attr-defined]
            call = ctypes.PYFUNCTYPE(ctypes.py_object, _WORD, ctypes.py_object)
            _shared[abi.VERSION] = _Shared(
                images,
                ctypes.CFUNCTYPE(_WORD)(runtime.addresses[abi.RUNTIME_TABLE])(),
                call(bridge.addresses[abi.BRIDGE]),
                unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, 0),
            )
        return _shared[abi.VERSION]


def runtime_function(table: int, function: Table, arity: int) -> Callable[..., int]:
    address = _WORD.from_address(table + function * abi.WORD).value
    return ctypes.CFUNCTYPE(_WORD, *[_WORD] * arity)(address)


class Frame:
    """One call's context and working memory. It serves one call at a time, and is reused."""

    def __init__(self, program: Program, shared: _Shared, entry: int) -> None:
        plan = program.plan
        self.context = np.zeros(Context.SLOTS + plan.slots * Slot.WORDS, np.int64)
        self.context[Context.TABLE] = shared.table
        self.context[Context.WEIGHTS] = program.weights.ctypes.data
        self.context[Context.SEED] = int.from_bytes(os.urandom(7))
        self._inputs = np.zeros(2 * len(plan.inputs), np.int64)
        self._shapes = np.zeros(sum(port.rank for port in plan.outputs), np.int64)
        ports = (*plan.inputs, *plan.outputs)
        self._dtypes = [as_dtype(port.element).storage for port in ports]
        fields = {
            Call.ENTRY: entry,
            Call.CONTEXT: self.context.ctypes.data,
            Call.NUMPY: shared.numpy,
            Call.HEADER: object.__basicsize__,
            Call.INPUT_COUNT: len(plan.inputs),
            Call.OUTPUT_COUNT: len(plan.outputs),
            Call.INPUTS: self._inputs.ctypes.data,
            Call.SHAPES: self._shapes.ctypes.data,
        }
        types = [x for t, port in zip(self._dtypes, ports, strict=True) for x in (id(t), port.rank)]
        self._call = np.array([*fields.values(), *types], np.int64)
        self.address = self._call.ctypes.data
        release = runtime_function(shared.table, Table.RELEASE, 2)
        free = lambda context: release(context.ctypes.data, plan.slots)
        weakref.finalize(self, free, self.context).atexit = False


class Executable:
    """Any number of threads may call it at once: each call borrows a frame of its own."""

    def __init__(self, program: Program, threads: int, max_memory: int) -> None:
        self.program, self.threads, self.max_memory = program, threads, max_memory
        self._shared = _load_shared(program)
        self._image = Image(program.code)
        self.bridge = self._shared.bridge
        self.idle: list[Frame] = []

    def borrow(self) -> Frame:
        """A frame, to be put back in `idle` after the call."""
        try:
            return self.idle.pop()
        except IndexError:
            frame = Frame(self.program, self._shared, self._image.addresses[abi.ENTRY])
            frame.context[Context.THREADS] = self.threads
            frame.context[Context.MAX_MEMORY] = self.max_memory
            return frame

    def call(self, arrays: tuple[Any, ...]) -> tuple[Array, ...] | None:
        """The outputs; or None, having done nothing, if an argument needs converting first."""
        frame = self.borrow()
        try:
            result = self.bridge(frame.address, arrays)
            if isinstance(result, tuple):
                return result
            if result == Status.NEEDS_CONVERSION:
                return None
            raise self.error(result, frame)
        finally:
            self.idle.append(frame)

    def error(self, status: int, frame: Frame) -> OnnxiteError:
        values = frame.context[Context.VALUES : Context.SLOTS].tolist()
        if status == Status.OUT_OF_MEMORY:
            return RunError(
                f"out of memory: a tensor needs {values[0]:,} bytes, with "
                f"{frame.context[Context.MEMORY]:,} in use and a limit of {self.max_memory:,}"
            )
        if status == Status.CANCELLED:
            return RunError("the run was stopped")
        kind, message = self.program.plan.checks[status - 1]
        error = {"input": InputError, "run": RunError, "assumption": AssumptionError}[kind]
        return error(message.format(*values))
