"""How much of a model's time lies in kernels that have work for many threads."""

import ctypes
import time

import numpy as np

import onnxite
from benchmarks.workloads import ZooModel
from onnxite.runtime.abi import Context, Table

_WORD = ctypes.c_int64
_TASK = ctypes.CFUNCTYPE(_WORD, *[_WORD] * 4)
_PARALLEL = ctypes.CFUNCTYPE(_WORD, *[_WORD] * 5)
_RUNS = 5


def shared_time(model: ZooModel, threads: int) -> tuple[float, float]:
    """Seconds on one core, and the share of them in kernels with a unit for each of `threads`.

    The model is told of so many threads, and a stand-in for the pool runs each kernel alone.
    """
    compiled, feeds = onnxite.compile(model.path, threads=threads), model.workload(0).feeds
    calls: list[tuple[int, float]] = []

    @_PARALLEL
    def alone(context: int, task: int, closure: int, units: int, cycles: int) -> int:
        run, start = _TASK(task), time.perf_counter()
        run(closure, 0, units, 0)
        calls.append((units, time.perf_counter() - start))
        return 0

    (frame,) = compiled._execute(feeds, None)[0]._idle
    table = np.array((_WORD * Table.WORDS).from_address(int(frame.context[Context.TABLE])))
    table[Table.PARALLEL] = ctypes.cast(alone, ctypes.c_void_p).value
    frame.context[Context.TABLE] = table.ctypes.data
    results = []
    for _ in range(_RUNS):
        calls.clear()
        start = time.perf_counter()
        compiled.run(feeds)
        whole = time.perf_counter() - start
        results.append((whole, sum(taken for units, taken in calls if units >= threads) / whole))
    return min(results)
