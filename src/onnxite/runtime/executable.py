"""A loaded program, and the contexts in which it is called."""

from __future__ import annotations

import ctypes
import hashlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from onnxite import host, platforms
from onnxite.dtypes import Array, as_dtype
from onnxite.errors import InputError, OnnxiteError, RunError
from onnxite.runtime import abi
from onnxite.runtime.abi import Call, Context, Slot, Status, Table
from onnxite.runtime.callback import Callback, Objects, Strings
from onnxite.runtime.program import Program

_WORD = ctypes.c_int64
_MEMORY = int(Context.MEMORY)
_WORTH_TRIMMING = 16 << 20  # bytes; less is kept for good
_SMALLER_RUNS = 16  # in a row, after which more is given back


class AssumptionError(InputError):
    """The inputs are valid, but are of a kind that this compiled code leaves out."""


class _Shared(NamedTuple):
    """The code that all models use. It is never unloaded: parked workers are inside it."""

    table: int
    bridge: Callable[[int, tuple[Any, ...]], tuple[Array, ...] | int]
    host: int
    poll: int
    numpy: int


# Keyed by the code itself: an artifact from another release runs on the runtime that it came with.
_shared: dict[tuple[bytes, bytes], _Shared] = {}


def _load_shared(program: Program) -> _Shared:
    """It takes no lock, which a fork could strand: if threads race, the first one wins."""
    key = program.runtime, program.bridge
    if key not in _shared:
        load = platforms.current().loader.load
        images = runtime, bridge = load(program.runtime), load(program.bridge)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(images))  # not even at exit
        unwrap = ctypes.PYFUNCTYPE(_WORD, ctypes.py_object, _WORD)
        capsule = np._core.multiarray._ARRAY_API  # type: ignore[attr-defined]
        call = ctypes.PYFUNCTYPE(ctypes.py_object, _WORD, ctypes.py_object)
        loaded = _Shared(
            ctypes.CFUNCTYPE(_WORD)(runtime.addresses[abi.RUNTIME_TABLE])(),
            call(bridge.addresses[abi.BRIDGE]),
            bridge.addresses[abi.BRIDGE_HOST],
            bridge.addresses[abi.BRIDGE_POLL],
            unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, 0),
        )
        _shared.setdefault(key, loaded)
    return _shared[key]


def runtime_function(table: int, function: Table, arity: int) -> Callable[..., int]:
    address = _WORD.from_address(table + function * abi.WORD).value
    return ctypes.CFUNCTYPE(_WORD, *[_WORD] * arity)(address)


@dataclass
class Control:
    """How calls are to be watched and stopped."""

    timeout: float | None = None  # seconds
    log: Array | None = None  # what `Context.PROFILE` points to
    stopped: bool = False
    running: dict[int, Array] = field(default_factory=dict)  # the contexts of calls under way

    @classmethod
    def within(cls, timeout: Any) -> Control:
        """From the user's argument, which is checked."""
        if not (isinstance(timeout, Real) and float(timeout) > 0):
            raise InputError(f"timeout must be a positive number of seconds, got {timeout!r}")
        return cls(float(timeout))

    def stop(self) -> None:
        """From any thread: end the calls under this control."""
        self.stopped = True
        for context in list(self.running.values()):
            context[Context.CANCEL] = 1

    def attach(self, context: Array) -> None:
        self.running[id(context)] = context
        if self.stopped:
            context[Context.CANCEL] = 1
        if self.timeout is not None:
            deadline = time.perf_counter_ns() + self.timeout * 1e9
            context[Context.DEADLINE] = min(deadline, 2**62)
        if self.log is not None:
            self.log[0] = 0
            context[Context.PROFILE] = self.log.ctypes.data

    def detach(self, context: Array) -> None:
        del self.running[id(context)]
        context[Context.DEADLINE] = context[Context.PROFILE] = 0


_frames: weakref.WeakSet[Frame] = weakref.WeakSet()


def _adopt_frames() -> None:
    for frame in _frames:
        frame.adopt()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_adopt_frames)


class Frame:
    """One call's context and working memory. It serves one call at a time, and is reused."""

    def __init__(self, program: Program, shared: _Shared, entry: int) -> None:
        plan = program.plan
        self.context = np.zeros(Context.SLOTS + plan.slots * Slot.WORDS, np.int64)
        self.context[Context.TABLE] = shared.table
        self.context[Context.WEIGHTS] = program.weights.ctypes.data
        self.context[Context.HOST] = shared.host
        self.context[Context.POLL] = shared.poll
        self.adopt()
        _frames.add(self)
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
        self._reserve = runtime_function(shared.table, Table.RESERVE, 4)
        release = runtime_function(shared.table, Table.RELEASE, 2)
        free = lambda context: release(context.ctypes.data, plan.slots)
        self.release = weakref.finalize(self, free, self.context)
        self.release.atexit = False
        self.words = self.context.data  # quicker to read
        self._largest_run = self._smaller_runs = 0

    def is_oversized(self, arrays: Sequence[Array]) -> bool:
        """After a run. Its inputs and outputs stand for its need of memory."""
        size = sum(array.nbytes for array in arrays)
        self._largest_run = max(self._largest_run, size)
        self._smaller_runs = self._smaller_runs + 1 if 2 * size < self._largest_run else 0
        return self._smaller_runs >= _SMALLER_RUNS

    def adopt(self) -> None:
        """Make it this process's own. Code from before `Table.RESEED` counts on from this seed."""
        self.context[Context.SIGNALLED] = threading.main_thread().ident or 0
        self.context[Context.SEED] = int.from_bytes(os.urandom(7))

    def reserve(self, slot: int, size: int) -> int:
        return self._reserve(self.context.ctypes.data, slot, size, 0)


class Executable:
    """Any number of threads may call it at once: each call borrows a frame of its own."""

    def __init__(
        self,
        program: Program,
        threads: int,
        max_memory: int,
        flush_denormals: bool = False,
        seed: int | None = None,
    ) -> None:
        self.program, self.threads, self.max_memory = program, threads, max_memory
        self.flush_denormals = flush_denormals
        self._seed, self._frames_made = seed, itertools.count()
        plan = program.plan
        for call in plan.host_calls:
            host.lookup(call.name)  # a missing one is better found now than in mid-run
        self._takes = [as_dtype(port.element) for port in plan.inputs]
        self._gives = [as_dtype(port.element) for port in plan.outputs]
        self.needs_python = bool(plan.host_calls) or any(
            element.kind == "handle" for element in (*self._takes, *self._gives)
        )
        self._strings = Strings(plan.strings)
        self._shared = _load_shared(program)
        self._image = platforms.current().loader.load(program.code)
        self._bridge = self._shared.bridge
        self._watch = program.watch
        self._idle: list[Frame] = []

    def _new_frame(self) -> Frame:
        frame = Frame(self.program, self._shared, self._image.addresses[abi.ENTRY])
        frame.context[Context.THREADS] = self.threads
        frame.context[Context.MAX_MEMORY] = self.max_memory
        frame.context[Context.FLUSH_DENORMALS] = self.flush_denormals
        if self._seed is not None:  # each frame has a sequence of its own
            digest = hashlib.sha256(b"%d %d" % (self._seed, next(self._frames_made))).digest()
            frame.context[Context.SEED] = int.from_bytes(digest[:7]) - 2**62
        return frame

    def trim(self) -> None:
        """Give back the working memory that no call is using."""
        idle, self._idle = self._idle, []
        with suppress(IndexError):  # a call may be taking one too
            while True:
                idle.pop().release()
        platforms.current().memory.return_free_memory()

    def _finish(self, frame: Frame, inputs: tuple[Array, ...], outputs: tuple[Array, ...]) -> None:
        is_large = frame.words[_MEMORY] > _WORTH_TRIMMING
        is_oversized = is_large and frame.is_oversized((*inputs, *outputs))
        self._idle.append(frame)
        if is_oversized:
            self.trim()

    def runtime_function(self, function: Table, arity: int) -> Callable[..., int]:
        return runtime_function(self._shared.table, function, arity)

    def attempt(self, arguments: tuple[Any, ...]) -> tuple[Array, ...] | None:
        """The cheapest call, for a program that never `needs_python`. The arguments may be
        anything. None means that something is amiss, which `call` will mend or report.
        """
        if self._watch:
            self._watch.check()
        try:
            frame = self._idle.pop()
        except IndexError:
            return None
        result = self._bridge(frame.address, arguments)
        if isinstance(result, tuple):
            self._finish(frame, arguments, result)
            return result
        if result != Status.OUT_OF_MEMORY:
            self._idle.append(frame)
        return None

    def call(self, arrays: Sequence[Array], control: Control | None = None) -> tuple[Array, ...]:
        """The outputs, for dense arrays of the right types and ranks."""
        if self._watch:
            self._watch.check()
        if not self.needs_python:
            return self._run(tuple(arrays), control, None)
        objects = Objects(self._strings)
        results = self._run(tuple(map(objects.to_native, arrays, self._takes)), control, objects)
        return tuple(map(objects.from_native, results, self._gives))

    def _run(
        self, arrays: tuple[Array, ...], control: Control | None, objects: Objects | None
    ) -> tuple[Array, ...]:
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._new_frame()
        context = frame.context
        held = context[Context.MEMORY]
        if objects is not None:
            callback = Callback(self.program.plan, frame.reserve, objects)
            context[Context.HOST_DATA] = id(callback)
        if control is not None:
            control.attach(context)
        try:
            result = self._bridge(frame.address, arrays)
        finally:
            if control is not None:
                control.detach(context)
        is_reusable = not (control and control.stopped)  # or its context may stay flagged
        if isinstance(result, tuple):
            if is_reusable:
                self._finish(frame, arrays, result)
            return result
        record = context.copy()
        if is_reusable and result != Status.OUT_OF_MEMORY:
            self._idle.append(frame)
        if result == Status.OUT_OF_MEMORY:
            frame.release()
            if held:  # it may have run out only for what earlier runs left
                return self._run(arrays, control, objects)
        raise self._error(result, record, control)

    def _error(self, status: int, context: Array, control: Control | None) -> OnnxiteError:
        values = context[Context.VALUES : Context.SLOTS].tolist()
        if status == Status.OUT_OF_MEMORY:
            return RunError(
                f"out of memory: a tensor needs {values[0]:,} bytes, with "
                f"{context[Context.MEMORY]:,} in use and max_memory at {self.max_memory:,}"
            )
        if status == Status.CANCELLED:
            if control and not control.stopped:
                return RunError(f"the run passed its timeout of {control.timeout} s")
            return RunError("the run was stopped")
        if status == Status.OUT_OF_BOUNDS:
            number = context[Context.FAULT] - 1
            kernel = self.program.plan.kernels[number] if number >= 0 else None
            place = f"{kernel.function} ({', '.join(kernel.origins)})" if kernel else "the entry"
            return RunError(f"{place} reached out of bounds: this is a bug in Onnxite")
        assert status > 0, Status(status)
        kind, message = self.program.plan.checks[status - 1]
        error = {"input": InputError, "run": RunError, "assumption": AssumptionError}[kind]
        return error(message.format(*values))
