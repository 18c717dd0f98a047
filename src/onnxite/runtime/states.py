"""The states of one stream, in the memory that compiled code updates."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np

from onnxite.dtypes import Array, as_dtype
from onnxite.errors import RunError
from onnxite.platforms import default_float_mode
from onnxite.runtime.abi import Context, Slot, Table
from onnxite.runtime.containers import flatten, unflatten
from onnxite.runtime.executable import Control, Executable
from onnxite.runtime.program import Cut


def _stored_shape(layout: Sequence[Cut], shape: Sequence[int]) -> list[int]:
    return [cut.size or -(-shape[cut.axis] // cut.step) for cut in layout]


def _padded_shape(layout: Sequence[Cut], shape: Sequence[int]) -> list[int]:
    sizes = [*zip(layout, _stored_shape(layout, shape), strict=True)]
    return [math.prod(n for cut, n in sizes if cut.axis == d) for d in range(len(shape))]


class States:
    """Each is empty until it is given a value. Only one thread at a time may use them."""

    def __init__(self, executable: Executable) -> None:
        plan = executable.program.plan
        self.executable, self._infos = executable, {x.input: x for x in plan.states}
        self._declared = {x.name: x for x in plan.signature.inputs}
        kept = {x.output for x in plan.states}
        self.inputs = [x for x in plan.signature.inputs if x.name not in self._infos]
        self.outputs = [x for x in plan.signature.outputs if x.name not in kept]
        ranks = (len(x.start) for x in plan.states)
        first = Context.SLOTS + len(plan.states) * Slot.WORDS
        ends = [*accumulate(ranks, initial=first)]
        self.keeper = np.zeros(ends[-1], np.int64)
        self.keeper[Context.MAX_MEMORY] = executable.max_memory
        self._numbers = {name: number for number, name in enumerate(self._infos)}
        self._shapes = {x: self.keeper[ends[i] : ends[i + 1]] for x, i in self._numbers.items()}
        self._slots = self.keeper[Context.SLOTS : first].reshape(-1, Slot.WORDS)
        self._growing = {x.input: x.grows for x in plan.states if x.grows is not None}
        self._reserve = executable.runtime_function(Table.RESERVE, 4)
        release, count = executable.runtime_function(Table.RELEASE, 2), len(plan.states)
        self._release = weakref.finalize(self, lambda x: release(x.ctypes.data, count), self.keeper)
        self._release.atexit = False

    def run(self, values: Mapping[str, Any], control: Control | None) -> dict[str, Any]:
        """The outputs that are no states, for the inputs that are none."""
        arrays = flatten(self.inputs, [values[info.name] for info in self.inputs])
        results = unflatten(self.outputs, self.executable.call([*arrays, self.keeper], control))
        return {info.name: x for info, x in zip(self.outputs, results, strict=True)}

    @property
    def length(self) -> int:
        return next((int(self._shapes[name][axis]) for name, axis in self._growing.items()), 0)

    def irreversible(self) -> str | None:
        """A state whose earlier values are not had by cutting all to one length."""
        length = self.length
        lost = (name for name, info in self._infos.items() if info.forgets)
        unequal = (x for x, axis in self._growing.items() if self._shapes[x][axis] != length)
        return next(chain(lost, unequal), None)

    def truncate(self, length: int) -> None:
        for name, axis in self._growing.items():
            self._shapes[name][axis] = length

    def get(self, name: str) -> Array:
        """A dense copy, in the type that the model declares."""
        layout, shape = self._infos[name].layout, self._shapes[name].tolist()
        padded = self._by_axis(name).reshape(_padded_shape(layout, shape))
        return np.array(padded[tuple(map(slice, shape))], self._declared[name].dtype, order="C")

    def put(self, name: str, array: Array) -> None:
        padded = _padded_shape(self._infos[name].layout, array.shape)
        with default_float_mode(), np.errstate(over="ignore"):
            values = array.astype(as_dtype(self._infos[name].element).numpy, copy=False)
        if padded != list(array.shape):
            values = np.pad(values, [(0, n - m) for n, m in zip(padded, array.shape, strict=True)])
        self._resize(name, array.shape)
        place = self._by_axis(name)
        place[...] = values.reshape(place.shape)

    def start(self, name: str, inputs: Mapping[str, Any]) -> None:
        """Zeros, of the shape that goes with these other inputs."""
        sizes = self._infos[name].start
        self._resize(name, [n if isinstance(n, int) else inputs[n[0]].shape[n[1]] for n in sizes])
        self._stored(name).fill(0)

    def lend(self, arrays: Mapping[str, Array]) -> None:
        """The caller's dense arrays are all of the states from now on, and none can grow."""
        self._release.detach()
        self.keeper[Context.MAX_MEMORY] = 0
        for name, number in self._numbers.items():
            self._slots[number] = arrays[name].ctypes.data, arrays[name].nbytes
            self._shapes[name][:] = arrays[name].shape

    def copy(self) -> States:
        twin = States(self.executable)
        for name, shape in self._shapes.items():
            twin._resize(name, shape.tolist())
            twin._stored(name)[...] = self._stored(name)
        return twin

    def _resize(self, name: str, shape: Sequence[int]) -> None:
        info = self._infos[name]
        size = math.prod(_stored_shape(info.layout, shape)) * as_dtype(info.element).itemsize
        self._shapes[name][:] = 0  # its block may go before a larger one is refused
        if not self._reserve(self.keeper.ctypes.data, self._numbers[name], min(size, 2**62), 0):
            raise RunError(
                f"out of memory: the state {name!r} needs {size:,} bytes, with "
                f"max_memory at {self.executable.max_memory:,}"
            )
        self._shapes[name][:] = shape

    def _stored(self, name: str) -> Array:
        info = self._infos[name]
        shape = _stored_shape(info.layout, self._shapes[name].tolist())
        dtype = as_dtype(info.element)
        address = int(self._slots[self._numbers[name], Slot.ADDRESS])
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return np.frombuffer(memoryview(memory), dtype.numpy).reshape(shape)

    def _by_axis(self, name: str) -> Array:
        layout = self._infos[name].layout
        order = sorted(
            range(len(layout)), key=lambda d: (layout[d].axis, -layout[d].step, layout[d].size)
        )
        return self._stored(name).transpose(order)
