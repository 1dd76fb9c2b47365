"""A DataLoader's stats, and its log of long waits."""

import logging
from collections import defaultdict
from typing import Any

from asyncpipe.engine.stage import OUTPUT
from asyncpipe.engine.stats import StageCounters, Stats

_LONG_WAIT = 30  # Seconds.
_NEGLIGIBLE_WAIT = 0.1  # A fraction of the elapsed time.
_REMEDIES = {
    "sampler": "which runs in this process: make it cheaper",
    "dataset": "which is slow to give its samples: raise num_workers, or make them cheaper",
}

logger = logging.getLogger("asyncpipe")


class Timing:
    def __init__(self) -> None:
        self._stages: defaultdict[str, StageCounters] = defaultdict(StageCounters)
        self._elapsed = 0.0

    def count(self, stage: str, busy_s: float) -> None:
        self._stages[stage].items += 1
        self._stages[stage].busy_s += busy_s

    def delivered(self, waited_s: float, since_last_s: float) -> None:
        self._stages[OUTPUT].items += 1
        self._stages[OUTPUT].wait_s += waited_s
        self._stages["dataset"].wait_s += waited_s
        self._elapsed += since_last_s

    def waiting(self, seconds: float, worker: int, index: Any) -> None:
        """Called about once a second during a wait, so this logs once."""
        if int(seconds) == _LONG_WAIT:
            task = "" if index is None else f" on {index!r:.200}"
            logger.warning(
                "No batch has come for %d s. Waiting for worker %d%s.", seconds, worker, task
            )

    def stats(self, has_sampler: bool, queued: int, capacity: int) -> Stats:
        names = ["sampler"] * has_sampler + ["dataset", OUTPUT]
        stats = Stats({name: self._stages[name].snapshot(self._elapsed) for name in names})
        output = stats[OUTPUT]
        output.queued, output.fill = queued, min(1.0, queued / max(1, capacity))
        stats.elapsed_s, stats.waited_s = self._elapsed, output.wait_s
        if not output.items:
            stats.advice = "No item has come."
        elif output.wait_s < _NEGLIGIBLE_WAIT * self._elapsed:
            stats.advice = (
                "The bottleneck is the consumer: the loader keeps up, so tune your own step."
            )
        else:
            name = "sampler" if self._stages["sampler"].busy_s > output.wait_s / 2 else "dataset"
            stats.bottleneck, stats.advice = name, f"The bottleneck is '{name}', {_REMEDIES[name]}."
        return stats
