"""How much of the machine this process may use."""

from __future__ import annotations

import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def _numbers(*files: str) -> list[int]:
    """The numbers in this process's control files; none if one is missing or says "max"."""
    try:
        return [int(word) for name in files for word in (_CGROUPS / name).read_text().split()]
    except (OSError, ValueError):
        return []


def default_threads() -> int:
    """The cores in the affinity mask, or fewer if the container's quota is less."""
    cores = len(os.sched_getaffinity(0))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if quota and quota[0] > 0:
        return min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def default_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_numbers("memory.max"), *_numbers("memory/memory.limit_in_bytes")])
