"""Timing runs. Engines take turns, so that a change in the machine's load meets them all."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from onnxite.tools.peers import Run

_ROUNDS = 5
_SETTLING = 0.1  # seconds, for the last engine's threads to stop spinning


class Timing(NamedTuple):
    runs: int
    median_ms: float
    best_ms: float
    p90_ms: float


def race(engines: Mapping[str, Run], feeds: Mapping[str, Any], seconds: float) -> dict[str, Timing]:
    """Each engine runs for about `seconds` in all."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(_ROUNDS):
        for name, run in engines.items():
            time.sleep(min(_SETTLING, seconds) * (len(engines) > 1))
            run(feeds)  # wakes its threads, and brings its weights back into cache
            start = time.perf_counter()
            deadline = start + seconds / _ROUNDS
            while True:
                run(feeds)
                now = time.perf_counter()
                times[name].append((now - start) * 1e3)
                if (start := now) >= deadline:
                    break
    return {
        name: Timing(len(ms), statistics.median(ms), min(ms), sorted(ms)[len(ms) * 9 // 10])
        for name, ms in times.items()
    }
