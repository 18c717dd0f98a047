"""The arguments that every tile takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnxite.loops import Builder, Function, parameter
from onnxite.symbolic import Dim


class TileCall(NamedTuple):
    """A *step* is one row of packed weights. The tile takes `run` of them for each tap."""

    rows: Dim
    table: Dim  # for each tap, the address of each left row
    table_stride: Dim  # entries from one tap to the next
    taps: Dim
    first: Dim  # the step of each left row to start from
    run: Dim
    weights: Dim
    sums: Dim
    resume: Dim  # if above 0, it adds to the sums that are there
    ahead: Dim  # memory to prefetch meanwhile
    ahead_step: Dim  # in bytes a step


def define_tile(name: str, write: Callable[[Builder, TileCall], None]) -> Function:
    b, params = Builder(), tuple(map(parameter, TileCall._fields))
    write(b, TileCall(*params))
    return Function(name, params, b.body)
