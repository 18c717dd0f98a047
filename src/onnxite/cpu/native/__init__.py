"""The native code that all models share, written in the loop IR."""

from __future__ import annotations

from collections.abc import Callable

from onnxite.cpu.native import bridge, pool, services
from onnxite.loops import Builder, Module, address_of
from onnxite.lowering.records import define, words
from onnxite.runtime import abi


def _table(b: Builder) -> None:
    names = "parallel", "reserve", "release", "clock_ns", "record", "stop_workers", "reseed"
    for position, name in enumerate(names):
        b.store(words(address_of("table")), position, address_of(name))
    b.return_if(True, address_of("table"))


def runtime_module(arch: str) -> Module:
    """The pool, the arena and the clock. It needs only libc and POSIX threads."""
    writers = (*pool.FUNCTIONS, *services.FUNCTIONS, services.reseed_on(arch))
    functions = [define(write) for write in writers]
    functions.append(define(_table, abi.RUNTIME_TABLE, exported=True))
    return Module(functions, {**pool.GLOBALS, "table": abi.Table.WORDS * abi.WORD})


def bridge_module() -> Module:
    exports: dict[str, Callable[..., None]] = {
        abi.BRIDGE: bridge.bridge,
        abi.BRIDGE_HOST: bridge.host,
        abi.BRIDGE_POLL: bridge.poll,
    }
    functions = [define(write, name, exported=True) for name, write in exports.items()]
    return Module([define(bridge.free_block), *functions])
