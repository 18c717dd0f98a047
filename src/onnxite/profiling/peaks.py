"""This machine's peak arithmetic and memory rates, measured by code that we generate."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import cache
from threading import Thread
from typing import NamedTuple

from onnxite import platforms
from onnxite.driver import compiler
from onnxite.dtypes import float32
from onnxite.loops import Buffer, Builder, Module, lane
from onnxite.lowering.records import define
from onnxite.runtime.program import allocate_weights
from onnxite.symbolic import Expr, apply
from onnxite.target import Target, host

_STEPS = 400_000
_STREAMS = 8  # one stream does not keep enough reads in flight
_BYTES = 256 << 20  # well beyond most caches
_CACHED = 16 << 10, 256 << 10, 4 << 20  # bytes for each thread, which three levels of cache hold
_SECONDS = 0.1  # for each peak, which is the best of many short tries


class Peaks(NamedTuple):
    gflops: float  # float32
    # For so many bytes and more, the GB/s of the cache that holds them. The last is main memory's.
    rates: tuple[tuple[int, float], ...]


def _chains(target: Target) -> int:
    return target.vector_registers - 4


def _module(target: Target) -> Module:
    lanes = target.lanes(float32)

    def multiply_add(b: Builder, address: Expr, steps: Expr) -> None:
        data = Buffer(address, float32)
        places = [i * lanes + lane(lanes) for i in range(_chains(target) + 1)]
        factor, *totals = (b.variable(data[place]) for place in places)
        with b.loop(steps):
            for total in totals:
                b.assign(total, apply("fma", total, factor, factor))
        for place, total in zip(places, totals, strict=False):
            b.store(data, place, total)

    def read(b: Builder, address: Expr, count: Expr, passes: Expr) -> None:
        data, length = Buffer(address, float32), b.let(count // _STREAMS)
        totals = [b.variable(0.0, lanes=lanes) for _ in range(_STREAMS)]
        with b.loop(passes), b.loop(length // lanes) as i:
            for stream, total in enumerate(totals):
                b.assign(total, total + data[stream * length + i * lanes + lane(lanes)])
        b.store(data, lane(lanes), sum(totals[1:], totals[0] + 0))

    return Module([define(multiply_add, exported=True), define(read, exported=True)])


def _best_seconds(function: Callable[..., int], calls: Sequence[tuple[int, ...]]) -> float:
    """ctypes releases the GIL, so the calls run at once."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS:
        others = [Thread(target=function, args=args) for args in calls[1:]]
        start = time.perf_counter()
        for thread in others:
            thread.start()
        function(*calls[0])
        for thread in others:
            thread.join()
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def measure(threads: int) -> Peaks:
    target = host()
    image = platforms.current().loader.load(compiler.to_object(_module(target), target))
    multiply_add = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(image.addresses["multiply_add"])
    read = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(image.addresses["read"])
    memory = allocate_weights(_BYTES)
    memory.fill(0)  # untouched pages would all be one page, which stays in cache
    share = _BYTES // threads // 4096 * 4096
    starts = [memory.ctypes.data + i * share for i in range(threads)]

    def rate(size: int) -> float:
        calls = [(start, size // 4, share // size) for start in starts]
        return size * (share // size) * threads / _best_seconds(read, calls) / 1e9

    seconds = _best_seconds(multiply_add, [(start, _STEPS) for start in starts])
    flops = 2 * _STEPS * _chains(target) * target.lanes(float32) * threads
    sizes = [*(size for size in _CACHED if size < share), share]
    return Peaks(flops / seconds / 1e9, tuple((size * threads, rate(size)) for size in sizes))
