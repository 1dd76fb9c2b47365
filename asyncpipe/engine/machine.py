"""This process's share of the machine: the cgroup's limits, divided among the local ranks."""

import math
import os
import resource
import time
from contextlib import suppress
from functools import cache
from pathlib import Path


def cores() -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(available or 1, _cgroup_limits()[0])) // _local_ranks())


def default_workers() -> int:
    """Each takes two descriptors, and four while it starts."""
    return max(1, min(cores(), open_files() // 6))


def default_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(min(physical, _cgroup_limits()[1])) // 4 // _local_ranks()


def open_files() -> int:
    """How many descriptors the process may have, which is only 256 on a stock Mac."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if limit > 0 else 1 << 20


def thread_demand() -> float:
    """The seconds that this thread has spent on a core or, where Linux tells, waiting for one."""
    with suppress(OSError, ValueError, IndexError), open("/proc/thread-self/schedstat") as file:
        return time.thread_time() + int(file.read().split()[1]) / 1e9
    return time.thread_time()


def _local_ranks() -> int:
    value = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(value)) if value.isdigit() else 1


@cache
def _cgroup_limits() -> tuple[float, float]:
    """The tightest CPU and memory limits of this process's cgroup and those above it."""
    cpu = memory = math.inf
    for folder in _cgroup_folders():
        quota = _numbers(folder, "cpu.max") or _numbers(
            folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if quota and quota[0] > 0:
            cpu = min(cpu, quota[0] / quota[1])
        limit = _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
        memory = min([memory, *limit])
    return cpu, memory


def _cgroup_folders() -> list[Path]:
    folders: list[Path] = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            folders += (Path("/sys/fs/cgroup", controllers, up) for up in (group, *group.parents))
    return folders


def _numbers(folder: Path, *names: str) -> list[int]:
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):  # No such controller, or the word "max".
        return []
