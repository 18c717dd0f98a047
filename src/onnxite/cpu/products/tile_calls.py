"""The arguments that every tile takes, and what all tiles do with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnxite.cpu.description import Cpu
from onnxite.dtypes import DType
from onnxite.loops import Buffer, Builder, Function, lane, parameter
from onnxite.symbolic import Dim, as_index, ceil_div, const, equal


class TileCall(NamedTuple):
    """A *step* is the microkernel's. The tile takes `run` of them for each tap."""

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
    copy: Dim = 0  # where a tile that `copies` leaves the weights that it has widened


def define_tile(name: str, write: Callable[[Builder, TileCall], None]) -> Function:
    b, params = Builder(), tuple(map(parameter, TileCall._fields))
    write(b, TileCall(*params))
    return Function(name, params, b.body)


def cleared_sums(b: Builder, call: TileCall, dtype: DType, panel: int, cpu: Cpu) -> Buffer:
    """For a tile that adds to them in memory as it goes."""
    lanes, sums = cpu.lanes(dtype), Buffer(as_index(call.sums), dtype)
    with b.when(equal(call.resume, 0)), b.loop(call.rows) as row:
        for start in range(0, panel, lanes):
            b.store(sums, row * panel + start + lane(lanes), const(0, dtype))
    return sums


def prefetch_step(
    b: Builder,
    call: TileCall,
    step: Dim,
    step_bytes: int,
    rows: int,
    cpu: Cpu,
    part: tuple[Dim, int] = (0, 1),
    word: tuple[int, int] = (0, 1),
) -> None:
    """What a tile of so many `rows` fetches ahead during a step; or during one `word` of one `part`
    of a step, each out of so many.
    """
    lines = max(step_bytes // cpu.target.cache_line, 1)
    if rows > (few := cpu.costs.products.streaming_rows):
        lines = min(lines, prefetched_lines(step_bytes, cpu, is_short=rows <= 2 * few))
    each = -(-lines // part[1])
    gap = ceil_div(call.ahead_step, each * part[1])
    for i in range(each * word[0] // word[1], each * (word[0] + 1) // word[1]):
        b.call("prefetch", call.ahead + step * call.ahead_step + (part[0] * each + i) * gap)


def prefetched_lines(step_bytes: int, cpu: Cpu, *, is_short: bool = True) -> int:
    """A short tile is likely to be one of only two."""
    costs = cpu.costs.products
    tiles = 2 if is_short else costs.fetching_tiles
    return max(costs.prefetched_lines, step_bytes // cpu.target.cache_line // tiles)
