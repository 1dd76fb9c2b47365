"""This process's share of the machine: each limit, divided among the ranks that share it."""

import math
import os
import resource
import time
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

from asyncpipe.engine.local_ranks import LocalRanks, local_ranks, read_proc

# Set in a host, which is no rank itself, and raises its own limit for other uses.
assigned_cores: int | None = None
assigned_files: int | None = None


def cores() -> int:
    if assigned_cores is not None:
        return assigned_cores
    ranks = local_ranks()
    return max(1, int(min(int(_share_of_cores(ranks)), _share_of_cgroups(ranks)[0])))


def default_workers() -> int:
    """One a core, within the descriptor limit: each takes two, and four while it starts."""
    return max(1, min(cores(), open_files() // 6))


def default_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    ranks = local_ranks()
    return int(min(physical // ranks.size, _share_of_cgroups(ranks)[1])) // 4


def open_files() -> int:
    """How many descriptors the process may have, which is only 256 on a stock Mac."""
    limit = assigned_files or resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit if limit > 0 else 1 << 20


def thread_demand() -> float:
    """The seconds that this thread has spent on a core or, where Linux tells, waiting for one."""
    with suppress(OSError, ValueError, IndexError), open("/proc/thread-self/schedstat") as file:
        return time.thread_time() + int(file.read().split()[1]) / 1e9
    return time.thread_time()


def _share_of_cores(ranks: LocalRanks) -> Fraction:
    """A core that n ranks may run on counts as 1/n for each."""
    own = _affinity(0)
    others = [theirs for theirs in map(_affinity, ranks.others) if theirs]
    share = sum((Fraction(1, 1 + sum(core in t for t in others)) for core in own), Fraction())
    if len(ranks.others) + 1 < ranks.size:
        # Ranks whose processes can't be seen are assumed to share the launcher's cores evenly.
        return min(share, Fraction(len(own | _affinity(os.getppid())), ranks.size))
    return share


def _affinity(pid: int) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    try:
        return set(os.sched_getaffinity(pid))
    except OSError:  # It has ended.
        return set()


@lru_cache(maxsize=1)
def _share_of_cgroups(ranks: LocalRanks) -> tuple[float, float]:
    """The tightest CPU and memory limits of this process's cgroup and those above it."""
    cpu = memory = math.inf
    others = [_cgroup_folders(pid) for pid in ranks.others]
    for folder in _cgroup_folders("self"):
        sharing = ranks.size - sum(folder not in theirs for theirs in others if theirs)
        quota = _numbers(folder, "cpu.max")  # cgroup v2, or else v1.
        quota = quota or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if quota and quota[0] > 0:
            cpu = min(cpu, math.ceil(quota[0] / quota[1]) // sharing)
        limit = _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
        memory = min([memory, *(each // sharing for each in limit)])
    return cpu, memory


def _cgroup_folders(pid: int | str) -> list[Path]:
    folders: list[Path] = []
    for line in read_proc(pid, "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        folders += (Path("/sys/fs/cgroup", controllers, up) for up in (group, *group.parents))
    return folders


def _numbers(folder: Path, *names: str) -> list[int]:
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):  # No such controller, or the word "max".
        return []
