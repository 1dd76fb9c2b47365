"""The source of a user's iterable, sync or async. It resumes by replay, or by its own state."""

import inspect
from collections.abc import AsyncIterable, Iterable, Mapping, Sized
from contextlib import AbstractContextManager, aclosing, closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import ALONE
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.stage import LengthQuery, Stage
from asyncpipe.errors import RankError, StateError
from asyncpipe.ops.sources import hf_streams
from asyncpipe.ops.sources.foreign_state import has_state as has_state
from asyncpipe.ops.sources.iteration import History, Iteration
from asyncpipe.ops.sources.queue_source import refuse_nested
from asyncpipe.ops.sources.tables import by_row, is_instance

T = TypeVar("T")

# Ranks compare an iterable's first items with their other inputs, under keys that hold this.
_FIRST = "(its first"
_COMPARED = 8
_TORCH_DATA = "torch.utils.data"


@dataclass(frozen=True, eq=False)
class IterableSource(Stage[T]):
    source: Any  # An iterable, an async iterable, or a function that returns one.
    inline: bool  # Whether a sync iterable runs on the loop, not in a thread of its own.
    history: History = field(default_factory=History)
    verify: bool = True
    by_position: str | None = None  # A later stage that needs the same order in every epoch.
    keeps_to_a_task = True

    @property
    def signature(self) -> str:
        return "source(iterable)"

    @property
    def remedy(self) -> str:
        return "which gives one item at a time: have it give keys, and load them in a map()"

    @property
    def is_an_object(self) -> bool:
        """And not a function, which makes a new one for each pass."""
        return isinstance(self.source, (Iterable, AsyncIterable))

    @property
    def looks_ahead(self) -> bool:
        return not self.inline and not isinstance(self.source, AsyncIterable)

    @property
    def divides(self) -> bool:
        return hf_streams.share_of(self.source) is not None

    def length(self, count: LengthQuery) -> int | None:
        return len(self.source) if isinstance(self.source, Sized) else None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        walk = Iteration(self, ctx, cursor)
        stats = ctx.stats[self.name]
        shown: dict[str, str] | None = ctx.once((_FIRST, self.input), lambda: None)
        with self._thread(ctx) as thread:
            try:
                iterable = await self._iterable(thread)
                refuse_nested(iterable)
                self._refuse_to_divide_twice(iterable, ctx)
            except Exception as error:
                raise locate(error, self.name, None, None) from error
            if isinstance(iterable, AsyncIterable):
                items = walk.of_async(iterable)
            else:
                items = walk.inline(iterable) if self.inline else walk.in_thread(iterable, thread)
            async with aclosing(items):
                async for item in items:
                    stats.items += 1
                    if shown is not None:
                        count, _, crc, _ = item[1]
                        if count > _COMPARED or crc is None or ctx.laps:
                            shown = None
                        else:
                            self.history.first_items[count] = crc
                            self._show_first_items(shown)
                    yield item
                    if ctx.pacer.due():
                        await ctx.pacer.pause()

    def prepare(self, ctx: Context, dealt: bool) -> None:
        """Before a pass. `dealt` says that it finishes an epoch of another world size."""
        if (share := hf_streams.share_of(self.source)) is not None:
            if dealt:
                raise StateError(
                    f"'{self.name}' was divided by split_dataset_by_node, so its epoch can't be "
                    "finished on another world size. Resume on the same one, or call set_epoch()."
                )
            if ctx.rank_info not in (ALONE, share):
                raise RankError(
                    f"'{self.name}' was split for {share}, but this is {ctx.rank_info}. Leave "
                    "split_dataset_by_node out, or pass shard=False to to_torch()."
                )
        elif ctx.rank_info != ALONE and self.history.compared:
            # Those of the first pass, since by now a map may have changed the items in place.
            self._show_first_items(ctx.memo.found)
        elif ctx.rank_info != ALONE:
            self.history.compared = True
            ctx.once((_FIRST, self.input), lambda: ctx.memo.found)

    def _show_first_items(self, found: dict[str, str]) -> None:
        for count, crc in list(self.history.first_items.items()):
            found[f"{self.input} {_FIRST} {count} items)"] = f"the checksum {crc:08x}"

    def _refuse_to_divide_twice(self, iterable: Any, ctx: Context) -> None:
        if ctx.rank_info == ALONE or self.divides:
            return
        holders = iterable, getattr(iterable, "batch_sampler", None)
        samplers: list[Any] = [getattr(each, "sampler", None) for each in holders]
        distributed = [s for s in samplers if is_instance(s, _TORCH_DATA, "DistributedSampler")]
        if hf_streams.share_of(iterable) or any(s.num_replicas > 1 for s in distributed):
            raise RankError(
                "The iterable is divided among ranks already, so dividing it again would lose "
                "data. Have it give all the data, or pass shard=False to to_torch()."
            )

    def _thread(self, ctx: Context) -> AbstractContextManager[Threads]:
        """A pass's own, as an earlier one's may be stuck, unless the two share a position."""
        if has_state(self.source):
            return nullcontext(ctx.resources.get(f"thread of {self.name}", lambda: Threads(1)))
        return closing(Threads(1))

    async def _iterable(self, thread: Threads) -> Any:
        source = self.source
        if self.is_an_object:
            return source
        on_loop = self.inline or inspect.isasyncgenfunction(source) or is_async(source)
        iterable = source() if on_loop else await thread.run(source)
        if inspect.isawaitable(iterable):
            iterable = await iterable
        iterable = by_row(iterable)
        if isinstance(iterable, (str, bytes, Mapping)):
            kind = type(iterable).__name__
            raise TypeError(f"the function must return a collection of items, not a {kind}")
        if not isinstance(iterable, (Iterable, AsyncIterable)):
            raise TypeError(f"the function must return an iterable, not {type(iterable).__name__}")
        return iterable


def lasting(inputs: dict[str, str]) -> dict[str, str]:
    """Without those that are only for the ranks of one pass to compare."""
    return {key: summary for key, summary in dict(inputs).items() if _FIRST not in key}
