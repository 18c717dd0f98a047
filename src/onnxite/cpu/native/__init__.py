"""The native code that all models share, written in the loop IR."""

from __future__ import annotations

from collections.abc import Callable

from onnxite import platforms
from onnxite.cpu.native import bridge, pool, services
from onnxite.loops import Builder, Module, address_of
from onnxite.lowering.records import define, words
from onnxite.runtime import abi
from onnxite.target import Target

_FUNCTIONS = {
    abi.Table.PARALLEL: "parallel",
    abi.Table.RESERVE: "reserve",
    abi.Table.RELEASE: "release",
    abi.Table.CLOCK: "clock_ns",
    abi.Table.RECORD: "record",
    abi.Table.STOP: "stop_workers",
    abi.Table.RESEED: "reseed",
    abi.Table.ALLOW_MATRICES: "allow_matrices",
    abi.Table.RESERVE_OUTPUT: "reserve_output",
}


def _table(b: Builder) -> None:
    for position, name in _FUNCTIONS.items():
        b.store(words(address_of("table")), position, address_of(name))
    b.return_if(True, address_of("table"))


def runtime_module(target: Target) -> Module:
    """The pool and the arena, which reach the system only through the platform's `SystemCalls`."""
    system = platforms.for_code(target.platform).system_calls(target.arch)._asdict()
    externs = system.pop("externs")
    functions = [
        *(define(write, name) for name, write in system.items()),
        *map(define, (*pool.FUNCTIONS, *services.FUNCTIONS)),
        define(_table, abi.RUNTIME_TABLE, exported=True),
    ]
    sizes = {**pool.GLOBALS, **services.GLOBALS, "table": abi.Table.WORDS * abi.WORD}
    return Module(functions, sizes, externs)


def bridge_module(target: Target) -> Module:
    system = platforms.for_code(target.platform).system_calls(target.arch)
    exports: dict[str, Callable[..., None]] = {
        abi.BRIDGE: bridge.bridge,
        abi.BRIDGE_HOST: bridge.host,
        abi.BRIDGE_POLL: bridge.poll,
    }
    functions = [define(write, name, exported=True) for name, write in exports.items()]
    helpers = define(system.deallocate, "deallocate"), define(bridge.free_block)
    return Module([*helpers, *functions], externs={**system.externs, **bridge.CPYTHON})
