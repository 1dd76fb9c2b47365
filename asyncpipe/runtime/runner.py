"""The working part of a loader: it starts and stops passes, and owns what they share."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

from asyncpipe import arguments
from asyncpipe.checkpoint.state import Position
from asyncpipe.distributed.comparison import CompareRanks, name_on_every_rank
from asyncpipe.distributed.ranks import Ranks
from asyncpipe.distributed.shares import Shares
from asyncpipe.distributed.uneven import lengths
from asyncpipe.engine import machine
from asyncpipe.engine.context import DEFAULT_MAX_SKIPS, Memo, Settings, current_pass, not_hosted
from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.drain import Drain
from asyncpipe.engine.items import Origin
from asyncpipe.engine.origins import Labels, origin_labelled
from asyncpipe.engine.skips import Skipper
from asyncpipe.engine.stage import OUTPUT, LengthQuery, Stage
from asyncpipe.engine.stats import StageCounters, Stats
from asyncpipe.engine.tracking import release
from asyncpipe.errors import Error
from asyncpipe.observe.monitor import Monitor
from asyncpipe.ops.batch.collate import Collate
from asyncpipe.ops.batch.gather import handed_over
from asyncpipe.ops.indexed import Size
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.ops.sources.files import Listed
from asyncpipe.ops.sources.iterables import iterables_in
from asyncpipe.plan import inspection, planner, sharding
from asyncpipe.plan.planner import check_sources
from asyncpipe.runtime import mistakes
from asyncpipe.runtime.epochs import EpochTracker
from asyncpipe.runtime.head_start import RUNS_AT_ONCE, HeadStart
from asyncpipe.runtime.hosting.choice import PLAIN, HostChoice
from asyncpipe.runtime.hosting.stage import hosted_by, session_of
from asyncpipe.runtime.iterator import Pass, PassHooks
from asyncpipe.runtime.queues import SourceQueues
from asyncpipe.runtime.run import Run
from asyncpipe.runtime.shutdown import CLOSED, PASS_CLOSED, Lifetime

Hosting: TypeAlias = Callable[..., Stage[Any]]  # See `Settings.hosted`.

_TRIM_STEPS, _TRIM_SECONDS = 32, 0.5

_CANNOT_GO_ON = (
    "This pass was stopped as the program began to exit, and it can't resume from its position. "
    "Finish reading it before the script ends, and not in an atexit handler."
)


class Runner:
    """Runs one pass at a time. Dropping it frees its threads, workers and connections.

    The options are those of `Pipeline.loader`, and `uneven` from `to_torch`.
    """

    def __init__(
        self,
        stage: Stage[Any],
        ranks: Ranks,
        *,
        seed: int = 0,
        memory: int | None = None,
        max_skips: int | None = DEFAULT_MAX_SKIPS,
        progress: bool = False,
        debug: bool = False,
        warn_after: float | None = None,
        trace: str | os.PathLike[str] | None = None,
        head_start: bool = False,
        host: object = "auto",
        uneven: str = "allow",
    ) -> None:
        self.stage = stage
        self.uneven = uneven
        self.in_step = uneven != "allow"  # Whether this rank takes its steps with the others.
        self.memo = Memo()
        self.monitor = Monitor(self.memo, progress, warn_after, trace)
        self._debug = bool(debug)
        self.host = HostChoice(stage, host, self._debug)
        self._head_start = HeadStart(stage) if head_start and not debug else None
        self._memory = arguments.positive_or_none("memory", memory)
        self._max_skips = arguments.positive_or_none("max_skips", max_skips)
        position = Position(arguments.integer("seed", seed), 0)
        self.epochs = EpochTracker(stage, ranks, position, self.memo, self._stop, self.in_step)
        # The stages that `stats` shows after the user's own.
        self.added_stages = [planner.plan(stage, self._debug).name]
        # For a plain loader's first pass. See `plain_runner`.
        self.warn_of_ranks = False
        self.compared_as: str | None = None
        self.received: Origin | None = None  # Of the item that the consumer got last.
        self.labels: Labels = {}  # For the origins of the latest pass.
        self._run: Run[Any] | None = None
        self._run_pid = 0  # A fork inherits the run, but must leave it alone.
        self._drain = Drain()  # The running pass's, or else the next one's.
        self._consumer: asyncio.Task[Any] | None = None
        self._closed = False
        self._trim_to: Position | None = None
        self._trim_due = 0.0
        self._latest_epoch = 0  # That of the running pass, or else of the last.
        self._lifetime = Lifetime(self)
        self.queues = SourceQueues(stage, self)

    @property
    def lifetime(self) -> Lifetime:
        if self._lifetime.pid != os.getpid():  # Threads and workers don't survive a fork.
            self._lifetime = Lifetime(self)
        return self._lifetime

    def stats(self) -> Stats:
        names = dict.fromkeys([*(stage.name for stage in self.stage.chain()), *self.added_stages])
        stats = self.monitor.stats(names, self.epochs.running)
        inputs = {name: self.memo.stats[name].inputs_in(self._latest_epoch) for name in names}
        stats.inputs = {name: given for name, given in inputs.items() if given}
        if self.host.why_here and self.monitor.runs_in_background:
            share = self.lifetime.resources.cpu_seconds() / max(stats.elapsed_s, 1e-9)
            stats.advice += self.host.advice(share, stats)
        return stats

    def graph(self, format: str) -> str:
        return inspection.graph(self.stage, format, f"It runs {self.host.describe()}")

    def length(self) -> int | None:
        """This rank's items in an epoch, after padding or dropping. It may block to list files."""
        if (rank_info := self.epochs.rank_info()) == ALONE:
            return self.epochs.stage.length(LengthQuery(self._count_files))
        sharding.require_divisible(sharded := self.epochs.sharded, rank_info)
        own = sharded.length(LengthQuery(self._count_files, rank_info))
        if own is None or self.uneven == "allow":
            return own
        everyones = lengths(sharded, self._count_files, rank_info.world_size)
        return None if everyones is None else (max if self.uneven == "pad" else min)(everyones)

    def start(self, blocking: bool, hooks: PassHooks) -> tuple[Run[Any], Position]:
        """End any running pass and begin the next: in the background, or on the caller's loop."""
        hooks.before_start()
        if self._closed:
            raise Error(CLOSED)
        if self.warn_of_ranks:
            self.warn_of_ranks = False
            mistakes.warn_if_ranks_repeat_data(self.stage)
        rank_info, position, feeder = self.epochs.begin_pass(), self.epochs.position, None
        if self._head_start is not None:
            feeder = self._head_start.take_over(position, rank_info, self.memo.expected, blocking)
        if feeder is not None:
            if self._drain.asked:  # Another thread has called drain() meanwhile.
                feeder.settings.drain.ask()
            self._drain, memo = feeder.settings.drain, feeder.settings.memo
            self.memo.found, self.memo.expected = memo.found, memo.expected
        hosted = self._hosted() if feeder is None else feeder.settings.hosted
        plan = hooks.extend(self._plan(position, rank_info, hosted))
        self.monitor.begin(plan, not blocking, rank_info, self.lifetime.resources)
        plan = self.queues.for_pass(plan, blocking)
        run = self._launch(plan, position, blocking, self._drain, hosted, feeder)
        self._run_pid, self.epochs.running, self._run = os.getpid(), True, run
        self._latest_epoch, self.labels = position.epoch, self.epochs.labels
        self._consumer = None if blocking else asyncio.current_task()
        if self._drain.asked:
            self._note_drain()
        return run, position

    def take(self, run: Run[Any], position: Position, hooks: PassHooks) -> tuple[Any] | None:
        """The next value, which must be ready: in a tuple, since None stands for the end."""
        early = self._head_start
        early = early if position.outline is None else None  # The next epoch has other numbers.
        if early and run is self._run and self._run_pid == os.getpid() and early.is_due(run):
            stage = self.stage if run.settings.rank_info == ALONE else self.epochs.sharded
            early.begin(run, planner.plan(stage), self._set_going)
        if (item := run.output.pop()) is None:
            if run is self._run:
                drained = self._drain.asked  # Then the epoch is left part way, as by `break`.
                self._stop(None)
                if not drained:
                    hooks.at_end(self.epochs)
            return None
        value = hooks.receive(handed_over(item[0]), item[2])
        if self.queues.in_use:
            release(item[2])
        position.cursor, self.received = item[1], item[2]
        position.delivered += 1
        if not position.delivered % _TRIM_STEPS and monotonic() > self._trim_due:
            self._trim_journals(position)
        self.monitor.item_delivered(position.epoch, position.delivered, self._length_if_listed)
        return (value,)

    def relabel(self, error: BaseException) -> None:
        """Gives its origin the number and the name that its source has in the user's pipeline."""
        if self.labels and isinstance(error, Error) and error.origin is not None:
            error.origin = origin_labelled(error.origin, self.labels)

    def abandon(self, run: Run[Any] | None) -> None:
        """The consumer has left this run. A later pass is not affected."""
        if run is self._run:
            self._stop(PASS_CLOSED)

    def rewind(self, run: Run[Any]) -> bool:
        """Make the next pass go on from where this run is. False if another has replaced it."""
        if run is not self._run:
            return False
        epochs = self.epochs
        spent = any(source.history.used for source in iterables_in(self.stage))
        if spent or self.in_step or epochs.why_not_resumable or epochs.drained_early:
            raise Error(_CANNOT_GO_ON) from None
        epochs.position.settle()
        epochs.move_to(epochs.position, "the program's exit")
        return True

    async def drain(self) -> None:
        self._drain.ask()
        if self._head_start is not None:
            self._head_start.give_up()
        if self._run is None:
            await asyncio.sleep(0)  # A consumer's task may have been made, and not yet have run.
        if (run := self._run) is None:
            return
        self._note_drain()
        # Wait only for a loop in another task. From inside the loop, or inside one of the
        # pipeline's own functions, waiting would deadlock.
        consumer, inside = self._consumer, current_pass.get(None)
        if inside is not None and inside.drain is self._drain:
            return
        if consumer is not None and consumer is not asyncio.current_task() and not consumer.done():
            await run.wait()
            await run.output.wait_until_empty()

    def close(self) -> None:
        self._shut()
        self._lifetime.close()

    async def aclose(self) -> None:
        self._shut()
        await self._lifetime.aclose()

    def _trim_journals(self, position: Position) -> None:
        """Only up to the time before, since a trainer may save a position a few steps back."""
        if self._trim_to is not None:
            self._trim_to.trim_journals()
        self._trim_to, self._trim_due = replace(position), monotonic() + _TRIM_SECONDS

    def _hosted(self) -> Hosting:
        if not self.host.is_hosted():
            return not_hosted
        session = session_of(self.host, self.lifetime.resources, self.memo)
        session.start_early()
        self.monitor.refresh = session.refresh
        return partial(hosted_by, self.host)

    def _plan(self, position: Position, rank_info: RankInfo, hosted: Hosting) -> Prefetch[Any]:
        plan = planner.plan(self.epochs.sharded if position.progress else self.stage, self._debug)
        plan = replace(plan, in_bursts=hosted is not not_hosted)
        burst = plan.upstream.burst if isinstance(plan.upstream, Collate) else 0
        if burst > plan.max_items and plan.name == OUTPUT and not self._debug:
            plan = replace(plan, max_items=burst, in_bursts=True)
        if self._head_start is None:
            plan = replace(plan, upstream=hosted(plan.upstream))
        else:
            plan = self._head_start.for_pass(plan, hosted)
        if position.progress is None:
            return plan
        last: Stage[Any] = Shares(plan.upstream)
        ranks, name, self.compared_as = self.epochs.ranks, self.compared_as, None
        if name and rank_info == ranks.found() and (link := ranks.connection()):
            last = CompareRanks.below(last, link, name)
        return replace(plan, upstream=last)

    def _launch(
        self,
        plan: Prefetch[Any],
        position: Position,
        blocking: bool,
        drain: Drain,
        hosted: Hosting,
        feeder: Run[Any] | None = None,
    ) -> Run[Any]:
        memory = self._memory or machine.default_memory()
        memory //= 1 if self._head_start is None else RUNS_AT_ONCE
        share = max(1, memory // sum(stage.traits.looks_ahead for stage in plan.chain()))
        # What is on its way from a host has the other half of the output's share.
        output = plan.queue(
            share if hosted is not_hosted else -(-share // 2), self.memo.stats[plan.name]
        )
        resources = self.lifetime.resources
        resources.epochs_overlap = self._head_start is not None
        settings = Settings(
            seed=position.seed,
            epoch=position.epoch,
            format=position.format,
            stage_memory=share,
            max_skips=self._max_skips,
            on_callers_loop=not blocking,
            resources=resources,
            memo=self.memo,
            drain=drain,
            debug=self._debug,
            rank_info=self.epochs.rank_info(),
            starved=output.starved,
            run_nested=NestedPass,
            fresh=position.fresh,
            keeps_journals=self.epochs.why_not_resumable is None,
            hosted=hosted,
        )
        moved = position.progress is not None and not position.progress.is_own(settings.rank_info)
        prepare = partial(check_sources, plan if feeder is None else self.stage, moved)
        run = Run(settings, partial(plan.counted, cursor=position.cursor), output, feeder, prepare)
        self._set_going(run)
        return run

    def _set_going(self, run: Run[Any]) -> None:
        self.lifetime.start(run)
        if self._closed:  # Another thread or a signal handler has called close() meanwhile.
            run.stop(CLOSED)

    def _note_drain(self) -> None:
        position = self.epochs.position
        progress, rank_info = position.progress, self.epochs.rank_info()
        in_step = self.in_step and rank_info != ALONE
        counts_steps = progress is not None and (in_step or not progress.is_own(rank_info))
        self.epochs.drained_early = not planner.keeps_state_in_a_drain(self.stage, counts_steps)

    def _stop(self, reason: str | None) -> None:
        """End the running pass. `reason` is for whoever reads on, or None if it has finished."""
        if (run := self._run) is None:
            return
        self._run, self._drain, self._consumer, self.epochs.running = None, Drain(), None, False
        if self._run_pid == os.getpid():
            if reason is not None:
                run.stop(reason)
            self.queues.end_pass()
            self.monitor.end()

    def _shut(self) -> None:
        self._closed = True
        self._stop(CLOSED)
        self.queues.close()

    def _length_if_listed(self) -> int | None:
        sources = (stage for stage in self.stage.chain() if isinstance(stage, Listed))
        listed = all(each.listed_as(self.epochs.format) in self.memo.listings for each in sources)
        return self.length() if listed else None

    def _count_files(self, source: Stage[Any]) -> int:
        """The first call lists them, on the background loop."""
        assert isinstance(source, Listed)
        position = Position(self.epochs.position.seed, 0, format=self.epochs.format)
        if (key := source.listed_as(position.format)) not in self.memo.listings:
            if self._closed:
                raise Error(CLOSED)
            if source.inputs:  # What it keeps must be made as a pass would make it, probes and all.
                alone = self.epochs.rank_info() == ALONE
                whole = planner.plan(
                    self.epochs.stage if alone else self.epochs.sharded, self._debug
                )
                source = next(each for each in whole.chain() if each.name == source.name)
            # Files that this machine can list are not worth starting a host for.
            is_near = self.host.kind.same_machine and not source.inputs
            hosted = not_hosted if is_near else self._hosted()
            plan: Prefetch[Any] = Prefetch(hosted(Size.below(source)), 1, None, name=OUTPUT)
            run = self._launch(plan, position, True, Drain(), hosted)
            try:
                for _ in ("its size", "its end"):
                    run.output.block()
                    run.output.pop()
            finally:
                run.stop("The listing is over.")
        return len(self.memo.listings[key])


def plain_runner(
    stage: Stage[Any],
    rank: int | None = None,
    world_size: int | None = None,
    *,
    warn_of_ranks: bool = True,
    hidden: bool = False,
    host: object = "auto",
    **options: Any,
) -> Runner:
    """For `Pipeline.loader`, which divides the data only if it has a rank or a `shard()`.

    Pass `hidden=True` if the user never sees the loader. Nobody could read its `undelivered`, so
    items go back into their queue even if that overfills it.
    """
    ranks, options["host"] = Ranks.checked(rank, world_size), PLAIN if host == "auto" else host
    if ranks != Ranks() or any(s.traits.divides and s.inputs for s in stage.chain()):
        runner = Runner(stage, ranks, **options)
        runner.compared_as = None if world_size == 1 else name_on_every_rank()
    else:
        runner = Runner(stage, Ranks(0, 1), **options)
        runner.warn_of_ranks = warn_of_ranks
    runner.queues.overfill |= hidden
    return runner


class _WithOrigins(PassHooks):
    def receive(self, value: Any, origin: Origin) -> Any:
        return value, origin


class NestedPass(Pass[tuple[Any, Origin]]):
    """The values and origins of a pipeline that a stage runs whole, as `flat_map` does.

    Its skips count towards the limit of `outer`. `aclose` adds its retries to `stats`.
    """

    def __init__(self, stage: Stage[Any], seed: int, outer: Skipper, stats: StageCounters) -> None:
        self._nested = runner = plain_runner(stage, seed=seed, **outer.ctx.nested_options)
        runner.epochs.position.format, runner.memo.outer = outer.ctx.format, outer
        super().__init__(runner, _WithOrigins())
        self._stats = stats

    async def aclose(self) -> None:
        self._stats.retries += sum(each.retries for each in self._nested.memo.stats.values())
        await self._nested.aclose()
