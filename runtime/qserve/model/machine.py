"""How many cores and how much memory this process may really use."""

from __future__ import annotations

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _numbers(path: Path) -> list[int]:
    """The numbers in a control file; none if it is absent or says that there is no limit."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []


def _cgroups() -> list[Path]:
    """The folders of this process's control group and of its ancestors, whose limits all apply."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    own = next((Path(line[4:]) for line in lines if line.startswith("0::/")), Path())
    return [_CGROUP / group for group in (own, *own.parents)]


def usable_cores() -> int:
    """Physical cores within the affinity mask and the CPU quota."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    quotas = [_numbers(group / "cpu.max") for group in _cgroups()]
    quotas.append(_numbers(_CGROUP / "cpu/cpu.cfs_quota_us") + _numbers(_CGROUP / "cpu/cpu.cfs_period_us"))
    shares = [math.floor(quota[0] / quota[1]) for quota in quotas if len(quota) == 2 and quota[0] > 0]
    return max(1, min(allowed, psutil.cpu_count(logical=False) or logical, *shares))


def free_memory() -> int:
    limits = [limit for group in _cgroups() for limit in _numbers(group / "memory.max")]
    limits += _numbers(_CGROUP / "memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit in limits)]))
