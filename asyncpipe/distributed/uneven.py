"""Makes all ranks take the same number of steps, by padding the short or cutting the long.

If every rank's length can be worked out, each does that by itself. Otherwise they tell each other
as they go, through a `Meeting`.
"""

import copy
import sys
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, closing, nullcontext, suppress
from itertools import islice
from typing import Any

from asyncpipe.distributed.meeting import Meeting
from asyncpipe.distributed.shares import RankProgress, Shares, as_rank, last_batch
from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import RankInfo, deal
from asyncpipe.engine.items import Cursor, Item, Items, T, locate, prepend
from asyncpipe.engine.sizes import estimate_size
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.engine.stats import StageCounters
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.errors import RankError, StageError
from asyncpipe.ops.indexed import Size
from asyncpipe.ops.order.sample import Sampled
from asyncpipe.ops.sources.iterables import iterables_in, without_rank_checks

_BATCHES_A_ROUND = 4
_SAMPLES_A_ROUND = 64


def lengths(stage: Stage[Any], listed: Callable[[Stage[Any]], int], ranks: int) -> list[int] | None:
    """Each rank's length, or None if they are not known."""
    known: dict[str, int | None] = {}
    found = []
    for rank in range(ranks):
        if (length := stage.length(LengthQuery(listed, RankInfo(rank, ranks), known))) is None:
            return None
        found.append(length)
    return found


class EvenSteps(UnaryStage[T]):
    """Its stats count the batches added as `items`, and those dropped as `skipped`."""

    upstream: Shares[T]
    uneven: str
    step: int  # How many batches this rank has delivered already.
    meeting: Meeting | None
    borrows: bool = False  # Whether a rank with no data is padded with another's.
    signature = None

    @property
    def traits(self) -> Traits:
        return Traits(Flow.SLICE, keeps_values=True, looks_ahead=self.uneven == "drop")

    def supervised(self, ctx: Context, cursor: Cursor) -> Items[T]:
        return ctx.supervise(self, cursor, StageCounters())

    async def run(self, ctx: Context, cursor: RankProgress) -> Items[T]:
        meeting, fresh = self.meeting, not self.step and not cursor.dealt
        with nullcontext() if meeting is None else closing(meeting):
            may_defer = fresh and not self.borrows  # Borrowing needs the meeting first.
            deferred = meeting is not None and (
                (may_defer and meeting.deferred) or not await meeting.arrive(ctx, may_defer)
            )
            totals = None if deferred else await self._totals(ctx, cursor)
            rest = ctx.input(cursor)
            first, given = await anext(rest, None), False
            if meeting is not None and deferred:
                if first is not None:
                    given = True
                    yield first
                    await meeting.wanted()
                await meeting.arrive(ctx, may_defer=False)
                totals = await self._totals(ctx, cursor)
            empty = [not total for total in totals or ()]
            if meeting is not None:
                empty = await meeting.set_out(ctx, empty=first is None)
            donor = self._donor_rank(ctx, empty) if fresh else None
            items = rest if first is None else ctx.closing(prepend(first, rest))
            del first
            if self.uneven == "pad":
                steps = None if totals is None else max(totals) - self.step
                items = self._padded(ctx, items, cursor, steps, donor)
            elif totals is not None:
                items = self._cut(ctx, items, min(totals) - self.step)
            elif self.uneven == "drop":
                items = self._cut_by_agreement(ctx, items)
            found, commits, known, pinned = ctx.memo.found, ctx.memo.commits, 0, 0
            # Not `ctx.closing`: it uses the meeting, and so must be closed before that is.
            async with aclosing(items) as even:
                if given:  # It went out before the meeting, but must still be counted.
                    await anext(even, None)
                async for item in even:
                    # Compare what was found since the meeting, as by a later input of a `concat`.
                    if meeting is not None and (len(found) != known or len(commits) != pinned):
                        new = dict(islice(found.items(), known, None))
                        known, pinned = len(found), len(commits)
                        checks = new.items() - without_rank_checks(new).items()
                        await meeting.compare_late([*sorted(checks), *sorted(commits.items())])
                    yield item

    def _donor_rank(self, ctx: Context, empty: list[bool]) -> int | None:
        """The rank whose batches this one is padded with, if it has none of its own."""
        if self.uneven == "allow" or not any(empty) or all(empty):
            return None
        # With `rank=` given by hand, the members of a meeting may not be the ranks.
        borrows = self.borrows and self.uneven == "pad" and len(empty) == ctx.rank_info.world_size
        if not borrows or _reads_once(self):
            raise _no_data(ctx, [rank for rank, none in enumerate(empty) if none])
        return empty.index(False) if empty[ctx.rank_info.rank] else None

    async def _totals(self, ctx: Context, progress: RankProgress) -> list[int] | None:
        """Each rank's steps in this epoch, or since it was dealt anew. None if they are unknown."""
        if self.uneven == "allow":
            return None
        plan, found = self.upstream.upstream, None
        trusted = self.meeting is None or not _may_misjudge_length(plan)
        if trusted and not progress.banded and progress.before != ():
            if progress.dealt and any(isinstance(stage, Sampled) for stage in plan.chain()):
                plan = await ctx.threads.run(as_rank, plan, RankInfo(0, progress.world_size))
            samples, batch = (plan, None) if progress.before is None else last_batch(plan)
            found = await _lengths(ctx, samples, progress.world_size)
            if found is not None and progress.before is not None:
                found = [max(0, n - k) for n, k in zip(found, progress.before, strict=True)]
                found = found if batch is None else list(map(batch.count_in, found))
        if found is None and self.meeting is None:
            raise RankError(
                f"This pipeline's length is not known, so for uneven={self.uneven!r} the ranks "
                "have to tell each other when they end. Call "
                'torch.distributed.init_process_group() first, or pass uneven="allow".'
            )
        if found is None and self.meeting is not None:
            self.meeting.channel.every_pass = True
        if found is None or progress.taken is None:
            return found
        left = [max(0, n - k) for n, k in zip(found, progress.taken, strict=True) if k is not None]
        return await ctx.threads.run(_dealt_lengths, left, ctx.rank_info.world_size)

    async def _cut(self, ctx: Context, items: Items[T], steps: int) -> Items[T]:
        """The first `steps` items. The rest are read too, to count them and to complete a cache."""
        async for item in items:
            if (steps := steps - 1) >= 0:
                yield item
            else:
                ctx.stats[self.name].skipped += 1

    async def _cut_by_agreement(self, ctx: Context, items: Items[T]) -> Items[T]:
        """In each round, every rank says how many items it has ready, and all give the least."""
        assert self.meeting is not None
        most = _BATCHES_A_ROUND if self.has_batches else _SAMPLES_A_ROUND
        held: deque[Item[T]] = deque()
        agreed = wanted = 1
        while agreed:
            size = sum(estimate_size(item[0]) for item in held)
            while (
                len(held) < wanted
                and size < ctx.stage_memory
                and (item := await anext(items, None))
            ):
                held.append(item)
                size += estimate_size(item[0])
            if ctx.drain.asked:
                return
            for _ in range(agreed := await self.meeting.least(ctx, len(held))):
                yield held.popleft()
            wanted = min(2 * wanted, most)
        ctx.stats[self.name].skipped += len(held)
        async for _ in items:
            ctx.stats[self.name].skipped += 1

    async def _padded(
        self,
        ctx: Context,
        items: Items[T],
        progress: RankProgress,
        steps: int | None,
        donor: int | None,
    ) -> Items[T]:
        """All items, then padding up to `steps`, or up to the longest rank if that is None."""
        # An iterable may give nothing when it is read again, so keep a spare batch to pad with.
        may_run_dry = any(source.is_an_object for source in iterables_in(self))
        given, spare, meeting = 0, None, self.meeting if steps is None else None
        async for item in items:
            if may_run_dry and not given:
                with suppress(StageError):  # It may never be needed.
                    spare = await self._copy(ctx, item)
            given, progress = given + 1, item[1]
            if meeting is not None:
                meeting.report(ctx, given)
            yield item
        progress = progress.finished()
        # Another task reads the others' counts at once, and not at the consumer's pace: the rank
        # that hosts the channel may exit as soon as all have reported their end.
        longest: Queue[int] = Queue(sys.maxsize, sys.maxsize, StageCounters())
        with ctx.background() as scope:
            if meeting is None or ctx.drain.asked:
                longest.put((steps or 0, None, ()))
                longest.end()
            else:
                scope.spawn(longest.fill_and_end, meeting.longest(ctx))
            padding = ctx.closing(self._padding(ctx, progress, spare, donor))
            async for wanted, _, _ in ctx.closing(longest.items()):
                while given < wanted and not ctx.drain.asked:
                    value, position, origin = await anext(padding)
                    progress = progress._replace(padded=progress.padded + 1, padding=position)
                    given += 1
                    ctx.stats[self.name].items += 1
                    yield value, progress, origin

    async def _padding(
        self, ctx: Context, progress: RankProgress, spare: Item[T] | None, donor: int | None
    ) -> Items[T]:
        """The rank's epoch again, without end. One batch over and over would bias training, so that
        is only for a source that can't be read twice."""
        plan, cursor = self.upstream.upstream, progress.padding
        # Use a share of the world that began the epoch: in a larger one, this rank's may be empty.
        rank = ctx.rank_info.rank % progress.world_size if donor is None else donor
        rank_info = RankInfo(rank, progress.world_size)
        if progress.dealt or donor is not None:
            plan = await ctx.threads.run(as_rank, plan, rank_info)
        once = _reads_once(plan)
        dry = once and spare is not None
        while not dry:
            dry = cursor is None
            async with aclosing(plan.open(ctx.untracked(rank_info), cursor)) as items:
                async for item in items:
                    if once:
                        spare, dry = item, True
                        break
                    dry = False
                    yield item
            cursor = None
        if spare is None:
            raise _no_data(ctx, [ctx.rank_info.rank])
        while True:
            yield await self._copy(ctx, spare)

    async def _copy(self, ctx: Context, item: Item[T]) -> Item[T]:
        try:
            return await ctx.threads.run(copy.deepcopy, item[0]), None, item[2]
        except Exception as error:
            raise locate(error, self.name, item[2], item[0]) from error


def _no_data(ctx: Context, ranks: list[int]) -> RankError:
    return RankError(
        f"Rank {ranks[0]} of {ctx.rank_info.world_size} has no data"
        + (f", nor have {len(ranks) - 1} more" if len(ranks) > 1 else "")
        + ", so the ranks can't keep in step. Use fewer ranks or smaller batches, put shard() "
        'below the stage that makes or filters the samples, or pass uneven="allow".'
    )


def _may_misjudge_length(plan: Stage[Any]) -> bool:
    """An iterable's may be wrong, and that of a user's distributed sampler is one rank's alone."""
    samplers = (s for s in plan.chain() if isinstance(s, Sampled) and s.traits.divides)
    return bool(iterables_in(plan)) or not all(sampler.is_torchs for sampler in samplers)


def _reads_once(plan: Stage[Any]) -> bool:
    return any(source.is_one_shot for source in iterables_in(plan))


async def _lengths(ctx: Context, plan: Stage[Any], ranks: int) -> list[int] | None:
    """`lengths`, within a pass. A dry run first finds the sources that have to be listed."""
    asked: dict[str, Stage[Any]] = {}

    def note(stage: Stage[Any]) -> int:
        asked[stage.name] = stage
        return 0

    if await ctx.threads.run(plan.length, LengthQuery(note, RankInfo(0, ranks))) is None:
        return None
    apart = ctx.as_rank(ctx.rank_info, {})
    sizes = {
        name: size
        for name, stage in asked.items()
        async for size, _, _ in apart.open(ctx.hosted(Size.below(stage)), None)
    }
    return await ctx.threads.run(lengths, plan, lambda stage: sizes[stage.name], ranks)


def _dealt_lengths(left: list[int], ranks: int) -> list[int]:
    """Each new rank's length, when shares with so many batches `left` are dealt to them."""
    hands = (deal(len(left), RankInfo(rank, ranks)) for rank in range(ranks))
    return [
        sum(left[n] for n in whole) + sum(stripe.count(left[n]) for n, stripe in striped)
        for whole, striped in hands
    ]
