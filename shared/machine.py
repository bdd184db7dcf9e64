"""The cores and memory that this process may use, within its container's limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A core's second hardware thread shares its multipliers and its path to memory.
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    for group in _groups(root, membership, "cpu"):
        limit = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if limit and limit[0] > 0:
            cores = min(cores, max(1, math.floor(limit[0] / limit[1])))
    return cores


def free_memory(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> int:
    free: int = psutil.virtual_memory().available
    for group in _groups(root, membership, "memory"):
        if limit := _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes"):
            # The group's own count includes cached files, which give way.
            free = min(free, limit[0] - psutil.Process().memory_info().rss)
    return max(free, 0)


def _groups(root: Path, membership: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in either version of the hierarchy."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / (controllers and controller) / part for part in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """Empty for a missing file and for "max"."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
