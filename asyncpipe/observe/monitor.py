"""Reports on a loader's passes: stats, the progress bar, warnings of long waits and the trace."""

import asyncio
import os
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import Any

from asyncpipe import arguments
from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.concurrency.resources import Resources
from asyncpipe.engine.context import Memo
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.log import logger
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.stats import Stats
from asyncpipe.errors import escaped
from asyncpipe.observe import diagnosis
from asyncpipe.observe.diagnosis import Timings
from asyncpipe.observe.progress import bar_class
from asyncpipe.observe.trace import Trace

# By default a wait is logged after 30 s, or after ten times the recent average if that is longer.
_LONG_WAIT, _TIMES_THE_USUAL, _WAITS_AVERAGED = 30.0, 10, 10
# The bottleneck is judged without the time to the first item, unless that is this much of all.
_MOSTLY_START_UP = 0.8
_CONSUMER = "consumer waits"


class Monitor:
    def __init__(
        self,
        memo: Memo,
        progress: bool,
        warn_after: float | None,
        trace: str | os.PathLike[str] | None,
    ) -> None:
        self.refresh: Callable[[], None] | None = None  # Fetches the stats from a host.
        self._stats = memo.stats
        self._progress = bool(progress and bar_class())  # Import tqdm now, not on an event loop.
        self._warn_after = (
            None if warn_after is None else arguments.seconds("warn_after", warn_after)
        )
        self._trace_path = None if trace is None else arguments.file_to_write("trace", trace)
        self._trace: Trace | None = None
        self._plan: Stage[Any] | None = None
        self._on_callers_loop = self._bar_is_due = False
        self._bar: Any = None
        self._elapsed = self._usual_wait = 0.0
        self._latest: float | None = None  # When `_elapsed` was last updated. None between passes.
        self._start_up: Timings | None = None  # The times as they were when the first item came.

    @property
    def runs_in_background(self) -> bool:
        return self._plan is not None and not self._on_callers_loop

    def begin(
        self, plan: Stage[Any], on_callers_loop: bool, rank_info: RankInfo, resources: Resources
    ) -> None:
        self._plan, self._on_callers_loop, self._latest = plan, on_callers_loop, perf_counter()
        self._bar_is_due = self._progress and rank_info.rank == 0
        if self._trace_path is not None:
            stem, extension = os.path.splitext(self._trace_path)
            path = stem + (f"-{rank_info.rank}" if rank_info.world_size > 1 else "") + extension
            self._trace = trace = resources.get("trace", lambda: Trace(path))
            for stage in plan.chain():
                name = " + ".join(step.name for step in stage.steps)
                self._stats[stage.name].trace = partial(trace.add, name)

    def item_delivered(self, epoch: int, delivered: int, length: Callable[[], int | None]) -> None:
        self._count_time()
        if self._start_up is None:
            self._start_up = self._times(self._elapsed)
        if self._bar is not None:
            self._bar.update()
        elif self._bar_is_due:
            self._bar = bar_class()(desc=f"epoch {epoch}", total=length(), initial=delivered)

    def end(self) -> None:
        self._count_time()
        bar, self._bar, self._latest = self._bar, None, None
        if bar is not None:
            bar.close()
        if self._trace is not None:
            self._trace.flush()

    def block(self, output: Queue[Any]) -> None:
        started, limit = perf_counter(), self._longest_quiet_wait()
        output.block(limit)
        if not output.ready():
            self._warn(limit)
            output.block()
        self._waited(started)

    async def wait(self, output: Queue[Any]) -> None:
        started, limit = perf_counter(), self._longest_quiet_wait()
        timer = asyncio.get_running_loop().call_later(limit, self._warn, limit)
        try:
            await output.wait()
        finally:
            timer.cancel()
        self._waited(started)

    def stats(self, names: Iterable[str], in_pass: bool) -> Stats:
        if self.refresh is not None:
            self.refresh()
        latest = self._latest if in_pass else None
        elapsed = self._elapsed + (0 if latest is None else perf_counter() - latest)
        stats = Stats({name: self._stats[name].snapshot(elapsed) for name in names})
        if self._plan is None:
            stats.advice = "No pass has begun."
            return stats
        times = self._times(elapsed)
        stats.elapsed_s, stats.waited_s = elapsed, times.waited
        if self._start_up is None:
            waited_for = escaped(diagnosis.awaited(self._plan, self._stats))
            stats.advice = f"No item has come{f' yet from {waited_for}' if in_pass else ''}."
            return stats
        if not (mostly_start_up := self._start_up.elapsed >= _MOSTLY_START_UP * elapsed):
            times = times.since(self._start_up)
        stats.bottleneck, stats.advice = diagnosis.bottleneck(
            self._plan, self._stats, times, self._on_callers_loop
        )
        if mostly_start_up and self.refresh and stats.advice == diagnosis.THE_LOOP:
            stats.advice = "Most of the time went on starting the host, which later epochs skip."
        return stats

    def _count_time(self) -> None:
        if (latest := self._latest) is not None:
            self._latest = now = perf_counter()
            self._elapsed += now - latest

    def _times(self, elapsed: float) -> Timings:
        assert self._plan is not None
        stages = dict(self._stats)  # A copy, since the loop's thread may add to it.
        busy = {name: each.busy_s for name, each in stages.items()}
        late = {name: each.wait_s - each.excused_wait_s for name, each in stages.items()}
        return Timings(elapsed, self._stats[self._plan.name].wait_s, busy, late)

    def _longest_quiet_wait(self) -> float:
        return self._warn_after or max(_LONG_WAIT, _TIMES_THE_USUAL * self._usual_wait)

    def _waited(self, started: float) -> None:
        now = perf_counter()
        self._usual_wait += (now - started - self._usual_wait) / _WAITS_AVERAGED
        if self._trace is not None:
            self._trace.add(_CONSUMER, 0, started, now)

    def _warn(self, seconds: float) -> None:
        assert self._plan is not None
        if self.refresh is not None:
            self.refresh()
        waited_for = diagnosis.awaited(self._plan, self._stats)
        logger.warning("No item has come for %.3g s. Waiting for %s.", seconds, escaped(waited_for))
