"""Runs of one model that pass its state from each to the next."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Set
from numbers import Integral
from typing import Any

from onnxite.driver.variants import Overrides, Variants
from onnxite.dtypes import Array
from onnxite.errors import InputError
from onnxite.runtime.executable import AssumptionError, Control, Executable
from onnxite.runtime.states import States

Prepare = Callable[[Mapping[str, Any]], tuple[dict[str, Any], Overrides]]


class Stream:
    """From `Model.stream`. Streams of one model share its weights, and may run at once."""

    def __init__(self, variants: Variants, prepare: Prepare, required: Set[str]) -> None:
        self._variants, self._prepare, self._lock = variants, prepare, threading.RLock()
        self._first = first = variants.executable({})
        self._states, self._is_started = States(first), False
        self._infos = {x.input: x for x in first.program.plan.states}
        self._required = required - self._infos.keys()
        fed = [*self._states.inputs, *self._states.outputs]
        self._has_shortcut = not first.needs_python and all(info.is_plain for info in fed)
        self._inputs = [info.name for info in self._states.inputs]
        self._outputs = [info.name for info in self._states.outputs]
        optional = (info.name for info in first.program.declared.overridable)
        self._known = {*self._inputs, *self._infos, *optional}

    def run(self, feeds: Mapping[str, Any], *, timeout: float | None = None) -> dict[str, Any]:
        """The outputs that are no state. A state that `feeds` names takes that value first."""
        with self._lock:
            states = self._states
            is_usual = self._is_started and self._has_shortcut and timeout is None
            if is_usual and type(feeds) is dict and len(feeds) == len(self._inputs):
                results = states.executable.attempt((*map(feeds.get, self._inputs), states.keeper))
                if results is not None:
                    return dict(zip(self._outputs, results))  # noqa: B905 (a keyword is slow)
            return self._run(feeds, None if timeout is None else Control.within(timeout))

    @property
    def state(self) -> Mapping[str, Array]:
        """Copies, by the inputs' names. There are none before the first run."""
        return _Values(self)

    @property
    def length(self) -> int:
        """The rows of the states that grow."""
        with self._lock:
            return self._states.length if self._is_started else 0

    def truncate(self, length: int) -> None:
        """Keep only the first rows of the states that grow."""
        with self._lock:
            if not isinstance(length, Integral) or not 0 <= length <= self.length:
                raise InputError(
                    f"the stream has {self.length} rows, and cannot be cut to {length!r}"
                )
            if (lost := self._states.irreversible()) is None:
                self._states.truncate(int(length))
            elif length == 0:
                self.reset()
            elif length < self.length:
                raise InputError(
                    f"the state {lost!r} is not one that only grows with the stream's length, "
                    "so it cannot be cut back: keep a copy of the stream instead"
                )

    def reset(self) -> None:
        """Back to before the first run."""
        with self._lock:
            self._is_started = False

    def copy(self) -> Stream:
        """A stream that goes on from here by itself."""
        twin = Stream(self._variants, self._prepare, self._required)
        with self._lock:
            if self._is_started:
                twin._states, twin._is_started = self._states.copy(), True
        return twin

    def __copy__(self) -> Stream:
        return self.copy()

    def __deepcopy__(self, _: Any) -> Stream:
        return self.copy()

    def _run(self, feeds: Mapping[str, Any], control: Control | None) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"expected a dict of inputs by name, got {type(feeds).__name__}")
        if not self._required <= feeds.keys() <= self._known:
            raise InputError(f"expected the inputs {self._inputs}, got {list(feeds)}")
        values, overrides = self._prepare(feeds)
        values = {**self._first.program.declared.defaults, **values}
        given = {name: values[name] for name in self._infos if name in feeds}
        states = self._states
        if given and self._is_started:  # in other memory, so that a failure loses nothing
            states = self._holding(self._first, {**self.state, **given})
        elif not self._is_started:
            states = states if states.executable is self._first else States(self._first)
            for name in self._infos:
                first = values[name]  # what is fed, or else the model's default
                states.start(name, values) if first is None else states.put(name, first)
        try:
            if overrides or states.executable is not self._first:
                raise AssumptionError
            results = states.run(values, control)
        except AssumptionError:  # other code has a layout of its own, so the states pass as copies
            values |= {name: states.get(name) for name in self._infos}
            executable, outputs = self._variants.call(values, overrides, control)
            infos = executable.program.plan.signature.outputs
            results = {info.name: x for info, x in zip(infos, outputs, strict=True)}
            finals = {name: results.pop(info.output) for name, info in self._infos.items()}
            states = self._holding(self._first if overrides else executable, finals)
        self._states, self._is_started = states, True
        return results

    def _holding(self, executable: Executable, arrays: Mapping[str, Array]) -> States:
        states = States(executable)
        for name, array in arrays.items():
            states.put(name, array)
        return states


class _Values(Mapping[str, Array]):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __getitem__(self, name: str) -> Array:
        with self._stream._lock:
            if name not in [*self]:
                raise KeyError(name)
            return self._stream._states.get(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stream._infos if self._stream._is_started else ())

    def __len__(self) -> int:
        return len([*self.__iter__()])
