"""How much of the machine this process may use."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTS = Path("/proc/self/mountinfo")


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


@cache  # a host of containers has thousands of mounts
def _group_mounts(mountinfo: Path) -> list[str]:
    return [line for line in _text(mountinfo).split("\n") if " - cgroup" in line]


def _mounts(controller: str) -> Iterator[tuple[Path, str]]:
    """Where the controller's hierarchy is mounted, and which group each mount shows as its root."""
    for line in _group_mounts(_MOUNTS):
        mount, found, system = line.partition(" - cgroup " if controller else " - cgroup2 ")
        if found and (not controller or controller in system.rpartition(" ")[2].split(",")):
            root, point = map(_unescaped, mount.split(" ")[3:5])
            yield Path(point), root


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, whose limits all apply.

    Version 2 has one hierarchy, with the controller "". A container sees only its own group and
    those below, though its path may be spelled from the host's root.
    """
    entries = (line.partition(":")[2].partition(":") for line in _text(_MEMBERSHIP).splitlines())
    paths = (path for names, _, path in entries if controller in names.split(","))
    group = PurePosixPath("/", next(paths, ""))
    roots = {point: root for point, root in _mounts(controller) if group.is_relative_to(root)}
    roots.setdefault(Path(os.path.realpath(_CGROUPS / controller)), "/")  # should /proc not say
    for point, root in roots.items():
        below = group.relative_to(root)
        yield from (point / folder for folder in (below, *below.parents))


def _numbers(*files: Path) -> list[int]:
    """Those in these control files: none for one that is missing, or for the word "max"."""
    return [int(word) for file in files for word in _text(file).split() if word.isdecimal()]


def default_threads() -> int:
    """The cores that the pool's workers may use, or fewer if a control group's quota is less.

    The process's affinity mask is its main thread's. Workers add their caller's to that.
    """
    quotas = [_numbers(group / "cpu.max") for group in _groups("")]
    quotas += [_numbers(g / "cpu.cfs_quota_us", g / "cpu.cfs_period_us") for g in _groups("cpu")]
    cores = [math.ceil(q[0] / q[1]) for q in quotas if len(q) == 2 and min(q) > 0]
    return min([len(os.sched_getaffinity(os.getpid()) | os.sched_getaffinity(0)), *cores])


def default_memory() -> int:
    """The machine's memory in bytes, or a control group's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += _numbers(*(group / "memory.max" for group in _groups("")))
    for group in _groups("memory"):
        limits += _numbers(group / "memory.limit_in_bytes")
        # Only this tells of the groups above a mount's root.
        inherited = re.findall(r"hierarchical_memory_limit (\d+)", _text(group / "memory.stat"))
        limits += map(int, inherited)
    return min(limits)
