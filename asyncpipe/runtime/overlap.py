"""The two stages by which epochs overlap. Neither changes an item or a cursor."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Probe, Stage, UnaryStage
from asyncpipe.engine.traits import Resume, Runs
from asyncpipe.ops.transform.mapping import Map

T = TypeVar("T")


class Headway:
    """The relays that all of one epoch has gone by."""

    def __init__(self, before: "Headway | None" = None) -> None:
        self.finished: set[str] = set()
        self._before = before
        self._changed: Signal = Signal() if before is None else before._changed

    def finish(self, relay: str) -> None:
        self.finished.add(relay)
        self._changed.notify()

    def take_the_lead(self) -> None:
        """The epoch before is over, however far it had got."""
        self._before = None
        self._changed.notify()

    def is_behind(self, relay: str) -> bool:
        return (before := self._before) is not None and relay not in before.finished

    async def wait_for_turn(self, relay: str) -> None:
        await self._changed.wait(lambda: not self.is_behind(relay))


@dataclass(frozen=True, eq=False)
class Relay(Probe[T]):
    """Lets items by once all of the epoch before have gone by, so as not to hold those up."""

    headway: Headway

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async for item in ctx.input(cursor):
            if self.headway.is_behind(self.name):
                await self.headway.wait_for_turn(self.name)
            yield item
        self.headway.finish(self.name)


@dataclass(frozen=True, eq=False)
class Begun(Probe[T]):
    """Its upstream is running already, into a queue. Opened again, for padding, it runs anew."""

    unread: list[Queue[T]]

    def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        return self.unread.pop().items() if self.unread else ctx.input(cursor)


def with_relays(stage: Stage[T], headway: Headway) -> Stage[T]:
    """One where the stages that two epochs can share begin, and one before each map among them."""

    def relay(upstream: Stage[Any]) -> Stage[Any]:
        if isinstance(upstream, Relay):
            return upstream
        return Relay(upstream, headway, name=f"end of {upstream.name}")

    if not (isinstance(stage, UnaryStage) and _can_be_shared(stage)):
        return relay(stage)
    upstream = with_relays(stage.upstream, headway)
    return replace(stage, upstream=relay(upstream) if stage.traits.maps else upstream)


def _can_be_shared(stage: UnaryStage[Any]) -> bool:
    """Threads and workers belong to the loader, but a limit on async calls to each pass."""
    if isinstance(stage, Map):
        on_loop = stage.executor == "inline" and bool(stage.traits.looks_ahead or stage.concurrency)
        return stage.simply_called and not on_loop
    traits = stage.traits
    passes_on = traits.keeps_values and (traits.one_to_one or traits.resume is Resume.BUFFERS)
    return traits.runs is Runs.NOTHING and (passes_on or traits.batches)
