"""`head_start=True`: begins the next epoch while the current one ends.

The early run has only the pipeline's own stages. The next pass takes it over by reading its queue,
and adds the stages that must not run early: meeting the other ranks, and copying to a device.

Both epochs use the same threads and workers. A gate before each stage that has those holds back the
next epoch until all of the current one has passed, so that it never delays the current one.
"""

import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from asyncpipe.checkpoint.state import Position
from asyncpipe.distributed.shares import RankProgress
from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import STATE_FORMAT, Context
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.drain import Drain
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import Probe, Stage, UnaryStage
from asyncpipe.engine.stats import StageCounters
from asyncpipe.engine.traits import Resume, Runs
from asyncpipe.ops.batch.collate import Collate
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.sources.queue_source import QueueSource
from asyncpipe.ops.transform.mapping import Map
from asyncpipe.runtime import shutdown
from asyncpipe.runtime.background_loop import running_loop
from asyncpipe.runtime.gates import EpochGate, EpochGates
from asyncpipe.runtime.run import Run

# A pass, the run that it took over and the next epoch's may all hold items at once.
RUNS_AT_ONCE = 3


class AlreadyRunning(Probe[T]):
    """Reads the queue that an early run of its upstream is filling.

    If it is opened a second time, to pad a short rank, it runs its upstream afresh.
    """

    unread: list[Queue[T]]

    def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        return self.unread.pop().items() if self.unread else ctx.input(cursor)


def _with_gates(stage: Stage[T], gates: EpochGates) -> Stage[T]:
    """Adds a gate above the last stages that two epochs can run at once, and above each map there.

    The stages further up don't overlap: the next epoch starts only once the first gate is passed.
    """

    def gate(upstream: Stage[Any]) -> Stage[Any]:
        if isinstance(upstream, EpochGate):
            return upstream
        return EpochGate(upstream, gates, name=f"end of {upstream.name}")

    if not (isinstance(stage, UnaryStage) and _can_be_shared(stage)):
        return gate(stage)
    upstream = _with_gates(stage.upstream, gates)
    return replace(stage, upstream=gate(upstream) if stage.traits.maps else upstream)


def _can_be_shared(stage: UnaryStage[Any]) -> bool:
    """Whether two epochs can run it at once without breaking a limit that the user has set.

    They share threads and workers, but each would get its own `concurrency` of async calls.
    """
    if isinstance(stage, Collate) and stage.gathers:
        return False  # It reads the source itself, which a gate above it would prevent.
    if isinstance(stage, Map):
        on_loop = stage.executor == "inline" and bool(stage.traits.looks_ahead or stage.concurrency)
        return stage.simply_called and not on_loop
    traits = stage.traits
    passes_on = traits.keeps_values and (traits.one_to_one or traits.resume is Resume.BUFFERS)
    return traits.runs is Runs.NOTHING and (passes_on or traits.batches)


class _EarlyRun(NamedTuple):
    run: Run[Any]
    gates: EpochGates
    expected: dict[str, str]  # `Memo.expected`, when it began.
    pid: int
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
        stages = now.hosted(plan.upstream, _with_gates(plan.upstream, gates))
        # A short queue, since the pass that takes it over adds one of the usual size.
        short = replace(plan, max_items=max(1, plan.max_items // 4))
        output = short.queue(now.stage_memory, StageCounters())
        run = Run(settings, lambda ctx: stages.open(ctx, None), output)
        expected, pid = dict(memo.expected), os.getpid()
        start(run)
        give_up = weakref.finalize(self, _give_up, weakref.ref(run), pid)
        self._early = _EarlyRun(run, gates, expected, pid, give_up)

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
        run, then = early.run, early.run.settings
        fits = (
            (position.seed, position.epoch, position.format) == (then.seed, then.epoch, then.format)
            and (rank_info, expected, os.getpid()) == (then.rank_info, early.expected, early.pid)
            and position.cursor in (None, RankProgress.own(rank_info))
            and blocking != then.on_callers_loop
            and (blocking or run.loop is running_loop())
        )
        if fits and not (run.failed or run.halted) and early.give_up.detach():
            self._feeder, self._gates = run, early.gates
            early.gates.open_all()
        early.give_up()
        return self._feeder

    def for_pass(self, plan: Prefetch[Any], hosted: Callable[..., Stage[Any]]) -> Prefetch[Any]:
        """The plan of a starting pass. If it took over an early run, it only reads that run."""
        last = plan.upstream
        if self._feeder is None:
            return replace(plan, upstream=hosted(last, _with_gates(last, self._gates)))
        name = f"head start of {last.name}"
        reader = AlreadyRunning(hosted(last), [self._feeder.output], name=name)
        return replace(plan, upstream=reader)


def _give_up(reference: "weakref.ref[Run[Any]]", pid: int) -> None:
    if (run := reference()) is not None and pid == os.getpid():
        run.stop("This epoch was begun early, and then not asked for.")
        shutdown.wait_for_stopped_runs()
