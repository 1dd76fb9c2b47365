"""The source of a user's iterable, sync or async. It resumes by replay, or by its own state."""

import copy
import inspect
from collections.abc import AsyncIterable, Iterable, Mapping, Sized
from dataclasses import replace
from functools import partial
from typing import Any

from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import ALONE, RankInfo
from asyncpipe.engine.items import Cursor, Items, T, locate
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.stage import LengthQuery, Stage
from asyncpipe.engine.traits import Flow, Runs, Traits
from asyncpipe.errors import RankError, StateError
from asyncpipe.ops.sources import hf_streams
from asyncpipe.ops.sources.foreign_state import has_state
from asyncpipe.ops.sources.iteration import IterableSettings, Iteration
from asyncpipe.ops.sources.queue_source import refuse_nested
from asyncpipe.ops.sources.tables import by_row, is_instance

# Ranks compare `Memo.found`. The keys there for an iterable's first items contain this text.
_FIRST = "(its first"
_ITEMS_COMPARED = 8
_TORCH_DATA = "torch.utils.data"


class IterableSource(IterableSettings[T]):
    signature = "source(iterable)"
    remedy = "which gives one item at a time: have it give keys, and load them in a map()"

    @property
    def is_an_object(self) -> bool:
        """Whether it is the iterable itself, and not a function that makes one for each pass."""
        return isinstance(self.source, (Iterable, AsyncIterable))

    @property
    def traits(self) -> Traits:
        flow = Flow.SOURCE if hf_streams.share_of(self.source) is None else Flow.SHARD
        has_a_thread = not self.inline and not isinstance(self.source, AsyncIterable)
        return Traits(flow, runs=Runs.GENERATOR, looks_ahead=has_a_thread)

    @property
    def resume_cost(self) -> str | None:
        if hf_streams.has_buffer(self.source):
            return "is read again from its start, since its state leaves out its shuffle buffer"
        if not has_state(self.source):
            return "is read again from its start, unless it has state_dict and load_state_dict"
        return None

    def for_debugging(self) -> Stage[T]:
        return replace(self, inline=True)

    def for_rank(self, rank_info: RankInfo, among: int) -> Stage[T]:
        if among == 1 or not self.is_an_object:
            return self
        try:  # It may keep its position on itself.
            source = copy.deepcopy(self.source)
        except Exception as error:
            raise StateError(
                f"On another world size '{self.name}' is read at several positions, but it can't "
                f"be copied ({error}). Give ap.source() a function that makes it."
            ) from error
        return replace(self, source=source, history=copy.copy(self.history))

    def length(self, query: LengthQuery) -> int | None:
        return len(self.source) if isinstance(self.source, Sized) else None

    def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        items = Iteration(self, ctx, cursor).items(partial(self._checked_iterable, ctx))
        # Where to report the first items' checksums, if `prepare` has asked for that.
        found: dict[str, str] | None = ctx.once((_FIRST, self.input), lambda: None)
        return items if found is None or ctx.laps else self._reporting(ctx.closing(items), found)

    async def _reporting(self, items: Items[T], found: dict[str, str]) -> Items[T]:
        async for item in items:
            count, _, crc, _ = item[1]
            if count <= _ITEMS_COMPARED and crc is not None:
                self.history.first_items[count] = crc
                self._report_first_items(found)
            yield item

    async def prepare(self, ctx: Context, plan: Stage[Any], dealt: bool) -> None:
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
        elif ctx.rank_info != ALONE and self.history.first_items:
            # Use the first pass's checksums: a map may since have changed the items in place.
            self._report_first_items(ctx.memo.found)
        elif ctx.rank_info != ALONE:
            ctx.once((_FIRST, self.input), lambda: ctx.memo.found)

    def _report_first_items(self, found: dict[str, str]) -> None:
        for count, crc in list(self.history.first_items.items()):
            found[f"{self.input} {_FIRST} {count} items)"] = f"the checksum {crc:08x}"

    def _refuse_to_divide_twice(self, iterable: Any, ctx: Context) -> None:
        if ctx.rank_info == ALONE or self.traits.divides:
            return
        holders = iterable, getattr(iterable, "batch_sampler", None)
        samplers: list[Any] = [getattr(each, "sampler", None) for each in holders]
        distributed = [s for s in samplers if is_instance(s, _TORCH_DATA, "DistributedSampler")]
        if hf_streams.share_of(iterable) or any(s.num_replicas > 1 for s in distributed):
            raise RankError(
                "The iterable is divided among ranks already, so dividing it again would lose "
                "data. Have it give all the data, or pass shard=False to to_torch()."
            )

    async def _checked_iterable(self, ctx: Context, thread: Threads) -> Any:
        try:
            iterable = await self._iterable(thread)
            refuse_nested(iterable)
            self._refuse_to_divide_twice(iterable, ctx)
        except Exception as error:
            raise locate(error, self.name) from error
        return iterable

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


def without_rank_checks(inputs: dict[str, str]) -> dict[str, str]:
    """The entries of `Memo.found` that belong in a state, and not just to a check of ranks."""
    return {key: summary for key, summary in dict(inputs).items() if _FIRST not in key}


def iterables_in(last: Stage[Any]) -> list[IterableSource[Any]]:
    return [stage for stage in last.chain() if isinstance(stage, IterableSource)]


def with_fixed_iterables(last: Stage[T]) -> Stage[T]:
    """Marks the iterables above a stage that picks by position, so they refuse to reshuffle."""

    def fixed(stage: Stage[Any]) -> Stage[Any]:
        if isinstance(stage, IterableSource):
            return replace(stage, by_position=last.name)
        return stage.on_inputs(fixed) if iterables_in(stage) else stage

    return fixed(last)
