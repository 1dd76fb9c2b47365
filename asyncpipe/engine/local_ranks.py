"""Finds the ranks that share this node, without waiting for them.

Linux shows their processes, and so their cores and cgroups. Some launchers also state their number,
which covers those that can't be seen.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple


class LocalRanks(NamedTuple):
    size: int
    others: tuple[int, ...] = ()  # The process ids of the other ranks that can be seen.


class _Launcher(NamedTuple):
    """The names of the environment variables that it sets."""

    rank: str
    local_count: str
    job: tuple[str, ...]


_TORCH_JOB = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
_LAUNCHERS = (
    _Launcher("LOCAL_RANK", "LOCAL_WORLD_SIZE", _TORCH_JOB),  # torchrun, Lightning, DeepSpeed.
    _Launcher("RANK", "LOCAL_WORLD_SIZE", _TORCH_JOB),
    # Only srun sets the step's count. A batch script that starts one process has the job's.
    _Launcher("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    _Launcher("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", ("PMIX_NAMESPACE",)),
    _Launcher("MPI_LOCALRANKID", "MPI_LOCALNRANKS", ("PMI_SIZE",)),  # MPICH and Intel MPI.
)
_VARIABLES = {"SLURM_NODEID", "SLURM_PTY_PORT"}.union(
    *({each.rank, each.local_count, *each.job} for each in _LAUNCHERS)
)


def distributed() -> Any:
    """`torch.distributed`, if it has been initialised. This never imports torch."""
    module = sys.modules.get("torch.distributed")
    return module if getattr(module, "is_initialized", bool)() else None


def dataloader_worker() -> Any:
    """torch's `get_worker_info()`, without importing torch."""
    return getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)()


def number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else None  # Some trainers set -1 for "not distributed".


def local_ranks() -> LocalRanks:
    variables = frozenset((name, os.environ[name]) for name in _VARIABLES if name in os.environ)
    return _find(os.getppid() if dataloader_worker() else os.getpid(), variables, _most_siblings())


@lru_cache(maxsize=1)
def _find(pid: int, variables: frozenset[tuple[str, str]], most_siblings: int) -> LocalRanks:
    """One launcher may be run by another, as torchrun by srun. The one with most ranks counts."""
    own = dict(variables)
    if "SLURM_PTY_PORT" in own:  # Of `srun --pty -n 8 bash`, only the first task stays.
        own.pop("SLURM_STEP_TASKS_PER_NODE", None)
    if not os.path.exists("/proc/self/environ"):  # macOS, whose jobs are on one node.
        stated = (_stated(launcher, own) for launcher in _LAUNCHERS)
        return LocalRanks(max(*stated, _world_size()))
    found = [LocalRanks(1)]
    if most_siblings > 1:
        others = tuple(_siblings(pid))[: most_siblings - 1]
        found.append(LocalRanks(len(others) + 1, others))
    for launcher in _LAUNCHERS:
        others = _launched(launcher, pid, own) if own.get(launcher.rank, "").isdigit() else ()
        count = _stated(launcher, own) or len(others) + 1
        found.append(LocalRanks(count, others[: count - 1]))
    return max(found, key=lambda each: (each.size, len(each.others)))


def _stated(launcher: _Launcher, own: Mapping[str, str]) -> int:
    """The launcher's count for this node, or 0. Slurm lists every node's, as in "8(x3),4"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", own.get(launcher.local_count, ""))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    node = int(text) if (text := own.get("SLURM_NODEID", "")).isdigit() else 0
    return counts[min(node, len(counts) - 1)] if counts else 0


def _launched(launcher: _Launcher, pid: int, own: Mapping[str, str]) -> tuple[int, ...]:
    """Each other rank's main Python process, and not its workers or a shell around it."""
    if launcher.rank in (at_start := environment_of(pid)):  # The script may since have set others.
        own = at_start
    by_rank: dict[str, list[int]] = {}
    for other in (pythons := list(_same_program(pid))):
        theirs = environment_of(other)
        if launcher.rank in theirs and all(theirs.get(n) == own.get(n) for n in launcher.job):
            by_rank.setdefault(theirs[launcher.rank], []).append(other)
    by_rank.pop(own[launcher.rank], None)
    ranks = {
        rank: next((each for each in pids if _parent(each) not in pids), pids[0])
        for rank, pids in by_rank.items()
    }
    # A rank 0 that starts the others itself sets its own variables too late for them to show.
    no_launcher = launcher.rank == "LOCAL_RANK" and launcher.local_count not in own
    if no_launcher and own[launcher.rank] != "0" and _parent(pid) in pythons:
        ranks.setdefault("0", _parent(pid))
    return tuple(ranks.values())


def _most_siblings() -> int:
    """How many sibling processes may be ranks, as under `mp.spawn`, which sets no variable."""
    processes = sys.modules.get("multiprocessing.process")
    if processes is None or processes.parent_process() is None:
        return 0
    if (size := _world_size()) > 1:
        return size
    target = getattr(processes.current_process(), "_target", None)
    return sys.maxsize * (getattr(target, "__module__", "") == "torch.multiprocessing.spawn")


def _world_size() -> int:
    return int(dist.get_world_size()) if (dist := distributed()) else number_in("WORLD_SIZE") or 1


def _siblings(pid: int) -> Iterator[int]:
    def kind(process: int) -> tuple[int, str]:
        return _parent(process), re.sub(r"\d+", "", read_proc(process, "cmdline"))

    own = kind(pid)
    return (other for other in _same_program(pid) if kind(other) == own)


def _same_program(pid: int) -> Iterator[int]:
    program = os.readlink("/proc/self/exe")
    for other in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
        with suppress(OSError):  # It has ended, or is another user's.
            if other != pid and os.readlink(f"/proc/{other}/exe") == program:
                yield other


def _parent(pid: int) -> int:
    fields = read_proc(pid, "stat").rpartition(")")[2].split()
    return int(fields[1]) if fields else 0


def environment_of(pid: int) -> dict[str, str]:
    """A process's environment as it was when it started."""
    return dict(entry.partition("=")[::2] for entry in read_proc(pid, "environ").split("\0"))


def read_proc(pid: int | str, name: str) -> str:
    with suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as file:
        return file.read()
    return ""
