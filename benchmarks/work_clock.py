"""Counts the CPU time of a row's own function, over all processes.

It rises and falls with the machine's speed, so a job's length divided by it hardly drifts.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from mmap import mmap
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Clocked:
    """`work`, with a running total for each process in `folder`."""

    work: Callable[[Any], Any]
    folder: str

    def __call__(self, sample: Any) -> Any:
        started = time.thread_time_ns()
        result = self.work(sample)
        _total(self.folder)[0] += time.thread_time_ns() - started
        return result

    def seconds(self) -> float:
        totals = (memoryview(path.read_bytes()).cast("q") for path in Path(self.folder).iterdir())
        return sum(total[0] for total in totals) / 1e9


def cpu_seconds() -> list[float]:
    """Of this process, of its child, which is the host, and of the host's workers."""
    import psutil  # Workers import this module, and need no psutil.

    children = psutil.Process().children()
    below = set(psutil.Process().children(recursive=True)) - set(children)
    groups = [psutil.Process()], children, below
    seconds = [0.0] * len(groups)
    for number, group in enumerate(groups):
        for process in group:
            with suppress(psutil.NoSuchProcess):
                seconds[number] += sum(process.cpu_times()[:2])
    return seconds


@cache
def _total(folder: str) -> memoryview:
    with Path(folder, str(os.getpid())).open("w+b") as file:
        file.truncate(8)
        return memoryview(mmap(file.fileno(), 8)).cast("q")
