"""`Loader`: runs a pipeline, and owns the epoch and the position."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Generic, Self, TypeVar

from asyncpipe import arguments
from asyncpipe.checkpoint import resuming, state
from asyncpipe.checkpoint.state import Position, SavedState
from asyncpipe.distributed.comparison import Compared
from asyncpipe.distributed.ranks import Ranks
from asyncpipe.distributed.shares import RankProgress, Shares
from asyncpipe.engine import machine
from asyncpipe.engine.context import DEFAULT_MAX_SKIPS, STATE_FORMAT, Memo, Settings, current_pass
from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.drain import Drain
from asyncpipe.engine.items import Origin
from asyncpipe.engine.stage import OUTPUT, LengthQuery, Stage
from asyncpipe.engine.stats import Stats
from asyncpipe.errors import Error, StateError
from asyncpipe.observe.monitor import Monitor
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.ops.sources.files import Listed, ListOnly
from asyncpipe.ops.sources.iterables import lasting
from asyncpipe.plan import planner, sharding
from asyncpipe.plan.source_checks import check_sources
from asyncpipe.runtime import mistakes
from asyncpipe.runtime.head_start import RUNS_AT_ONCE, HeadStart
from asyncpipe.runtime.iterator import Pass
from asyncpipe.runtime.lifetime import CLOSED, Lifetime
from asyncpipe.runtime.queues import Queues
from asyncpipe.runtime.run import Run

T_co = TypeVar("T_co", covariant=True)


class Loader(Generic[T_co]):
    """Each `for` or `async for` over it is one epoch. Made by `Pipeline.loader`."""

    def __init__(
        self,
        stage: Stage[T_co],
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
    ) -> None:
        self._stage = stage
        self._debug = bool(debug)
        self._head_start = HeadStart(stage) if head_start and not debug else None
        self._drain = Drain()  # The running pass's, or else the next one's.
        self._consumer: asyncio.Task[Any] | None = None
        self._cut_short = False  # Whether a drain has emptied a buffer ahead of its time.
        self._memory = arguments.positive_or_none("memory", memory)
        self._max_skips = arguments.positive_or_none("max_skips", max_skips)
        self._signatures = [each.signature for each in stage.chain() if each.signature]
        self._unresumable = planner.why_not_resumable(stage)
        self._ranks = ranks
        # From the first pass on, unless it is only a default.
        self._fixed_rank: RankInfo | None = None
        self._loaded: SavedState | list[SavedState] | None = None  # While the place may yet change.
        self._own_stages = [planner.plan(stage, self._debug).name]  # For `stats`.
        self._memo = Memo()
        self._monitor = Monitor(self._memo, progress, warn_after, trace)
        # What the consumer has received, and whether a pass has already set out from there.
        self._position = Position(arguments.integer("seed", seed), 0)
        self._started = False
        self._run: Run[T_co] | None = None
        self._closed = False
        self._ignores_ranks = False  # Whether to warn, once, if there turn out to be several.
        self._name_among_ranks: str | None = None  # A plain loader's, until its first pass.
        self._lifetime = self._new_lifetime()
        self._queues = Queues(stage) or None
        if self._queues is not None:
            weakref.finalize(self, self._queues.collect)

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next."""
        return self._position.epoch + (self._started and not self._in_pass)

    @property
    def undelivered(self) -> list[Any]:
        """After closing: what was taken from a queue, not delivered, and found no room in it."""
        return [] if self._queues is None else self._queues.handed_over

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A state that was loaded for that epoch still applies."""
        epoch = arguments.integer("epoch", epoch, minimum=0)
        if self._started or epoch != self._position.epoch:
            self._move_to(Position(self._position.seed, epoch), "set_epoch()")
            self._memo.expected, self._loaded = {}, None

    def state_dict(self) -> dict[str, Any]:
        """What the consumer has received, as JSON data."""
        if self._unresumable is not None:
            raise StateError(self._unresumable)
        if self._cut_short:
            raise StateError(
                "drain() empties buffers ahead of their time, so no position describes what has "
                "come since. Take the state before drain(), or call set_epoch() first."
            )
        rank_info, position = self._settle(), self._received
        divided = isinstance(position.cursor, RankProgress)
        rank_info = rank_info if divided or not position.delivered else ALONE
        alone = rank_info == ALONE and not (position.finished or divided)
        inputs = lasting(self._memo.found) | self._memo.commits | self._memo.expected
        saved = SavedState(
            position, rank_info, inputs, None if alone else self._division, self._kept_in_step
        )
        return state.save(saved, self._signatures)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass go on from a saved state, with that state's seed.

        The list of every rank's state can be loaded on any number of ranks.
        """
        if isinstance(state_dict, (list, tuple)):
            states = resuming.in_order([state.load(each, self._signatures) for each in state_dict])
        else:
            states = [state.load(state_dict, self._signatures)]
        for saved in states:
            if not saved.position.fresh and saved.division not in (None, self._division):
                raise StateError(
                    f"The state's data was divided {saved.division}, and is now divided "
                    f"{self._division}. Restore the pipeline's shard()."
                )
        loaded = states if isinstance(state_dict, (list, tuple)) else states[0]
        if self._fixed_rank is not None or self._ranks.known:
            self._resume(loaded, self._rank_info())
        else:
            epoch = min(saved.position.epoch for saved in states)
            self._move_to(Position(states[0].position.seed, epoch), "load_state_dict()")
        self._loaded = loaded if self._fixed_rank is None else None

    def stats(self) -> Stats:
        """Each stage's totals since the loader was made, and the bottleneck."""
        names = dict.fromkeys([*(stage.name for stage in self._stage.chain()), *self._own_stages])
        return self._monitor.stats(names, self._in_pass)

    async def drain(self) -> None:
        """Stop the sources, so that the loop over this loader ends after what they have given.

        A queue first gives what it holds. If another task has that loop, this waits for it.
        """
        self._drain.ask()
        if self._head_start is not None:
            self._head_start.give_up()
        if self._run is None:
            await asyncio.sleep(0)  # A consumer's task may have been made, and not yet have run.
        if (run := self._run) is None:
            return
        self._note_drain()
        # Only a loop that goes on meanwhile can be waited for. A plain `for` may be the caller.
        consumer, inside = self._consumer, current_pass.get(None)
        if inside is not None and inside.drain is self._drain:
            return  # From one of the pipeline's own functions.
        if consumer is not None and consumer is not asyncio.current_task() and not consumer.done():
            await run.wait()
            await run.output.wait_until_empty()

    def close(self) -> list[Any]:
        """End the workers and free all else, and return `undelivered`. The state stays readable."""
        self._shut()
        self._lifetime.close()
        return self.undelivered

    async def aclose(self) -> list[Any]:
        """`close`, without blocking the loop."""
        self._shut()
        await self._lifetime.aclose()
        return self.undelivered

    def __iter__(self) -> Pass[T_co]:
        return Pass(self)

    def __aiter__(self) -> Pass[T_co]:
        return Pass(self)

    def __len__(self) -> int:
        length = self._length(self._rank_info())
        if length is None:
            raise TypeError("This pipeline's length is not known until it has been read.")
        return length

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._lifetime.keep_connections()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    @cached_property
    def _sharded(self) -> Stage[T_co]:
        return sharding.with_shards(self._stage)

    @cached_property
    def _division(self) -> str:
        return sharding.division(self._sharded)

    @property
    def _progress(self) -> RankProgress | None:
        return self._position.cursor if isinstance(self._position.cursor, RankProgress) else None

    @property
    def _in_pass(self) -> bool:
        return self._run is not None

    @property
    def _received(self) -> Position:
        return self._position

    @property
    def _format(self) -> int:
        """That of the running pass, or else of the next."""
        return STATE_FORMAT if self._started and not self._in_pass else self._position.format

    @property
    def _next_epoch(self) -> int:
        return self._position.epoch + self._started

    @property
    def _in_step(self) -> bool:
        """Whether all ranks take the same number of steps."""
        return False

    @property
    def _kept_in_step(self) -> bool:
        """Whether this rank's state may stand in for the others'."""
        return False

    def _rank_info(self) -> RankInfo:
        return self._fixed_rank or self._ranks.rank_info()

    def _settle(self) -> RankInfo:
        """The place, with a loaded state applied to it."""
        rank_info = self._rank_info()
        if self._loaded is not None:
            self._resume(self._loaded, rank_info)
        return rank_info

    def _resume(self, loaded: SavedState | list[SavedState], rank_info: RankInfo) -> None:
        saved = resuming.resume(loaded, rank_info, self._in_step, self._stage)
        self._move_to(replace(saved.position), "load_state_dict()")
        self._memo.expected = dict(saved.inputs)

    def _length(self, rank_info: RankInfo) -> int | None:
        if rank_info == ALONE:
            return self._stage.length(LengthQuery(self._count))
        sharding.require_divisible(self._sharded, rank_info)
        return self._sharded.length(LengthQuery(self._count, rank_info))

    def _known_length(self) -> int | None:
        """Without listing anything."""
        sources = (stage for stage in self._stage.chain() if isinstance(stage, Listed))
        listed = all(source.listed_as(self._format) in self._memo.listings for source in sources)
        return self._length(self._rank_info()) if listed else None

    def _plan_pass(self, rank_info: RankInfo) -> Prefetch[Any]:
        plan = planner.plan(self._stage if self._progress is None else self._sharded, self._debug)
        if self._head_start is not None:
            plan = self._head_start.for_pass(plan)
        if self._progress is None:
            return plan
        last: Stage[Any] = Shares(plan.upstream)
        name, self._name_among_ranks = self._name_among_ranks, None
        if name and rank_info == self._ranks.found() and (link := self._ranks.connection()):
            last = Compared.below(last, link, name)
        return replace(plan, upstream=last)

    def _about_to_take(self) -> None:
        """Called before each item, on the consumer's own thread."""

    def _end_epoch(self) -> None:
        self._move_to(self._position.following(), "its end")

    def _receive(self, value: Any, origin: Origin) -> Any:
        """The last touch on an item, made on the consumer's own thread."""
        return value

    def _new_lifetime(self) -> Lifetime:
        lifetime = Lifetime()
        weakref.finalize(self, lifetime.collect)
        return lifetime

    def _own_lifetime(self) -> Lifetime:
        if self._lifetime.pid != os.getpid():  # Threads and workers don't survive a fork.
            self._lifetime = self._new_lifetime()
        return self._lifetime

    def _enter_epoch(self) -> RankInfo:
        """Make the position that of a pass which is setting out."""
        if self._closed:
            raise Error(CLOSED)
        if self._ignores_ranks:
            self._ignores_ranks = False
            mistakes.warn_if_ranks_repeat_data(self._stage)
        rank_info = self._settle()
        if self._started:
            self._move_to(Position(self._position.seed, self._position.epoch + 1), "a new loop")
        if rank_info != ALONE:
            sharding.require_divisible(self._sharded, rank_info)
            self._position.cursor = self._progress or RankProgress.own(rank_info)
        self._fixed_rank = rank_info if self._fixed_rank or self._ranks.known else None
        self._loaded, self._started = None, True
        return rank_info

    def _begin(self, blocking: bool) -> Run[T_co]:
        rank_info, feeder = self._enter_epoch(), None
        if self._head_start is not None:
            feeder = self._head_start.take_over(
                self._position, rank_info, self._memo.expected, blocking
            )
        if feeder is not None:
            if self._drain.asked:  # Meanwhile, by another thread.
                feeder.settings.drain.ask()
            self._drain, memo = feeder.settings.drain, feeder.settings.memo
            self._memo.found, self._memo.expected = memo.found, memo.expected
        plan = self._plan_pass(rank_info)
        self._monitor.begin(plan, not blocking, rank_info, self._own_lifetime().resources)
        if self._queues is not None:
            plan = self._queues.for_pass(plan, blocking)
        self._run = self._launch(plan, self._position, blocking, self._drain, feeder)
        self._consumer = None if blocking else asyncio.current_task()
        if self._drain.asked:
            self._note_drain()
        return self._run

    def _begin_next_epoch(self, run: Run[Any]) -> None:
        if run.settings.format != STATE_FORMAT:  # The next epoch's inputs are checked afresh.
            return
        if self._head_start is not None and run is self._run and self._head_start.is_due(run):
            stage = self._stage if run.settings.rank_info == ALONE else self._sharded
            self._head_start.begin(run, planner.plan(stage), self._set_going)

    def _launch(
        self,
        plan: Prefetch[Any],
        position: Position,
        blocking: bool,
        drain: Drain,
        feeder: Run[Any] | None = None,
    ) -> Run[Any]:
        memory = self._memory or machine.default_memory()
        memory //= 1 if self._head_start is None else RUNS_AT_ONCE
        share = max(1, memory // sum(stage.looks_ahead for stage in plan.chain()))
        output = plan.queue(share, self._memo.stats[plan.name])
        resources = self._own_lifetime().resources
        resources.epochs_overlap = self._head_start is not None
        settings = Settings(
            seed=position.seed,
            epoch=position.epoch,
            format=position.format,
            share=share,
            max_skips=self._max_skips,
            guest=not blocking,
            resources=resources,
            memo=self._memo,
            drain=drain,
            debug=self._debug,
            rank_info=self._rank_info(),
            starved=output.starved,
            fresh=position.fresh,
        )
        dealt = isinstance(position.cursor, RankProgress) and position.cursor.dealt
        prepare = partial(check_sources, plan if feeder is None else self._stage, dealt)
        run = Run(settings, partial(plan.counted, cursor=position.cursor), output, feeder, prepare)
        self._set_going(run)
        return run

    def _set_going(self, run: Run[Any]) -> None:
        lifetime = self._own_lifetime()
        (lifetime.start_here if run.settings.guest else lifetime.start_in_background)(run)
        if self._closed:  # Meanwhile, by another thread or a signal handler.
            run.stop(CLOSED)

    def _move_to(self, position: Position, cause: str) -> None:
        self._stop(f"This pass was ended by {cause} on its loader, which runs one at a time.")
        if self._position.format != position.format:  # The formats list different files.
            self._memo.found, self._memo.expected = {}, {}
        self._position, self._started, self._cut_short = position, False, False

    def _note_drain(self) -> None:
        progress = self._progress
        counted = progress is not None and (progress.dealt or self._in_step)
        self._cut_short = not planner.keeps_state_in_a_drain(self._stage, counted)

    def _stop(self, reason: str) -> None:
        run, self._run = self._run, None
        if run is not None:
            self._drain, self._consumer = Drain(), None
        if run is not None and self._lifetime.pid == os.getpid():
            run.stop(reason)
            self._tidy_up()

    def _tidy_up(self) -> None:
        """After a pass, however it ended."""
        if self._queues is not None:
            self._queues.end_pass()
        self._monitor.end()

    def _shut(self) -> None:
        self._closed = True
        self._stop(CLOSED)
        if self._queues is not None:
            self._queues.close()

    def _count(self, source: Stage[Any]) -> int:
        """List a source's files, once, in the background."""
        assert isinstance(source, Listed)
        position = Position(self._position.seed, 0, format=self._format)
        if (key := source.listed_as(position.format)) not in self._memo.listings:
            if self._closed:
                raise Error(CLOSED)
            plan: Prefetch[Any] = Prefetch(ListOnly(source), 1, None, name=OUTPUT)
            plan = planner.plan(plan, self._debug)
            run = self._launch(plan, position, True, Drain())
            try:
                run.output.block()
                run.output.pop()
            finally:
                run.stop("The listing is over.")
        return len(self._memo.listings[key])
