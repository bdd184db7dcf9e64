"""The cores and memory that this process may use, within its container's limits."""

import contextlib
import ctypes
import hashlib
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def machine_id() -> str:
    """The same for all the processes and containers under one running kernel."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    identity = boot.read_text() if boot.exists() else platform.node()
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> int:
    cores = len(allowed_cores())
    # A core's second hardware thread shares its multipliers and its path to memory.
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    for group in _cgroups(root, membership, "cpu"):
        limit = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if limit:
            quota, period = limit
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores


def free_memory(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> int:
    free: int = psutil.virtual_memory().available
    for group in _cgroups(root, membership, "memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        if limit:
            used = max(_held_by(group), psutil.Process().memory_info().rss)
            free = min(free, limit[0] - used)
    return max(free, 0)


def process_limits() -> dict[str, int]:
    """The bytes that this process may map, by the command that sets each limit."""
    kinds = {"ulimit -d": resource.RLIMIT_DATA, "ulimit -v": resource.RLIMIT_AS}
    limits = {name: resource.getrlimit(kind)[0] for name, kind in kinds.items()}
    return {name: limit for name, limit in limits.items() if limit != resource.RLIM_INFINITY}


def mappable_memory() -> int:
    """What those limits leave. Unlike free memory, it is spent by pages that are mapped and never touched."""
    held = psutil.Process().memory_info()
    mapped = {"ulimit -d": getattr(held, "data", held.rss), "ulimit -v": held.vms}
    remaining = [limit - mapped[name] for name, limit in process_limits().items()]
    return max(0, min(remaining, default=sys.maxsize))


def _held_by(group: Path) -> int:
    """Leaves out cached files, which give way, unless they are mapped as weights are."""
    try:
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return sum(int(counts.get(name, 0)) for name in ("anon", "file_mapped", "total_rss", "total_mapped_file"))
    except (OSError, ValueError):
        return 0


def _cgroups(root: Path, membership: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in either version of the hierarchy."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2 has one hierarchy for all the controllers.
            hierarchy = root
        elif controller in controllers.split(","):
            hierarchy = root / controller
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            yield hierarchy / group


def _numbers(*files: Path) -> list[int]:
    """Empty for a missing file and for "max"."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


def keep_freed_memory() -> None:
    """Has glibc reuse the memory of tensors that come and go, where it would map new pages for each of them."""
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 128 << 20)
