"""The loop IR, its builder and its printer."""

from onnxite.loops.builder import Builder, parameter
from onnxite.loops.ir import Buffer, Function, Load, Module, load
from onnxite.loops.vector import across, address_of, any_lane, dot, lane, shuffle

__all__ = [
    "Buffer",
    "Builder",
    "Function",
    "Load",
    "Module",
    "across",
    "address_of",
    "any_lane",
    "dot",
    "lane",
    "load",
    "parameter",
    "shuffle",
]
