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
from asyncpipe.engine.crowd import InputBudget, ReaderMemory
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.drain import Drain
from asyncpipe.engine.items import Cursor, Item, Items
from asyncpipe.engine.outages import OutageWatch
from asyncpipe.engine.stats import StageStats
from asyncpipe.errors import StateError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
G = TypeVar("G", bound=AsyncGenerator[Any, None])

DEFAULT_MAX_SKIPS = 100
STATE_FORMAT = 3
_IO_THREADS = 32
_CROWD_THREADS = 128
_OWN = "own "

current_pass: ContextVar[Context] = ContextVar("asyncpipe_pass")


def io_threads(resources: Resources) -> Threads:
    """The threads for the library's own blocking calls."""
    return resources.get("io", lambda: Threads(_IO_THREADS))


def input_key(input: int, number: int, divided: bool) -> str:
    """The key in `Memo.found` of a stage that is not a source. A `divided` one is a rank's own."""
    return f"{_OWN * divided}{input}.{number}"


def shared_inputs(inputs: dict[str, str]) -> dict[str, str]:
    """Those that must be the same on every rank."""
    return {key: summary for key, summary in inputs.items() if not key.startswith(_OWN)}


class Runnable(Protocol[T_co]):
    """A stage, as far as a context needs one."""

    @property
    def inputs(self) -> tuple[Runnable[Any], ...]: ...

    def run(self, ctx: Context, cursor: Cursor) -> Items[T_co]: ...

    def open(self, ctx: Context, cursor: Cursor) -> Items[T_co]: ...


class OuterStage(Protocol):
    """The `flat_map` of another pass, which runs this one."""

    ctx: Context
    watch: OutageWatch | None


@dataclass
class Memo:
    """What a loader remembers from one pass to the next."""

    stats: defaultdict[str, StageStats] = field(default_factory=lambda: defaultdict(StageStats))
    listings: dict[str, Any] = field(default_factory=dict)
    # A summary of each input's contents: as last found, and as a loaded state expects it.
    found: dict[str, str] = field(default_factory=dict)
    expected: dict[str, str] = field(default_factory=dict)
    # The commit at which each repository is read, by its URL. States hold them among the inputs.
    commits: dict[str, str] = field(default_factory=dict)
    paces: dict[str, Any] = field(default_factory=dict)
    tuners: dict[str, Any] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    outer: OuterStage | None = None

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
        """Go back to those of a loaded state."""
        for url in [key for key in self.expected if "://" in key]:
            commit = self.expected.pop(url)
            if self.commits.get(url, commit) != commit:
                self.listings.clear()  # As where len() was asked before the state was loaded.
            self.commits[url] = commit


@dataclass(frozen=True)
class Settings:
    """What is fixed before a pass starts."""

    seed: int
    epoch: int
    format: int  # Of the state whose epoch this pass finishes. It decides orders and checksums.
    share: int  # The bytes that each stage that looks ahead may hold.
    max_skips: int | None
    guest: bool  # Whether the loop is the caller's own.
    resources: Resources
    memo: Memo
    drain: Drain
    debug: bool
    rank_info: RankInfo
    starved: Callable[[], bool]  # Whether the consumer is waiting for an item.
    run_nested: Callable[..., AsyncIterator[Any]]  # Runs a whole pipeline. See runtime/runner.py.
    fresh: bool = False  # Whether the pass begins at its epoch's start.


@dataclass
class Failures:
    """Those that were skipped, by one stage or in a whole pass."""

    count: int = 0
    latest: str = ""
    futile: bool = False  # Whether a stage has had nothing else, from its start to its end.

    def add(self, count: int, latest: str) -> None:
        self.count, self.latest = self.count + count, latest


class Context:
    """What a running stage is given. For an operator of a user's, only `input` is public."""

    def __init__(
        self, settings: Settings, tasks: Tasks, connections: Connections, pacer: Pacer
    ) -> None:
        self.key: tuple[int, ...] = (settings.seed, settings.epoch)
        self.format = settings.format
        self.fresh = settings.fresh
        self.laps: tuple[int, ...] = ()  # What sources add to their origins, inside a `repeat`.
        self.lap_numbers: tuple[int, ...] = ()  # Of each `repeat` below, the last one first.
        self.indexes: dict[str, Any] = {}  # Each indexed stage's, under this key.
        self.drain = settings.drain
        self.debug = settings.debug
        self.rank_info = settings.rank_info
        self.starved = settings.starved
        self.run_nested = settings.run_nested
        self.share = settings.share
        # The pass whose `flat_map` runs this one lends it connections, threads and its seat.
        outer = settings.memo.outer
        self._outer: Context | None = None if outer is None else outer.ctx
        self.seat: InputBudget | None = None if self._outer is None else self._outer.seat
        self.holding: ReaderMemory | None = None  # Set for a file that one of them reads in pieces.
        self.max_skips = settings.max_skips
        self.guest = settings.guest
        self.resources = settings.resources
        self.memo = settings.memo
        self.memo.restore_commits()
        self.stats = settings.memo.stats
        self.connections = connections
        self.background = tasks.scope
        self.spawn = tasks.spawn
        self.loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()  # Until it ends.
        self.pacer = pacer
        self.threads = io_threads(self.outermost.resources)
        # Samples that the saved pass skipped inside a window that is now being replayed.
        self.skip_again: set[tuple[int, ...]] = set()
        self.watches: dict[
            int, OutageWatch
        ] = {}  # Of the stages that skip, by the `id` of their stats.
        self.failures = Failures()  # Of the stages that have ended.
        self._made: dict[Hashable, Any] = {}
        # Each running stage has a copy of the context, with its own values of these.
        self._open_input: Callable[[Cursor], Items[Any]] | None = None
        self._to_close: list[AsyncGenerator[Any, None]] = []

    @property
    def outermost(self) -> Context:
        return self if self._outer is None else self._outer.outermost

    @property
    def nested_options(self) -> dict[str, Any]:
        """For the loader of a pipeline that a stage runs whole."""
        max_skips = self.max_skips and max(self.max_skips, DEFAULT_MAX_SKIPS)
        seated = self.share if self.seat is None else self.seat.memory
        limits = {"memory": max(1, min(self.share, seated)), "max_skips": max_skips}
        return {"world_size": 1, "debug": self.debug, **limits}

    def once(self, key: Hashable, create: Callable[[], T]) -> T:
        """What `create` gave the first time that this pass asked for `key`."""
        if key not in self._made:
            self._made[key] = create()
        return cast(T, self._made[key])

    def scaled(self, count: int) -> int:
        """A stage's usual look-ahead, or less of it in one input among very many."""
        return count if self.seat is None else self.seat.scaled(count)

    def threads_for(self, stage: str, count: int) -> Threads:
        """For a user's blocking calls. The inputs of a wide `mix` share theirs."""
        resources = self.resources
        if self.seat is not None and self.seat.scaled(count) < count <= _CROWD_THREADS:
            resources, stage, count = self.outermost.resources, self.seat.crowd.name, _CROWD_THREADS
        return resources.get(f"threads of {stage}", lambda: Threads(count))

    def hold(self, what: str, size: int) -> None:
        """A reader keeps so many bytes for `what` for as long as its file is open."""
        if self.holding is not None:
            self.holding.sizes[what] = size

    def watch_over(self, stats: StageStats) -> OutageWatch | None:
        """What is to hear of a stage's reads, if their failures may be skipped."""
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

    async def supervise(self, stage: Runnable[T], cursor: Cursor, stats: StageStats) -> Items[T]:
        """Runs a stage: counts its items, lets the event loop run, and closes what it opened."""
        ctx, pacer = copy.copy(self), self.pacer
        ctx._to_close = []
        ctx._open_input = partial(stage.inputs[0].open, self) if stage.inputs else None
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
        other = copy.copy(self)
        other._open_input = open_input
        return other

    def for_lap(self, stage: int, lap: int) -> Context:
        """With other shuffles and other origins, after the first lap."""
        other = copy.copy(self)
        other.lap_numbers = (*self.lap_numbers, lap)
        if lap:
            other.key, other.laps = (*self.key, stage, lap), (*self.laps, -stage, -lap)
            other.indexes = {}
        return other

    def for_input(self, seat: InputBudget) -> Context:
        other = copy.copy(self)
        other.seat = seat
        return other

    def for_file(self, holding: ReaderMemory) -> Context:
        other = copy.copy(self)
        other.holding = holding
        return other

    def as_epoch_0(self) -> Context:
        """For what is made once and kept, and so must run to its end."""
        other = copy.copy(self)
        other.key, other.laps, other.indexes, other.drain = (self.key[0], 0), (), {}, Drain()
        # Whether it runs at all differs between loaders, and their states must not.
        other.memo = replace(self.memo, found={}, expected={})
        return other

    def as_rank(self, rank_info: RankInfo, inputs: dict[str, str], among: int = 1) -> Context:
        """For a run of the plan that is apart from any other, and one `among` so many at once."""
        other = copy.copy(self)
        other.rank_info, other.share = rank_info, max(1, self.share // among)
        other.indexes, other.skip_again, other._made = {}, set(), {}
        other.watches, other.failures = {}, Failures()
        other.memo = replace(self.memo, found=inputs, expected=dict(inputs))
        return other

    def aside(self, rank_info: RankInfo) -> Context:
        """For work that neither the stats nor the state should show."""
        other = self.as_rank(rank_info, {})
        other.stats, other.drain = defaultdict(StageStats), Drain()
        return other
