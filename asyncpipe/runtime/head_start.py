"""`head_start=True`: begins the next epoch while the current one ends.

The early run has only the pipeline's own stages. The next pass takes it over by reading its queue,
and adds the stages that must not run early: meeting the other ranks, and copying to a device.
"""

import asyncio
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from asyncpipe.checkpoint.state import Position
from asyncpipe.distributed.shares import RankProgress
from asyncpipe.engine.context import STATE_FORMAT
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.drain import Drain
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.stats import StageCounters
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.sources.queue_source import QueueSource
from asyncpipe.runtime import shutdown
from asyncpipe.runtime.background_loop import running_loop
from asyncpipe.runtime.overlap import AlreadyRunning, EpochGates, with_gates
from asyncpipe.runtime.run import Run

# A pass, the run that it took over and the next epoch's may all hold items at once.
RUNS_AT_ONCE = 3


class _StartConditions(NamedTuple):
    """A pass takes over an early run only if these are the same for both."""

    seed: int
    epoch: int
    rank_info: RankInfo
    expected: dict[str, str]
    loop: asyncio.AbstractEventLoop | None  # None for the loader's background loop.
    pid: int


class _EarlyRun(NamedTuple):
    conditions: _StartConditions
    run: Run[Any]
    gates: EpochGates
    give_up: "weakref.finalize[Any, Any]"


class HeadStart:
    def __init__(self, last: Stage[Any]) -> None:
        for stage in last.chain():
            is_an_object = isinstance(stage, IterableSource) and stage.is_an_object
            if is_an_object or isinstance(stage, QueueSource):
                other_way = ", or give ap.source() a function that starts the data afresh each time"
                raise ValueError(
                    f"head_start=True would take items from '{stage.name}' for an epoch that may "
                    f"never come. Leave head_start= out{other_way if is_an_object else ''}."
                )
        self._gates = EpochGates()  # The running pass's.
        self._feeder: Run[Any] | None = None
        self._early: _EarlyRun | None = None

    def is_due(self, run: Run[Any]) -> bool:
        """Whether this pass has read all its input, and this thread can start the next one."""
        if self._early is not None or not self._gates.finished or run.settings.drain.asked:
            return False
        if run.settings.format != STATE_FORMAT:  # The next epoch may list other files.
            return False
        return not run.settings.on_callers_loop or run.loop is running_loop()

    def begin(
        self, ending: Run[Any], plan: Prefetch[Any], start: Callable[[Run[Any]], None]
    ) -> None:
        now, gates = ending.settings, EpochGates(self._gates)
        # A copy, so that what the early run finds in its sources stays out of this epoch's states.
        memo = replace(now.memo, found=dict(now.memo.found), expected=dict(now.memo.expected))
        settings = replace(now, epoch=now.epoch + 1, memo=memo, drain=Drain())
        loop = ending.loop if now.on_callers_loop else None
        conditions = _StartConditions(
            now.seed, settings.epoch, now.rank_info, dict(memo.expected), loop, os.getpid()
        )
        stages = with_gates(plan.upstream, gates)
        # A short queue, since the pass that takes it over adds one of the usual size.
        output = replace(plan, max_items=max(1, plan.max_items // 4)).queue(
            now.stage_memory, StageCounters()
        )
        run = Run(settings, lambda ctx: stages.open(ctx, None), output)
        start(run)
        give_up = weakref.finalize(self, _give_up, weakref.ref(run), conditions.pid)
        self._early = _EarlyRun(conditions, run, gates, give_up)

    def give_up(self) -> None:
        early, self._early = self._early, None
        if early is not None:
            early.give_up()

    def take_over(
        self, position: Position, rank_info: RankInfo, expected: dict[str, str], blocking: bool
    ) -> Run[Any] | None:
        """The early run, if it suits the starting pass and has not failed. Else it is stopped."""
        early, self._early, self._feeder, self._gates = self._early, None, None, EpochGates()
        if early is None:
            return None
        loop = None if blocking else running_loop()
        conditions = _StartConditions(
            position.seed, position.epoch, rank_info, expected, loop, os.getpid()
        )
        fits = conditions == early.conditions and position.cursor in (
            None,
            RankProgress.own(rank_info),
        )
        fits = fits and position.format == STATE_FORMAT
        if fits and not (early.run.failed or early.run.halted) and early.give_up.detach():
            self._feeder, self._gates = early.run, early.gates
            early.gates.open_all()
        early.give_up()
        return self._feeder

    def for_pass(self, plan: Prefetch[Any]) -> Prefetch[Any]:
        """The plan of a starting pass. If it took over an early run, it only reads that run."""
        if self._feeder is None:
            return replace(plan, upstream=with_gates(plan.upstream, self._gates))
        name = f"head start of {plan.upstream.name}"
        return replace(
            plan, upstream=AlreadyRunning(plan.upstream, [self._feeder.output], name=name)
        )


def _give_up(reference: "weakref.ref[Run[Any]]", pid: int) -> None:
    if (run := reference()) is not None and pid == os.getpid():
        run.stop("This epoch was begun early, and then not asked for.")
        shutdown.wait_for_stopped_runs()
