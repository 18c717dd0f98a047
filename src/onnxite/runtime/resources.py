"""How much of the machine this process may use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, whose limits all apply.

    Version 2 has one hierarchy, with the controller "". In a container the deeper folders may be
    missing, since the container's own group is mounted as the root.
    """
    try:
        lines = _MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:
        lines = []
    yield _CGROUPS / controller
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controller / folder for folder in (group, *group.parents))


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these control files, for each group that has them and does not say "max"."""
    for group in _groups(controller):
        try:
            yield [int(word) for name in files for word in (group / name).read_text().split()]
        except (OSError, ValueError):
            continue


def default_threads() -> int:
    """The cores in the affinity mask, or fewer if a control group's quota is less."""
    quotas = (*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    cores = [math.ceil(q[0] / q[1]) for q in quotas if len(q) == 2 and min(q) > 0]
    return min([len(os.sched_getaffinity(0)), *cores])


def default_memory() -> int:
    """The machine's memory in bytes, or a control group's limit if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = (*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes"))
    return min([physical, *[size for numbers in limits for size in numbers]])
