"""What a running stage is given."""

from __future__ import annotations

import asyncio
import copy
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any, Protocol, TypeVar, cast

from asyncpipe.engine.concurrency.resources import Connections, Resources
from asyncpipe.engine.concurrency.tasks import Pacer, Tasks
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.cursors import SkipLog
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.drain import Drain
from asyncpipe.engine.items import Cursor, Item, Items, Origin, T, identity
from asyncpipe.engine.journal import Journal, Tracing
from asyncpipe.engine.mix_budget import InputBudget, ReaderMemory
from asyncpipe.engine.outages import OutageWatch
from asyncpipe.engine.stats import StageCounters
from asyncpipe.engine.used import Used
from asyncpipe.errors import StateError

T_co = TypeVar("T_co", covariant=True)
G = TypeVar("G", bound=AsyncGenerator[Any, None])

DEFAULT_MAX_SKIPS = 100
STATE_FORMAT = 3
_IO_THREADS = 32
_MIX_THREADS = 128  # In the one pool that the inputs of a wide `mix` share.
_OWN = "own "

current_pass: ContextVar[Context] = ContextVar("asyncpipe_pass")


def io_threads(resources: Resources) -> Threads:
    """The threads for the library's own blocking calls."""
    return resources.get("io", lambda: Threads(_IO_THREADS))


def not_hosted(stage: T, rewritten: T | None = None) -> T:
    return rewritten or stage


def input_key(input: int, number: int, divided: bool) -> str:
    """The key in `Memo.found` of a stage that is not a source.

    A `divided` stage sees other data on each rank, so its key is marked as not to be compared.
    """
    return f"{_OWN * divided}{input}.{number}"


def shared_inputs(inputs: dict[str, str]) -> dict[str, str]:
    """The summaries that must be the same on every rank."""
    return {key: summary for key, summary in inputs.items() if not key.startswith(_OWN)}


class Runnable(Protocol[T_co]):
    """A stage, as far as a context needs one."""

    @property
    def inputs(self) -> tuple[Runnable[Any], ...]: ...

    def run(self, ctx: Context, cursor: Cursor) -> Items[T_co]: ...

    def open(self, ctx: Context, cursor: Cursor) -> Items[T_co]: ...


class OuterStage(Protocol):
    """The `flat_map` whose function returned the pipeline that this loader runs."""

    ctx: Context
    watch: OutageWatch | None


@dataclass
class Memo:
    """What a loader remembers from one pass to the next."""

    stats: defaultdict[str, StageCounters] = field(
        default_factory=lambda: defaultdict(StageCounters)
    )
    listings: dict[str, Any] = field(default_factory=dict)  # Files, or materialized items.
    # A summary of each input's data, such as "a source of 10 items". States hold them, so that a
    # resume over other data is refused. `expected` has a loaded state's, until each is checked.
    found: dict[str, str] = field(default_factory=dict)
    expected: dict[str, str] = field(default_factory=dict)
    # The commit at which each Hub repository is read, by its URL. States hold these too.
    commits: dict[str, str] = field(default_factory=dict)
    paces: dict[str, float] = field(default_factory=dict)  # When `rate=` allows the next call.
    tuners: dict[str, Any] = field(default_factory=dict)  # Each stage's concurrency tuner.
    warned: set[str] = field(default_factory=set)  # The warnings that have been given once.
    outer: OuterStage | None = None

    def first_time(self, topic: str) -> bool:
        """True once for each topic, so that a loader does not repeat a warning."""
        is_new = topic not in self.warned
        self.warned.add(topic)
        return is_new

    def check_input(self, number: int | str, summary: str) -> None:
        """Record what this input holds, and refuse a loaded state that saw something else."""
        key = str(number)
        expected = self.expected.get(key, summary)
        if expected != summary:
            raise StateError(
                f"The state was saved over {expected}, but the pipeline now reads {summary}. "
                "Restore that data, or start without the state and call set_epoch()."
            )
        self.expected.pop(key, None)
        self.found[key] = summary

    def restore_commits(self) -> None:
        """Read each repository at the commit that a loaded state names."""
        for url in [key for key in self.expected if "://" in key]:
            commit = self.expected.pop(url)
            if self.commits.get(url, commit) != commit:
                self.listings.clear()  # len() may have listed another commit.
            self.commits[url] = commit


@dataclass(eq=False, repr=False)
class Settings:
    """What is fixed before a pass starts."""

    seed: int
    epoch: int
    format: int  # Of the state whose epoch this pass finishes. It decides orders and checksums.
    stage_memory: int  # The bytes of `memory` that each stage with a queue may hold.
    max_skips: int | None
    on_callers_loop: bool  # Whether it runs on the caller's event loop, or in the background.
    resources: Resources  # Threads and workers, which last as long as the loader.
    memo: Memo
    drain: Drain
    debug: bool
    rank_info: RankInfo
    starved: Callable[[], bool]  # Whether the consumer is waiting for an item.
    run_nested: Callable[..., AsyncIterator[Any]]  # Runs a whole pipeline. See runtime/runner.py.
    fresh: bool = False  # Whether the pass begins at its epoch's start.
    # Wraps a stage, or a rewritten form of it, to run where the pipeline does: perhaps in a host.
    hosted: Callable[..., Any] = field(default_factory=lambda: not_hosted)
    in_host: bool = False
    keeps_journals: bool = True  # Not where no state would hold them, and so none would trim them.
    # In a host: the workers' jobs that the caller's process has pickled, by stage.
    payloads: dict[str, Any] = field(default_factory=dict)


@dataclass
class Failures:
    """The errors that were skipped, by one stage or in a whole pass."""

    count: int = 0
    latest: str = ""
    all_failed: bool = False  # Whether some stage failed on every item of its input.

    def add(self, count: int, latest: str) -> None:
        self.count, self.latest = self.count + count, latest


class Context(Settings):
    """What a running stage is given. For an operator of a user's, only `input` is public.

    Each stage gets a shallow copy of the context of the stage below it. So a stage can change what
    all the stages above it see, with `for_lap` and the methods after it.
    """

    def __init__(
        self, settings: Settings, tasks: Tasks, connections: Connections, pacer: Pacer
    ) -> None:
        vars(self).update(vars(settings))
        self.memo.restore_commits()
        self.stats = self.memo.stats  # By the stage's name.
        # A nested pipeline uses the threads and the budget of the pass whose `flat_map` runs it.
        self._outer: Context | None = None if self.memo.outer is None else self.memo.outer.ctx

        # Randomness. Above a `repeat`, these change with each lap: one run of its input.
        self.key: tuple[int, ...] = (self.seed, self.epoch)  # All random choices derive from it.
        self.laps: tuple[int, ...] = ()  # Sources add it to origins, to tell the laps apart.
        self.lap_numbers: tuple[int, ...] = ()  # The lap of each `repeat` below, last stage first.
        self.indexes: dict[str, Any] = {}  # Each indexed stage's `Index` for this key, by name.

        # Running things.
        self.loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()  # None once over.
        self.pacer = pacer
        self.background = tasks.scope  # `with ctx.background() as scope`, for a stage's own tasks.
        self.spawn = tasks.spawn  # Starts a task, and returns the function that cancels it.
        self.threads = io_threads(self.outermost.resources)
        self.connections = connections

        # Set only within an input of a wide `mix`. The second is for one file, read in pieces.
        self.input_budget: InputBudget | None = self._outer.input_budget if self._outer else None
        self.reader_memory: ReaderMemory | None = None

        # Skipped errors. See skips.py.
        self.skip_again: set[tuple[int, ...]] = set()  # By the saved run, in what a resume rereads.
        self.watches: dict[int, OutageWatch] = {}  # By the `id` of the skipping stage's stats.
        self.failures = Failures()  # Of the stages that have ended.

        # For a change of the pipeline. See journal.py.
        self.tracing = Tracing.OFF
        self.journal: Journal | None = None  # The running stage's, if it has to keep one.
        self.partly_used: dict[tuple[int, ...], Used] = {}  # By the sample's identity.

        self.only_counts = False  # Whether it is after a length, so that no skip is reported.

        self._made: dict[Hashable, Any] = {}  # For `once`.
        # `supervise` gives each running stage its own values of these.
        self._open_input: Callable[[Cursor], Items[Any]] | None = None
        self._to_close: list[AsyncGenerator[Any, None]] = []

    @property
    def in_format_2_epoch(self) -> bool:
        """Whether this pass finishes an epoch that release 0.1.0 began, and so must keep that
        release's orders, listings and checksums."""
        return self.format < 3

    @property
    def outermost(self) -> Context:
        """The context of the user's own loader, if this is a nested pipeline's."""
        return self if self._outer is None else self._outer.outermost

    @property
    def nested_options(self) -> dict[str, Any]:
        """The loader's options for a pipeline that a stage runs whole, as `join` does."""
        max_skips = self.max_skips and max(self.max_skips, DEFAULT_MAX_SKIPS)
        memory = self.stage_memory
        if self.input_budget is not None:
            memory = max(1, min(memory, self.input_budget.memory))
        return {"world_size": 1, "debug": self.debug, "memory": memory, "max_skips": max_skips}

    def once(self, key: Hashable, create: Callable[[], T]) -> T:
        """What `create` gave the first time that this pass asked for `key`."""
        if key not in self._made:
            self._made[key] = create()
        return cast(T, self._made[key])

    def scaled(self, count: int) -> int:
        """A stage's usual look-ahead of `count`, reduced within an input of a wide `mix`."""
        return count if self.input_budget is None else self.input_budget.scaled(count)

    def skip_log(self, stage: str, create: bool = False) -> SkipLog:
        """The same in every lap."""
        key = "skips", stage
        return self.once(key, list) if create else self._made.get(key, [])

    def threads_for(self, stage: str, count: int) -> Threads:
        """Threads for a user's blocking calls. The inputs of a wide `mix` share one pool."""
        resources, budget = self.resources, self.input_budget
        if budget is not None and budget.scaled(count) < count <= _MIX_THREADS:
            resources, stage, count = self.outermost.resources, budget.mix_budget.name, _MIX_THREADS
        return resources.get(f"threads of {stage}", lambda: Threads(count))

    def hold(self, what: str, size: int) -> None:
        """Tell a wide `mix` that a reader keeps `size` bytes for `what` while its file is open."""
        if self.reader_memory is not None:
            self.reader_memory.sizes[what] = size

    def watch_over(self, stats: StageCounters) -> OutageWatch | None:
        """The outage watch to report this stage's reads to, if their failures may be skipped."""
        outer = self.memo.outer
        return self.watches.get(id(stats)) if outer is None else outer.watch

    def input(self, cursor: Cursor) -> Items[Any]:
        """The `(value, cursor, origin)` of this stage's input, from after `cursor` on.

        `cursor` is None for the start, or one that the input has given. It is closed for you.
        """
        assert self._open_input is not None
        return self.closing(self._open_input(cursor))

    def open(self, stage: Runnable[T], cursor: Cursor) -> Items[T]:
        """`input`, for a stage that has several, or that runs an altered copy of one."""
        return self.closing(stage.open(self, cursor))

    def closing(self, generator: G) -> G:
        """Has it closed when the running stage ends. Python would not: `aclose` doesn't cascade."""
        while self._to_close and getattr(self._to_close[-1], "ag_frame", True) is None:
            self._to_close.pop()  # It has ended, as each lap of a `repeat` does.
        self._to_close.append(generator)
        return generator

    async def supervise(self, stage: Runnable[T], cursor: Cursor, stats: StageCounters) -> Items[T]:
        """Runs a stage: counts its items, lets the event loop run, and closes what it opened."""
        open_input = partial(stage.inputs[0].open, self) if stage.inputs else None
        ctx, pacer = self._with(_to_close=[], _open_input=open_input), self.pacer
        # Not a variable, which would keep each item alive until the next is asked for.
        slot: dict[int, Item[T]] = {}
        items = stage.run(ctx, cursor)
        try:
            async for slot[0] in items:
                stats.items += 1
                yield slot.pop(0)
                if perf_counter() > pacer.deadline:
                    await pacer.pause()
        finally:
            async with AsyncExitStack() as stack:  # All of them, even if one raises.
                for generator in (*ctx._to_close, items):
                    stack.push_async_callback(generator.aclose)

    def with_input(self, open_input: Callable[[Cursor], Items[Any]]) -> Context:
        """For a user's operator, whose input is checked on its way in."""
        return self._with(_open_input=open_input)

    def for_lap(self, stage: int, lap: int) -> Context:
        """For one lap of a `repeat`. Those after the first get other shuffles and origins."""
        this_lap = self._with(lap_numbers=(*self.lap_numbers, lap))
        key, laps = (*self.key, stage, lap), (*self.laps, -stage, -lap)
        return this_lap._with(key=key, laps=laps, indexes={}) if lap else this_lap

    def for_input(self, budget: InputBudget) -> Context:
        return self._with(input_budget=budget)

    def with_index(self, stage: str, index: Any) -> Context:
        return self._with(indexes={stage: index})

    def for_tracing(self, tracing: Tracing, journal: Journal | None = None) -> Context:
        return self._with(tracing=tracing, journal=journal)

    def begin_tracing(self) -> Context:
        """For the input of a stage whose cursor refers to its inputs by their numbers."""
        begins = self.keeps_journals and not self.tracing
        return self.for_tracing(Tracing.DIRECT) if begins else self

    def without_journals(self) -> Context:
        return self._with(keeps_journals=False)

    def used_part_of(self, origin: Origin) -> Used | None:
        """This item's tokens or children that were delivered before the pipeline changed."""
        return self.partly_used.pop(identity(origin), None) if self.partly_used else None

    def for_counting(self) -> Context:
        return self._with(only_counts=True)

    def for_file(self, memory: ReaderMemory) -> Context:
        return self._with(reader_memory=memory)

    def as_epoch_0(self) -> Context:
        """For results that are made once and kept. A drain does not cut them short."""
        # Only the loader that makes them reads their inputs, so its state must not mention those.
        memo = replace(self.memo, found={}, expected={})
        return self._with(
            epoch=0, key=(self.seed, 0), laps=(), indexes={}, drain=Drain(), memo=memo
        )

    def in_order_of(self, other: Context) -> Context:
        """With the shuffles of that one's epoch and lap."""
        return self._with(epoch=other.epoch, key=other.key)

    def as_rank(self, rank_info: RankInfo, inputs: dict[str, str], among: int = 1) -> Context:
        """For a separate run of the plan as that rank, with `among` such runs sharing memory."""
        memo = replace(self.memo, found=inputs, expected=dict(inputs))
        memory = max(1, self.stage_memory // among)
        other = self._with(rank_info=rank_info, stage_memory=memory, memo=memo)
        other.indexes, other.skip_again, other._made = {}, set(), {}
        other.watches, other.failures, other.partly_used = {}, Failures(), {}
        return other

    def untracked(self, rank_info: RankInfo) -> Context:
        """For work that neither the stats nor the state should show, such as padding."""
        return self.as_rank(rank_info, {})._with(stats=defaultdict(StageCounters), drain=Drain())

    def _with(self, **changes: Any) -> Context:
        other = copy.copy(self)
        vars(other).update(changes)
        return other
