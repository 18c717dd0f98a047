"""All that the compiler produces, and all that a run needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnxite import platforms
from onnxite.dtypes import Array
from onnxite.runtime.signature import Signature, TensorInfo
from onnxite.runtime.watch import Watch

HUGE_PAGE = 2 << 20  # large weights are aligned to this, in memory and in an artifact
UNSAVED = {"saved": False}  # the metadata of a field that is no part of an artifact
# Hears of a block of weights as it is filled, with how many of its bytes are final.
Follower: TypeAlias = Callable[[Array, int], None]


class Port(NamedTuple):
    """A tensor as it crosses into or out of native code."""

    element: str
    rank: int


KEEPER = Port("int64", 1)  # the last input of a model with states


class CheckInfo(NamedTuple):
    kind: str  # "input", "run" or "assumption"
    message: str  # a format string over the context's values


class HostCall(NamedTuple):
    name: str
    attributes: Mapping[str, Any]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    origin: str


class KernelInfo(NamedTuple):
    """One call of a kernel, as a profile names it."""

    function: str
    schedule: str
    origins: tuple[str, ...]
    result: str
    density: int = 1  # how many times float32's multiply-adds its instructions can do in a cycle


class Cut(NamedTuple):
    """One dimension of a state's memory, whose index is `at[axis] // step % size`.

    A size of 0 is as many as the axis needs.
    """

    axis: int
    step: int = 1
    size: int = 0


class StateInfo(NamedTuple):
    """An output that stays in the caller's memory, as an input of the next run."""

    input: str
    output: str
    element: str  # as it is stored
    layout: tuple[Cut, ...]
    # Its shape before the first run: sizes, or the name and the axis of an input that has the size.
    start: tuple[int | tuple[str, int], ...]
    grows: int | None = None  # the axis along which rows are appended
    forgets: bool = True  # whether a run may replace what earlier ones left


@dataclass(frozen=True)
class Plan:
    """What a caller must know about an entry point."""

    signature: Signature
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    slots: int
    checks: tuple[CheckInfo, ...]
    host_calls: tuple[HostCall, ...]
    strings: tuple[str, ...]
    kernels: tuple[KernelInfo, ...]
    peak_memory: str  # bytes, as a formula in the symbolic dimensions
    flops: str = ""  # likewise, with each kernel counted once, in a loop or not
    precision: str = "f32"
    widened: Mapping[str, str] = field(default_factory=dict)  # layers kept wider than that, by name
    states: tuple[StateInfo, ...] = ()  # they are in the signature, and have no ports
    # Host operators by name, as a model has bound them: to register one again does not change it.
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict, metadata=UNSAVED)

    @property
    def assumes(self) -> bool:
        """Whether some valid inputs need other code."""
        return any(check.kind == "assumption" for check in self.checks)


@dataclass(frozen=True)
class Declared:
    """What a model's file, and whoever compiled it, said beyond its signature."""

    overridable: tuple[TensorInfo, ...] = ()  # inputs that have a default value
    defaults: Mapping[str, Array] = field(default_factory=dict)  # of those not folded into the code
    about: Mapping[str, str | int] = field(default_factory=dict)  # producer, graph name and so on
    map_types: Mapping[str, str] = field(default_factory=dict)  # as ONNX spells them, by name
    # The domains and names that its import looked up: a custom operator of no other changes it.
    operators: tuple[tuple[str, str], ...] = ()
    output_shapes: Mapping[str, tuple[int | str | None, ...]] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)  # of the compile, where not the usual


class Build(NamedTuple):
    """A model's code for one kind of CPU."""

    plan: Plan
    features: tuple[str, ...]
    code: bytes
    weights_start: int  # of its own block, within the program's weights


@dataclass(frozen=True)
class Program:
    plan: Plan
    arch: str
    features: tuple[str, ...]  # what a CPU needs to run the code
    code: bytes  # this and the next two are relocatable objects
    runtime: bytes
    bridge: bytes
    weights: Array  # bytes, page-aligned
    declared: Declared = field(default_factory=Declared)
    platform: str = platforms.DEFAULT
    better: tuple[Build, ...] = ()  # the first that a CPU can run takes the place of `code`
    # For weights that lie in a file: how errors name it, and the checksum that it gives for them.
    weights_file: tuple[str, int] | None = field(default=None, metadata=UNSAVED)
    watch: Watch | None = field(default=None, metadata=UNSAVED)  # if a user may write over it


def weights_alignment(size: int) -> int:
    """A huge page can map only a part of a file that is aligned as it is."""
    return HUGE_PAGE if size >= HUGE_PAGE else 4 << 10


def allocate_weights(size: int) -> Array:
    """Zeroed bytes, on huge pages where there are any: weights are streamed on every run."""
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    memory = platforms.nearest().memory.private_pages(size + slack + 1)
    block = np.frombuffer(memory, np.uint8)
    if slack:
        if here := platforms.find():
            here.memory.prefer_huge_pages(memory)
        block = block[-block.ctypes.data % HUGE_PAGE :]
    return block[:size]
